// The portable forward pass on dense keys and values.
#include "attention/forward/forward_kernel_sm80.cuh"

namespace jaxkern::attention {
namespace {

struct Params {
  Problem problem;
  MaskBits mask_bits;
  BlockLists lists;
  TileScheduler scheduler;
};

struct DenseKv {
  const Problem& problem;
  int batch, key_head, keys;

  template <class Shared>
  JK_DEVICE void load(Shared& shared, int stage, int first_key) const {
    const auto block_of = [&](const HeadArray& array) {
      return view_up_to<typename Shared::T>(keys, array, batch, key_head, first_key);
    };
    sm80::copy_tile<Shared::kThreads>(shared.keys[stage], block_of(problem.key));
    sm80::copy_tile<Shared::kThreads>(shared.values[stage], block_of(problem.value));
  }

  JK_DEVICE void finish(auto&, int) const {}
  JK_DEVICE const Problem& for_epilogue() const { return problem; }
};

template <class Math, int kHeadSize>
__global__ void __launch_bounds__(ForwardTiles<Math, kHeadSize>::kThreads, 1)
    forward(const __grid_constant__ Params params) {
  constexpr Tiling tiling = ForwardTiles<Math, kHeadSize>::kShape.tiling();
  const Problem& problem = params.problem;
  const TileIndex at =
      locate(params.scheduler[blockIdx.x], tiling, problem.sizes, takes_batch_first(problem));
  const Band band = Band::of(problem, at.batch);
  const Walk walk = tiling.walk(band, params.lists, at.batch, at.head, at.tile);
  const int key_head = at.head / problem.sizes.gqa_group_size();
  attend_tile<Math, kHeadSize>(problem, params.mask_bits, at, band, walk,
                               DenseKv{problem, at.batch, key_head, band.columns});
}

}  // namespace

void forward_sm80(const Pass& pass) {
  const Problem& problem = pass.problem;
  with_math_and_head_size(problem, [&]<class Math, int kHeadSize>() {
    using T = typename Math::Element;
    using S = ForwardTiles<Math, kHeadSize>;
    const Tiling tiling = S::kShape.tiling();
    const TileScheduler scheduler = make_scheduler(problem, tiling, 2 * sizeof(T) * kHeadSize);
    launch(forward<Math, kHeadSize>, {unsigned(scheduler.size()), S::kThreads, sizeof(S)},
           pass.stream, {problem, pass.workspace.mask_bits, list_blocks(pass, tiling), scheduler});
  });
}

}  // namespace jaxkern::attention

// The portable forward pass on dense keys and values.
#include "attention/forward/forward_kernel_sm80.cuh"
#include "attention/forward/split_kv_partials.cuh"

namespace jaxkern::attention {
namespace {

struct Params {
  Problem problem;
  MaskBits mask_bits;
  BlockLists lists;
  TileScheduler scheduler;
  SplitKv split;
};

template <class Tiles>
struct DenseKv {
  const Problem& problem;
  int batch, key_head, keys;

  JK_DEVICE void load_keys(Tiles& tiles, int stage, int first_key) const {
    copy(tiles.keys[stage], problem.key, first_key);
  }
  JK_DEVICE void load_values(Tiles& tiles, int stage, int first_key) const {
    copy(tiles.values[stage], problem.value, first_key);
  }
  JK_DEVICE void load(Tiles& tiles, int stage, int first_key) const {
    load_keys(tiles, stage, first_key);
    load_values(tiles, stage, first_key);
  }
  JK_DEVICE void finish(Tiles&, int) const {}

  JK_DEVICE void copy(auto& tile, const HeadArray& array, int first_key) const {
    // The plain kernels would spill the head's address.
    const auto own = [](int i) { return Tiles::kIsPlain ? fresh(i) : i; };
    sm80::copy_tile<Tiles::kThreads>(
        tile, view_up_to<typename Tiles::T>(keys, array, own(batch), own(key_head), first_key));
  }
};

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    forward(const __grid_constant__ Params params) {
  using T = typename Tiles::T;
  constexpr Tiling tiling = Tiles::kShape.tiling();
  const Problem& problem = params.problem;
  const int splits = sizeof(T) == 2 ? params.split.count : 1;
  // Found anew at the end, since the main loop leaves no register to keep it in.
  const auto split = [&] { return fresh(blockIdx.x) % splits; };
  const TileIndex at = locate(params.scheduler[blockIdx.x / splits], tiling, problem.sizes,
                              takes_batch_first(problem));
  Band band = Band::of(problem, at.batch);
  Walk walk =
      tiling.walk(band, Tiles::kIsPlain ? BlockLists{} : params.lists, at.batch, at.head, at.tile);
  if (splits > 1) params.split.narrow(walk, band, split());

  const int key_head = at.head / problem.sizes.gqa_group_size();
  attend_tile<Tiles>(problem, params.mask_bits, at, band, walk,
                     DenseKv<Tiles>{problem, at.batch, key_head, band.columns},
                     [&](auto& out, Denominators denominators, int first_query) {
                       if (splits > 1) {
                         write_partial(params.split, split(), problem.sequence(at.batch, at.head),
                                       first_query, out, denominators);
                       } else {
                         run_epilogue<T>(problem, out, denominators, at.batch, at.head,
                                         first_query);
                       }
                     });
}

// The registers hold no more than two blocks.
template <class Tiles>
int blocks_per_multiprocessor() {
  return std::min(blocks_in_shared_memory(sizeof(Tiles)), 2);
}

template <class Tiles>
void launch_kernel(const Pass& pass) {
  const auto& [problem, workspace, stream] = pass;
  const Tiling tiling = Tiles::kShape.tiling();
  const SplitKv split = workspace.split_kv.fitted_to(
      problem, tiling, blocks_per_multiprocessor<Tiles>() * multiprocessor_count());
  const TileScheduler scheduler =
      make_scheduler(problem, tiling, 2 * sizeof(typename Tiles::T) * Tiles::kHeadSize);
  launch(forward<Tiles>, {unsigned(scheduler.size() * split.count), Tiles::kThreads, sizeof(Tiles)},
         stream, {problem, workspace.mask_bits, list_blocks(pass, tiling), scheduler, split});
  if (split.count > 1) combine_splits(pass, split);
}

template <class Math, int kHeadSize, bool kIsPlain>
void launch_tier(const Pass& pass) {
  using TwoStages = ForwardTiles<Math, kHeadSize, 2, kIsPlain>;
  if constexpr (sizeof(typename Math::Element) == 2 && kHeadSize > 64) {
    // One stage takes twice the barriers, but on an A100 it makes room for the second block.
    using OneStage = ForwardTiles<Math, kHeadSize, 1, kIsPlain>;
    if (blocks_per_multiprocessor<OneStage>() > blocks_per_multiprocessor<TwoStages>()) {
      return launch_kernel<OneStage>(pass);
    }
  }
  launch_kernel<TwoStages>(pass);
}

}  // namespace

void forward_sm80(const Pass& pass) {
  with_math_and_head_size(pass.problem, [&]<class Math, int kHeadSize>() {
    if constexpr (sizeof(typename Math::Element) == 2 && kHeadSize <= 128) {
      if (pass.problem.is_plain()) return launch_tier<Math, kHeadSize, true>(pass);
    }
    launch_tier<Math, kHeadSize, false>(pass);
  });
}

}  // namespace jaxkern::attention

// Attention's forward pass with mma.sync. A block takes one tile of queries and streams keys and
// values past it. Two blocks share a multiprocessor, so one's softmax hides behind the other's
// GEMMs.
#include "attention/forward/epilogue.cuh"
#include "attention/options/dropout.cuh"
#include "attention/options/mask.cuh"
#include "attention/options/score_mod.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm80;

struct Params {
  Problem problem;
  MaskBits mask_bits;
  BlockLists lists;
  TileScheduler scheduler;
};

template <class Math, int kHeadSize>
struct Shared {
  using T = typename Math::Element;
  static constexpr PortableShape kShape =
      fit_to<Math>(portable_forward_shape(sizeof(T), kHeadSize));
  static constexpr int kThreads = kShape.warps * kWarpSize;

  Tile<T, kShape.tile_rows(), kHeadSize> queries;
  Tile<T, kShape.block_columns, kHeadSize> keys[kShape.stages], values[kShape.stages];
};

template <class Math, int kHeadSize>
__global__ void __launch_bounds__(Shared<Math, kHeadSize>::kThreads, 1)
    forward(const __grid_constant__ Params params) {
  using S = Shared<Math, kHeadSize>;
  using T = typename Math::Element;
  constexpr Tiling tiling = S::kShape.tiling();
  constexpr int kSlabs = S::kShape.slabs, kBlockKeys = tiling.block_columns;
  S& shared = dynamic_shared<S>();
  const Problem& problem = params.problem;

  const TileIndex at =
      locate(params.scheduler[blockIdx.x], tiling, problem.sizes, takes_batch_first(problem));
  const Band band = Band::of(problem, at.batch);
  const Walk walk = tiling.walk(band, params.lists, at.batch, at.head, at.tile);
  const int key_head = at.head / problem.sizes.gqa_group_size();
  const int first_query = at.tile * tiling.tile_rows, warp_row = warp_index() * kSlabs * kSlabRows;
  const float scale = problem.scale[at.batch];
  const Exponents signed_exponents = exponents_of<T>(problem, scale);
  const Exponents exponents = OnlineSoftmax::positive(signed_exponents);

  OnlineSoftmax softmax[kSlabs];
  Fragment<kHeadSize> out[kSlabs];
  clear(out);

  const auto load = [&](int step, int stage) {
    const int first_key = walk[walk.steps.begin + step].index * kBlockKeys;
    const auto block_of = [&](const HeadArray& array) {
      return view_up_to<T>(band.columns, array, at.batch, key_head, first_key);
    };
    copy_tile<S::kThreads>(shared.keys[stage], block_of(problem.key));
    copy_tile<S::kThreads>(shared.values[stage], block_of(problem.value));
  };

  const auto compute = [&](int step, int stage) {
    const Block block = walk[walk.steps.begin + step];
    Fragment<kBlockKeys> weights[kSlabs];
    clear(weights);
    gemm_nt(Math(), weights, shared.queries, warp_row, shared.keys[stage]);

    const auto for_each_slab = [&](auto change) {
      repeat<kSlabs>([&](int slab) {
        const int first_row = first_query + warp_row + slab * kSlabRows;
        change(Patch<Rows::kQueries>{fresh(at.batch), at.head, fresh(first_row),
                                     block.index * kBlockKeys},
               weights[slab]);
      });
    };
    for_each_slab([&](auto patch, auto& scores) {
      apply_score_mod<T>(problem, scale, patch, scores);
      OnlineSoftmax::take_sign(signed_exponents, scores);
      apply_band_mask(band, patch, scores, -kInfinity);
      if (block.is_mixed) apply_sparse_masks(problem, params.mask_bits, patch, scores, -kInfinity);
    });
    // All branches come first, so that the arithmetic after them hides behind the exponentials.
    RowValues corrections[kSlabs];
    MultiplyAdd to_powers[kSlabs];
    repeat<kSlabs>([&](int slab) {
      corrections[slab] = softmax[slab].raise_maximum(weights[slab], exponents);
    });
    repeat<kSlabs>([&](int slab) {
      to_powers[slab] = softmax[slab].subtract_if_large(weights[slab], exponents);
    });
    repeat<kSlabs>([&](int slab) {
      to_powers[slab](weights[slab]);
      softmax[slab].exponentiate(weights[slab]);
      out[slab].scale_rows(corrections[slab]);
    });
    for_each_slab([&](auto patch, auto& scores) { drop(problem, patch, scores); });

    add_weighted_rows(Math(), out, weights, shared.values[stage]);
  };

  copy_tile<S::kThreads>(shared.queries,
                         view_up_to<T>(band.rows, problem.query, at.batch, at.head, first_query));
  for_each_step<S::kShape.stages>(walk.steps.size(), load, compute);
  repeat<kSlabs>([&](int slab) {
    run_epilogue<T>(problem, out[slab], softmax[slab].denominators(), at.batch, at.head,
                    first_query + warp_row + slab * kSlabRows);
  });
}

}  // namespace

void forward_sm80(const Pass& pass) {
  const Problem& problem = pass.problem;
  with_math_and_head_size(problem, [&]<class Math, int kHeadSize>() {
    using T = typename Math::Element;
    using S = Shared<Math, kHeadSize>;
    const Tiling tiling = S::kShape.tiling();
    const TileScheduler scheduler = make_scheduler(problem, tiling, 2 * sizeof(T) * kHeadSize);
    launch(forward<Math, kHeadSize>, {unsigned(scheduler.size()), S::kThreads, sizeof(S)},
           pass.stream, {problem, pass.workspace.mask_bits, list_blocks(pass, tiling), scheduler});
  });
}

}  // namespace jaxkern::attention

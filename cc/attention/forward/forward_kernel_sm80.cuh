// Attention's forward pass with mma.sync. A block takes one tile of queries and streams keys and
// values past it. Two blocks share a multiprocessor, so one's softmax hides behind the other's
// GEMMs.
#pragma once

#include "attention/forward/epilogue.cuh"
#include "attention/options/dropout.cuh"
#include "attention/options/mask.cuh"
#include "attention/options/score_mod.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

template <class Math, int kHeadSize>
struct ForwardTiles {
  using T = typename Math::Element;
  static constexpr PortableShape kShape =
      fit_to<Math>(portable_forward_shape(sizeof(T), kHeadSize));
  static constexpr int kThreads = kShape.warps * kWarpSize;

  Tile<T, kShape.tile_rows(), kHeadSize> queries;
  Tile<T, kShape.block_columns, kHeadSize> keys[kShape.stages], values[kShape.stages];
};

// `source` has the keys and values: load(tiles, stage, first key) starts a block's copies, and
// finish(tiles, stage) follows once they have landed. for_epilogue() gives `problem` again, which
// may be cheaper than keeping it in registers.
template <class Math, int kHeadSize, class Source>
JK_DEVICE void attend_tile(const Problem& problem, const MaskBits& mask_bits, TileIndex at,
                           Band band, Walk walk, Source source) {
  using namespace sm80;
  using S = ForwardTiles<Math, kHeadSize>;
  using T = typename Math::Element;
  constexpr Tiling tiling = S::kShape.tiling();
  constexpr int kSlabs = S::kShape.slabs, kBlockKeys = tiling.block_columns;
  S& shared = dynamic_shared<S>();
  const int first_query = at.tile * tiling.tile_rows, warp_row = warp_index() * kSlabs * kSlabRows;
  const float scale = problem.scale[at.batch];
  const Exponents signed_exponents = exponents_of<T>(problem, scale);
  const Exponents exponents = OnlineSoftmax::positive(signed_exponents);

  OnlineSoftmax softmax[kSlabs];
  Fragment<kHeadSize> out[kSlabs];
  clear(out);

  const auto load = [&](int step, int stage) {
    source.load(shared, stage, walk[walk.steps.begin + step].index * kBlockKeys);
  };

  const auto compute = [&](int step, int stage) {
    source.finish(shared, stage);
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
      if (block.is_mixed) apply_sparse_masks(problem, mask_bits, patch, scores, -kInfinity);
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
    run_epilogue<T>(source.for_epilogue(), out[slab], softmax[slab].denominators(), at.batch,
                    at.head, first_query + warp_row + slab * kSlabRows);
  });
}

}  // namespace jaxkern::attention

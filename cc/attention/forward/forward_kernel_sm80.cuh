// Attention's forward pass with mma.sync. A block takes one tile of queries and streams keys and
// values past it. Two blocks share a multiprocessor, so one's softmax hides behind the other's
// GEMMs.
#pragma once

#include "attention/forward/epilogue.cuh"
#include "attention/forward/softmax_sm80.cuh"
#include "attention/options/dropout.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

template <class Arithmetic, int kHead, int kBuffers = 2, bool kLacksOptions = false>
struct ForwardTiles {
  using Math = Arithmetic;
  using T = typename Math::Element;
  static constexpr int kHeadSize = kHead, kStages = kBuffers;
  static constexpr bool kIsPlain = kLacksOptions;
  static constexpr PortableShape kShape =
      fit_to<Math>(portable_forward_shape(sizeof(T), kHeadSize));
  static constexpr int kThreads = kShape.warps * kWarpSize;

  Tile<T, kShape.tile_rows(), kHeadSize> queries;
  Tile<T, kShape.block_columns, kHeadSize> keys[kStages], values[kStages];
};

// `source` has the keys and values: load(tiles, stage, first key) starts a block's copies, and
// finish(tiles, stage) follows once they have landed. With one stage it has load_keys() and
// load_values() instead. write(weighted values, denominators, first query) takes a slab's results.
template <class S, class Source, class Write>
JK_DEVICE void attend_tile(const Problem& problem, const MaskBits& mask_bits, TileIndex at,
                           Band band, Walk walk, Source source, Write write) {
  using namespace sm80;
  using Math = typename S::Math;
  using T = typename S::T;
  constexpr Tiling tiling = S::kShape.tiling();
  constexpr int kSlabs = S::kShape.slabs, kBlockKeys = tiling.block_columns;
  S& shared = dynamic_shared<S>();
  const int first_query = at.tile * tiling.tile_rows, warp_row = warp_index() * kSlabs * kSlabRows;
  const Scoring<T> scoring(problem, mask_bits, band, at.batch);
  const PlainScoring plain_scoring(problem, band, at.batch);

  OnlineSoftmax softmax[kSlabs];
  Fragment<S::kHeadSize> out[kSlabs];
  clear(out);

  const auto compute = [&](int step, int stage, auto after_products) {
    const Block block = walk[walk.steps.begin + step];
    Fragment<kBlockKeys> weights[kSlabs];
    clear(weights);
    gemm_nt(Math(), weights, shared.queries, warp_row, shared.keys[stage]);
    after_products();

    const auto patch = [&](int slab) {
      const int first_row = first_query + warp_row + slab * kSlabRows;
      return Patch<Rows::kQueries>{fresh(at.batch), at.head, fresh(first_row),
                                   block.index * kBlockKeys};
    };
    if constexpr (S::kIsPlain) {
      plain_scoring.run(patch(0), weights);
      advance_softmax(softmax, plain_scoring.exponents(), weights, out);
    } else {
      repeat<kSlabs>([&](int slab) { scoring.run(patch(slab), block.is_mixed, weights[slab]); });
      advance_softmax(softmax, scoring.exponents(), weights, out);
      repeat<kSlabs>([&](int slab) { drop(problem, patch(slab), weights[slab]); });
    }
    add_weighted_rows(Math(), out, weights, shared.values[stage]);
  };

  copy_tile<S::kThreads>(shared.queries,
                         view_up_to<T>(band.rows, problem.query, at.batch, at.head, first_query));
  const auto first_key = [&](int step) { return walk[walk.steps.begin + step].index * kBlockKeys; };
  if constexpr (S::kStages == 1) {
    for_each_step_in_halves(
        walk.steps.size(), [&](int step) { source.load_keys(shared, 0, first_key(step)); },
        [&](int step) { source.load_values(shared, 0, first_key(step)); },
        [&](int step, auto midway) { compute(step, 0, midway); });
  } else {
    for_each_step<S::kStages>(
        walk.steps.size(),
        [&](int step, int stage) { source.load(shared, stage, first_key(step)); },
        [&](int step, int stage) {
          source.finish(shared, stage);
          compute(step, stage, [] {});
        });
  }
  repeat<kSlabs>([&](int slab) {
    write(out[slab], softmax[slab].denominators(), first_query + warp_row + slab * kSlabRows);
  });
}

}  // namespace jaxkern::attention

// The backward pass for wide heads. A strip holds each tile's score gradients and then its weights,
// row by row in the inputs' type. Every sum has one owner and a fixed order:
//
//   query_sums = score_grads @ keys
//   key_grad  += score_grads.T @ queries      value_grad += weights.T @ out_grads
#include "attention/backward/score_grads.cuh"
#include "attention/backward/sums.cuh"
#include "attention/wide/products_sm80.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm80;
using namespace wide;

struct GradParams : Params {
  Gradients gradients;
};

// Which gradient a tile of the strip is summed into, beside that of the queries.
enum Of { kOfKeys, kOfValues };

template <class T>
JK_DEVICE MatrixView<T> stored_tile(const Params& params, int64_t index, Of of, int row,
                                    int column) {
  T* tile = reinterpret_cast<T*>(params.workspace.strip) + (2 * index + of) * kTileScores;
  return {tile + row * kSide + column, kSide, kSide - row, kSide - column};
}

// Each patch has an excess of its own, so that they can be added up in order.
JK_DEVICE SlabExcess* patch_excess(const Params& params, int64_t index, int row, int column) {
  return params.workspace.strip_excess + index * kTilePatches +
         (column / kPatchColumns * kSide + row) / kSlabRows;
}

template <class T>
struct ScoreBuffers {
  Factors<T> stages[ScoreTile::kStages];
  SlabStatistics statistics[kSide / kSlabRows];
};

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(ScoreTile::kThreads, 1)
    find_score_grads(const __grid_constant__ GradParams params) {
  ScoreBuffers<T>& shared = dynamic_shared<ScoreBuffers<T>>();
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  const ScoreTile tile(params);
  if (tile.coverage == kNone) return;
  const auto [batch, head, query_tile] = tile.at;
  const int key_head = head / problem.sizes.gqa_group_size();

  copy_statistics<ScoreTile::kThreads>(
      shared.statistics,
      workspace.statistics.at(problem.sequence(batch, head), query_tile * kSide));
  if (workspace.strip_excess) {
    static_assert(kTilePatches * sizeof(SlabExcess) == ScoreTile::kThreads * sizeof(float2));
    reinterpret_cast<float2*>(patch_excess(params, tile.index, 0, 0))[threadIdx.x] = {};
  }

  ScoreTile::Products weights, grads;
  clear(weights);
  clear(grads);
  const int score_steps = Factors<T>::steps(problem.query);
  for_each_step<ScoreTile::kStages>(
      score_steps + Factors<T>::steps(problem.value),
      [&](int step, int stage) {
        Factors<T>& factors = shared.stages[stage];
        if (step < score_steps)
          return factors.load(tile, problem.query, problem.key, key_head, step);
        factors.load(tile, params.gradients.out, problem.value, key_head, step - score_steps);
      },
      [&](int step, int stage) {
        if (step < score_steps) return shared.stages[stage].add_to(Math(), tile, weights);
        shared.stages[stage].add_to(Math(), tile, grads);
      });

  repeat<kSlabs>([&](int slab) {
    const int row = tile.row_of(slab);
    const Patch<Rows::kQueries> patch = tile.patch(slab);
    SlabExcess* own = patch_excess(params, tile.index, row, tile.column());
    const Excess excess = workspace.strip_excess ? Excess::only(own, patch.first_row) : Excess{};
    const Differentiation<Cap::kSumsExcess> differentiation = {problem,
                                                               workspace.mask_bits,
                                                               tile.band,
                                                               problem.scale[patch.batch],
                                                               has_shifts(workspace.statistics),
                                                               excess};
    differentiation.run<T>(patch, tile.coverage == kSome, shared.statistics + row / kSlabRows,
                           weights[slab], grads[slab]);
    drop(problem, patch, weights[slab]);
    store(grads[slab], {1, 1}, stored_tile<T>(params, tile.index, kOfKeys, row, tile.column()));
    store(weights[slab], {1, 1}, stored_tile<T>(params, tile.index, kOfValues, row, tile.column()));
    if (!excess.data) return;
    Fragment<8> row_sums;
    row_sums.clear();
    add_row_sums(Math(), row_sums, grads[slab]);
    add_to_excess(*own, row_sums);
  });
}

// One step of a gradient's GEMM: some of a tile of the strip, and the tokens that it weighs.
template <class T, bool kTransposes>
struct Terms {
  std::conditional_t<kTransposes, Tile<T, kDepth<T>, kSide>, Tile<T, kSide, kDepth<T>>> scores;
  Tile<T, kDepth<T>, kSide> tokens;
};

using Result = Fragment<kSide>[kSlabs];

// Sums over some tiles of the strip. load(terms, tile, offset within it) starts a step's copies.
template <class Math, bool kTransposes, class IsHidden, class Load>
JK_DEVICE void add_tiles(Result& sums, int tiles, IsHidden is_hidden, Load load) {
  using T = typename Math::Element;
  constexpr int kStepsPerTile = kSide / kDepth<T>;
  if (tiles <= 0) return;
  auto& stages = dynamic_shared<Terms<T, kTransposes>[2]>();
  const int warp_row = warp_index() * kWarpRows;
  unsigned filled = 0;  // A bit for each stage.
  for_each_step<2>(
      tiles * kStepsPerTile,
      [&](unsigned step, int stage) {
        filled &= ~(1 << stage);
        if (is_hidden(step / kStepsPerTile)) return;
        filled |= 1 << stage;
        load(stages[stage], step / kStepsPerTile, step % kStepsPerTile * kDepth<T>);
      },
      [&](int, int stage) {
        if (!(filled >> stage & 1)) return;
        const auto left_of = [&](int slab, int k) {
          return left_words<kTransposes>(stages[stage].scores, warp_row + slab * kSlabRows, k);
        };
        gemm_nn</*kUnrolls=*/!std::is_same_v<Math, SplitTf32>>(Math(), sums, left_of,
                                                               stages[stage].tokens);
      });
}

// A thread takes one query.
JK_DEVICE void gather_excess(const Params& params, int row, TileIndex at, Range blocks) {
  static_assert(kResultThreads == kSide);
  const Problem& problem = params.problem;
  const int query = threadIdx.x, own = query % kSlabRows;
  SlabExcess& total =
      *params.workspace.excess.at(problem.sequence(at.batch, at.head), at.tile * kSide + query);
  float of_rounded = total.of_rounded[own], before_cap = total.before_cap[own];
#pragma unroll 4
  for (int block = blocks.begin; block < blocks.end; ++block) {
    if (params.map.within_band(at.batch, at.head, at.tile, block - blocks.begin) == kNone) continue;
    repeat<ScoreTile::kWarpsAcross>([&](int i) {
      const SlabExcess& part =
          *patch_excess(params, Strip::index(problem.sizes, row, block), query, i * kPatchColumns);
      of_rounded += part.of_rounded[own], before_cap += part.before_cap[own];
    });
  }
  total.of_rounded[own] = of_rounded, total.before_cap[own] = before_cap;
}

template <class Math, class T = typename Math::Element>
JK_DEVICE void sum_for_queries(const GradParams& params, int work_index) {
  const Problem& problem = params.problem;
  const int across = feature_tiles(problem.key);
  const int row = work_index / across, feature = work_index % across * kSide;
  const TileIndex at = params.strip.locate(problem.sizes, row);
  const int key_head = at.head / problem.sizes.gqa_group_size();
  const Band band = Band::of(problem, at.batch);
  const Range blocks = band.blocks(tiling().rows_of(at.tile), kSide);
  if (feature == 0 && params.workspace.strip_excess) gather_excess(params, row, at, blocks);

  Result sums;
  clear(sums);
  add_tiles<Math, /*kTransposes=*/false>(
      sums, blocks.size(),
      [&](int tile) { return params.map.within_band(at.batch, at.head, at.tile, tile) == kNone; },
      [&](auto& terms, int tile, int offset) {
        const int block = blocks.begin + tile;
        const int64_t index = Strip::index(problem.sizes, row, block);
        copy_tile<kResultThreads>(terms.scores, stored_tile<T>(params, index, kOfKeys, 0, offset));
        copy_tile<kResultThreads>(terms.tokens,
                                  view_up_to<T>(band.columns, problem.key, at.batch, key_head,
                                                block * kSide + offset, feature));
      });

  repeat<kSlabs>([&](int slab) {
    const int query = at.tile * kSide + warp_index() * kWarpRows + slab * kSlabRows;
    for_each_sum(
        params.workspace.query_sums.at(problem.sequence(at.batch, at.head), query, feature),
        sums[slab], [](float& sum, float value) { sum = value; });
  });
}

// Where strips divide a group, each takes up the sums that the one before it left.
template <class Math, class T = typename Math::Element>
JK_DEVICE void sum_for_keys(const GradParams& params, int work_index) {
  const auto& [problem, workspace, map, strip] = static_cast<const Params&>(params);
  const Sizes& sizes = problem.sizes;
  const int of_keys = feature_tiles(problem.key), across = of_keys + feature_tiles(problem.value);
  const int column = work_index % across, blocks = tiling().blocks(sizes);
  const Of of = column < of_keys ? kOfKeys : kOfValues;
  const int feature = (column - of * of_keys) * kSide;
  const int block = work_index / across % blocks, group = work_index / across / blocks;
  const int first_row = group * strip.rows_per_group(sizes);
  const TileIndex first = strip.locate(sizes, first_row);

  const Band band = Band::of(problem, first.batch, Rows::kKeys);
  const Range seeing = band.blocks(tiling().rows_of(block), kSide);
  const Range tiles = {max(seeing.begin, strip.tiles.begin), min(seeing.end, strip.tiles.end)};
  const bool is_first = strip.tiles.begin == 0, is_last = strip.tiles.end == tiling().tiles(sizes);
  if (tiles.size() <= 0 && !is_first && !is_last) return;

  const auto first_key = [&](int slab) {
    return block * kSide + warp_index() * kWarpRows + slab * kSlabRows;
  };
  const auto carried = [&](int slab) {
    const Sums& sums = of == kOfKeys ? workspace.key_sums : workspace.value_sums;
    return sums.at(0, first_key(slab), feature);
  };
  Result sums;
  clear(sums);
  repeat<kSlabs>([&](int slab) {
    if (!is_first)
      for_each_sum(carried(slab), sums[slab], [](float sum, float& own) { own = sum; });
  });

  const auto locate = [&](unsigned term) {
    const unsigned count = tiles.size();
    return TileIndex{first.batch, first.head + int(term / count), tiles.begin + int(term % count)};
  };
  add_tiles<Math, /*kTransposes=*/true>(
      sums, sizes.gqa_group_size() * max(tiles.size(), 0),
      [&](int term) { return params.coverage(locate(term), block) == kNone; },
      [&](auto& terms, int term, int offset) {
        const TileIndex at = locate(term);
        const int row =
            first_row + (at.head - first.head) * strip.tiles.size() + at.tile - first.tile;
        copy_tile<kResultThreads>(
            terms.scores, stored_tile<T>(params, Strip::index(sizes, row, block), of, offset, 0));
        copy_tile<kResultThreads>(
            terms.tokens,
            view_up_to<T>(band.columns, of == kOfKeys ? problem.query : params.gradients.out,
                          at.batch, at.head, at.tile * kSide + offset, feature));
      });

  const float factor = of == kOfKeys ? problem.scale[first.batch] : problem.dropout.gain;
  const HeadArray& target = of == kOfKeys ? params.gradients.key : params.gradients.value;
  const int key_head = first.head / sizes.gqa_group_size();
  repeat<kSlabs>([&](int slab) {
    if (is_last) {
      store(sums[slab], {factor, factor},
            view<T>(target, first.batch, key_head, first_key(slab), feature));
    } else {
      for_each_sum(carried(slab), sums[slab], [](float& sum, float own) { sum = own; });
    }
  });
}

JK_HOST_DEVICE int blocks_for_keys(const Params& params) {
  const Problem& problem = params.problem;
  return params.strip.groups.size() * tiling().blocks(problem.sizes) *
         (feature_tiles(problem.key) + feature_tiles(problem.value));
}

// One grid for all three, since either side alone may be too few blocks to fill the GPU.
template <class Math>
__global__ void __launch_bounds__(kResultThreads, 2)
    sum_gradients(const __grid_constant__ GradParams params) {
  const int for_queries = gridDim.x - blocks_for_keys(params);
  // The side with the longer sums goes first.
  const Sizes& sizes = params.problem.sizes;
  const bool keys_lead = params.strip.rows_per_group(sizes) >= tiling().blocks(sizes);
  const int index = (blockIdx.x + keys_lead * for_queries) % gridDim.x;
  if (index < for_queries) return sum_for_queries<Math>(params, index);
  sum_for_keys<Math>(params, index - for_queries);
}

}  // namespace

void wide_backward_sm80(const Pass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  const BlockMap map = map_blocks(pass, tiling());
  with_math(problem.type, problem.highest_precision, [&]<class Math>() {
    using T = typename Math::Element;
    Strips(problem.sizes).for_each([&](Strip strip) {
      const GradParams params = {{problem, pass.workspace, map, strip}, gradients};
      launch(find_score_grads<Math>,
             {ScoreTile::count(problem.sizes, strip), ScoreTile::kThreads, sizeof(ScoreBuffers<T>)},
             pass.stream, params);
      const unsigned blocks =
          strip.rows(problem.sizes) * feature_tiles(problem.key) + blocks_for_keys(params);
      launch(sum_gradients<Math>, {blocks, kResultThreads, sizeof(Terms<T, false>[2])}, pass.stream,
             params);
    });
  });
}

}  // namespace jaxkern::attention

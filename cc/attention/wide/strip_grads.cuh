// The backward pass for wide heads, but for its GEMMs. A strip holds each tile's score gradients
// and then its weights, row by row in the inputs' type. Every sum has one owner and a fixed order:
//
//   query_sums = score_grads @ keys
//   key_grad  += score_grads.T @ queries      value_grad += weights.T @ out_grads
#pragma once

#include "attention/backward/score_grads.cuh"
#include "attention/backward/sums.cuh"
#include "attention/portable_sm80.cuh"
#include "attention/wide/strip_tile.cuh"

namespace jaxkern::attention::wide {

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

// Writes the patch at (row, column) of a tile, given queries @ keys.T and out_grads @ values.T.
template <class Math, class T = typename Math::Element>
JK_DEVICE void write_patch(const Params& params, const StripTile& tile, int row, int column,
                           const SlabStatistics& statistics, Fragment<kPatchColumns>& weights,
                           Fragment<kPatchColumns>& grads) {
  const auto& [problem, workspace, map, strip] = params;
  const Patch<Rows::kQueries> patch = tile.patch_at(row, column);
  SlabExcess* own = patch_excess(params, tile.index, row, column);
  const Excess excess = workspace.strip_excess ? Excess::only(own, patch.first_row) : Excess{};
  if (excess.data) {
    static_assert(sizeof(SlabExcess) == kWarpSize * sizeof(float));
    reinterpret_cast<float*>(own)[lane_index()] = 0;
    __syncwarp();
  }
  const Differentiation<Cap::kSumsExcess> differentiation = {problem,
                                                             workspace.mask_bits,
                                                             tile.band,
                                                             problem.scale[patch.batch],
                                                             has_shifts(workspace.statistics),
                                                             excess};
  differentiation.run<T>(patch, tile.coverage == kSome, &statistics, weights, grads);
  drop(problem, patch, weights);
  store(grads, {1, 1}, stored_tile<T>(params, tile.index, kOfKeys, row, column));
  store(weights, {1, 1}, stored_tile<T>(params, tile.index, kOfValues, row, column));
  if (!excess.data) return;
  Fragment<8> row_sums;
  row_sums.clear();
  add_row_sums(Math(), row_sums, grads);
  add_to_excess(*own, row_sums);
}

// One tile of the strip, and the tokens that it weighs.
struct Term {
  int64_t index;
  int head, first_token;
};

// A sum is kWidth features of one tile of a gradient. start() and finish() take a warp's slab at
// `row` of it.
template <int kWidth>
struct QuerySum {
  static constexpr bool kTransposes = false;
  static constexpr Of of = kOfKeys;

  static JK_HOST_DEVICE int count(const Params& params) {
    const Sizes& sizes = params.problem.sizes;
    return params.strip.rows(sizes) * ceil_div(sizes.head_size, kWidth);
  }

  // From the last, which under causality is the longest.
  JK_DEVICE QuerySum(const GradParams& params, int work_index) : params(params) {
    const Sizes& sizes = params.problem.sizes;
    const int across = ceil_div(sizes.head_size, kWidth);
    strip_row = params.strip.rows(sizes) - 1 - work_index / across;
    feature = work_index % across * kWidth;
    at = params.strip.locate(sizes, strip_row);
    key_head = at.head / sizes.gqa_group_size();
    const Band band = Band::of(params.problem, at.batch);
    length = band.columns;
    blocks = band.blocks(tiling().rows_of(at.tile), kSide);
  }

  JK_DEVICE int batch() const { return at.batch; }
  JK_DEVICE const HeadArray& tokens() const { return params.problem.key; }
  JK_DEVICE int terms() const { return blocks.size(); }

  JK_DEVICE bool is_hidden(int term) const {
    return params.map.within_band(at.batch, at.head, at.tile, term) == kNone;
  }

  JK_DEVICE Term operator[](int term) const {
    const int block = blocks.begin + term;
    return {Strip::index(params.problem.sizes, strip_row, block), key_head, block * kSide};
  }

  // Adds up the excess of one of the tile's queries, in the sum of its first features.
  JK_DEVICE void gather_excess(int query) const {
    if (feature != 0 || !params.workspace.strip_excess) return;
    const int own = query % kSlabRows;
    SlabExcess& total = *params.workspace.excess.at(sequence(), at.tile * kSide + query);
    float of_rounded = total.of_rounded[own], before_cap = total.before_cap[own];
#pragma unroll 4
    for (int term = 0; term < terms(); ++term) {
      if (is_hidden(term)) continue;
      repeat<kSide / kPatchColumns>([&](int i) {
        const SlabExcess& part =
            *patch_excess(params, (*this)[term].index, query, i * kPatchColumns);
        of_rounded += part.of_rounded[own], before_cap += part.before_cap[own];
      });
    }
    total.of_rounded[own] = of_rounded, total.before_cap[own] = before_cap;
  }

  template <int kColumns>
  JK_DEVICE void start(int, Fragment<kColumns>& sums) const {
    sums.clear();
  }

  template <class T, int kColumns>
  JK_DEVICE void finish(int row, Fragment<kColumns>& sums) const {
    for_each_sum(params.workspace.query_sums.at(sequence(), at.tile * kSide + row, feature), sums,
                 [](float& sum, float own) { sum = own; });
  }

  JK_DEVICE int sequence() const { return params.problem.sequence(at.batch, at.head); }

  const GradParams& params;
  int feature, length;  // Of tokens().
  int strip_row, key_head;
  TileIndex at;
  Range blocks;
};

// Of keys or of values. Where strips divide a group, each takes up what the one before it left.
template <int kWidth>
struct KeySum {
  static constexpr bool kTransposes = true;

  static JK_HOST_DEVICE int across(const Sizes& sizes) {
    return ceil_div(sizes.head_size, kWidth) + ceil_div(sizes.value_size, kWidth);
  }
  static JK_HOST_DEVICE int count(const Params& params) {
    const Sizes& sizes = params.problem.sizes;
    return params.strip.groups.size() * tiling().blocks(sizes) * across(sizes);
  }

  JK_DEVICE KeySum(const GradParams& params, int work_index) : params(params) {
    const Strip& strip = params.strip;
    const Sizes& sizes = params.problem.sizes;
    const int of_keys = ceil_div(sizes.head_size, kWidth), blocks = tiling().blocks(sizes);
    const int column = work_index % across(sizes), tile = work_index / across(sizes);
    of = column < of_keys ? kOfKeys : kOfValues;
    feature = (column - of * of_keys) * kWidth;
    block = tile % blocks;
    first_row = tile / blocks * strip.rows_per_group(sizes);
    first = strip.locate(sizes, first_row);
    const Band band = Band::of(params.problem, first.batch, Rows::kKeys);
    length = band.columns;
    const Range seeing = band.blocks(tiling().rows_of(block), kSide);
    tiles = {max(seeing.begin, strip.tiles.begin), min(seeing.end, strip.tiles.end)};
  }

  JK_DEVICE bool is_first() const { return params.strip.tiles.begin == 0; }
  JK_DEVICE bool is_last() const {
    return params.strip.tiles.end == tiling().tiles(params.problem.sizes);
  }
  JK_DEVICE bool is_idle() const { return tiles.size() <= 0 && !is_first() && !is_last(); }

  JK_DEVICE int batch() const { return first.batch; }
  JK_DEVICE const HeadArray& tokens() const {
    return of == kOfKeys ? params.problem.query : params.gradients.out;
  }
  JK_DEVICE int terms() const {
    return params.problem.sizes.gqa_group_size() * max(tiles.size(), 0);
  }

  JK_DEVICE bool is_hidden(int term) const { return params.coverage(locate(term), block) == kNone; }

  JK_DEVICE Term operator[](int term) const {
    const TileIndex at = locate(term);
    const Range& own = params.strip.tiles;
    const int row = first_row + (at.head - first.head) * own.size() + at.tile - own.begin;
    return {Strip::index(params.problem.sizes, row, block), at.head, at.tile * kSide};
  }

  template <int kColumns>
  JK_DEVICE void start(int row, Fragment<kColumns>& sums) const {
    sums.clear();
    if (!is_first()) for_each_sum(carried(row), sums, [](float sum, float& own) { own = sum; });
  }

  template <class T, int kColumns>
  JK_DEVICE void finish(int row, Fragment<kColumns>& sums) const {
    if (!is_last()) {
      return for_each_sum(carried(row), sums, [](float& sum, float own) { sum = own; });
    }
    const Problem& problem = params.problem;
    const float factor = of == kOfKeys ? problem.scale[first.batch] : problem.dropout.gain;
    const HeadArray& target = of == kOfKeys ? params.gradients.key : params.gradients.value;
    const int key_head = first.head / problem.sizes.gqa_group_size();
    store(sums, {factor, factor},
          view<T>(target, first.batch, key_head, block * kSide + row, feature));
  }

  JK_DEVICE TileIndex locate(unsigned term) const {
    const unsigned count = tiles.size();
    return {first.batch, first.head + int(term / count), tiles.begin + int(term % count)};
  }

  JK_DEVICE float4* carried(int row) const {
    const Sums& sums = of == kOfKeys ? params.workspace.key_sums : params.workspace.value_sums;
    return sums.at(0, block * kSide + row, feature);
  }

  const GradParams& params;
  Of of;
  int feature, length;  // Of tokens().
  int block, first_row;
  TileIndex first;
  Range tiles;
};

// One launch takes all three gradients, since either side alone may be too few to fill the GPU.
template <int kWidth>
JK_HOST_DEVICE unsigned count_sums(const Params& params) {
  return QuerySum<kWidth>::count(params) + KeySum<kWidth>::count(params);
}

// Calls visit(sum), unless this strip leaves that sum as it is.
template <int kWidth, class Visit>
JK_DEVICE void with_sum(const GradParams& params, unsigned work_index, Visit visit) {
  const Sizes& sizes = params.problem.sizes;
  const int for_queries = QuerySum<kWidth>::count(params);
  // The side with the longer sums goes first.
  const bool keys_lead = params.strip.rows_per_group(sizes) >= tiling().blocks(sizes);
  const int index = (work_index + keys_lead * for_queries) % count_sums<kWidth>(params);
  if (index < for_queries) return visit(QuerySum<kWidth>(params, index));
  if (const KeySum<kWidth> sum(params, index - for_queries); !sum.is_idle()) visit(sum);
}

}  // namespace jaxkern::attention::wide

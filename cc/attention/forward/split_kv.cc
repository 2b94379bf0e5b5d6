#include "attention/forward/split_kv.h"

#include "attention/tilings.h"

namespace jaxkern::attention {
namespace {

constexpr int kMostSplits = 32, kFewestKeys = 512;
constexpr int kTileRows = 128;  // The queries of two warpgroups.

// In the time of one step.
constexpr double kCombineCost = 3, kPartialCost = 2;

// Lengths, a traced window and a traced offset are known only on the device. This takes all tokens
// to count, and the queries to be the last of the keys.
Band likely_band(Problem problem) {
  problem.query_lengths.array = problem.key_lengths.array = nullptr;
  problem.window.lefts = problem.window.rights = nullptr;
  if (problem.query_offset.array) {
    problem.query_offset = {problem.sizes.keys - problem.sizes.queries, nullptr};
  }
  return Band::of(problem, 0);
}

}  // namespace

SplitKv SplitKv::largest(const Sizes& sizes) {
  const int64_t tiles = int64_t{sizes.batch} * sizes.heads * ceil_div(sizes.queries, kTileRows);
  const int64_t wanted = std::min<int64_t>(3 * kPlannedMultiprocessors / tiles, kMostSplits);
  const int count = std::max<int>(std::min<int64_t>(wanted, sizes.keys / kFewestKeys), 1);
  return {nullptr, count, ceil_div(sizes.queries, kSlabRows), 1 + sizes.value_size / 8};
}

SplitKv SplitKv::fitted_to(const Problem& problem, const Tiling& tiling, int resident) const {
  if (count == 1) return *this;
  const Band band = likely_band(problem);
  const int tiles = tiling.tiles(problem.sizes);
  double longest = 0, mean = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    const double steps = band.blocks(tiling.rows_of(tile), tiling.block_columns).size();
    longest = std::max(longest, steps);
    mean += steps / tiles;
  }
  const auto cost = [&](int splits) {
    const int work_tiles = problem.sizes.batch * problem.sizes.heads * tiles * splits;
    const int waves = ceil_div(work_tiles, resident);
    const double overhead = splits == 1 ? 0 : kCombineCost + waves * kPartialCost;
    return std::max(longest, waves * mean) / splits + overhead;
  };
  int best = 1;
  for (int splits = 2; splits <= count; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return {partials, best, slabs, vectors};
}

}  // namespace jaxkern::attention

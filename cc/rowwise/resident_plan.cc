#include "rowwise/resident_plan.h"

#include <algorithm>
#include <bit>
#include <climits>

namespace jaxkern::rowwise {
namespace {

// Row indices are ints, and run a few steps past the end.
constexpr int kMaxRows = 1 << 28;
// Enough to pay for a thread's weights.
constexpr int kSteps = 16;

int count_warps(int width, int columns) { return ceil_div(width, columns * kWarpSize); }

int count_shared_bytes(int threads, int columns, int strips) {
  return kResidentExchangeBytes + threads / kWarpSize * strips * strip_bytes(columns);
}

// Blocks of half the largest size share a multiprocessor, so one works while the other waits.
int count_pieces(int warps, int max_warps) {
  if (warps <= max_warps) return 1;
  return std::min<int>(std::bit_ceil<unsigned>(ceil_div(warps, max_warps / 2)), kMaxClusterBlocks);
}

// Each block leaves a row of sums, so those that sum are large, unless multiprocessors would idle.
int count_teams(Shape shape, int lanes, ResidentDemands demands, int multiprocessors) {
  const int threads = demands.sums_columns ? max_resident_threads(demands.columns) : 128;
  const int64_t rows = std::min(ceil_div(shape.rows(), multiprocessors), shape.rows_per_group);
  return round_up(std::clamp<int64_t>(threads / lanes, 1, rows), ceil_div(kWarpSize, lanes));
}

// Waves let the hardware even out the load. But each block that sums leaves a row, and nothing
// hides the start of a large block or a cluster. Those take waves only if groups cannot share one
// evenly.
int64_t count_waves(Shape shape, int64_t steps, int resident, bool sums_columns,
                    int multiprocessors) {
  const int64_t waves = ceil_div(steps * shape.groups, resident * kSteps);
  if (!sums_columns && resident > multiprocessors) return waves;
  return 4 * shape.groups > resident ? std::min<int64_t>(waves, 4) : 1;
}

}  // namespace

int rows_in_largest_block(int width, int columns) {
  return max_resident_threads(columns) / kWarpSize / count_warps(width, columns);
}

float resident_fill(int width, int columns) {
  return float(rows_in_largest_block(width, columns) * width) /
         (max_resident_threads(columns) * columns);
}

// The fullest, since a column costs the same whether or not it is an element. Of two as full, the
// longer has fewer warps to reduce over. But it needs a second row in the block to hide that wait.
int choose_resident_columns(Shape shape, int strips, int max_shared_bytes) {
  int best = kFewestColumns + (shape.is_aligned() ? 0 : 4);
  if (!is_large(shape) || count_warps(shape.width, best) == 1) return best;
  for (int columns = best + 8; columns <= kMostColumns; columns += 8) {
    if (rows_in_largest_block(shape.width, columns) < 2) continue;
    if (count_shared_bytes(max_resident_threads(columns), columns, strips) > max_shared_bytes)
      continue;
    if (resident_fill(shape.width, columns) >= resident_fill(shape.width, best)) best = columns;
  }
  return best;
}

std::optional<ResidentPlan> make_resident_plan(Shape shape, ResidentDemands demands,
                                               const Device& device) {
  const int threads_per_row = ceil_div(shape.width, demands.columns);
  const int warps_per_row = count_warps(shape.width, demands.columns);
  const int max_warps = max_resident_threads(demands.columns) / kWarpSize;
  const int pieces = count_pieces(warps_per_row, max_warps),
            warps = ceil_div(warps_per_row, pieces);
  if (warps > max_warps || (pieces > 1 && !device.has_clusters)) return {};
  if (shape.rows_per_group > kMaxRows) return {};

  // Two lanes' vectors cover a sector.
  const int fewest = shape.is_aligned() ? 2 : kFewestOddLanes;
  const int lanes =
      warps > 1 ? warps * kWarpSize : std::bit_ceil<unsigned>(std::max(threads_per_row, fewest));
  const int teams = pieces > 1 ? 1 : count_teams(shape, lanes, demands, device.multiprocessors);
  const unsigned threads = lanes * teams;
  const int shared_bytes = count_shared_bytes(threads, demands.columns, demands.strips);
  if (shared_bytes > device.max_shared_bytes) return {};
  LaunchShape launch_shape = {0, threads, unsigned(shared_bytes), unsigned(pieces)};
  const int resident = ceil_div(device.resident_blocks(launch_shape), pieces);
  if (resident == 0) return {};

  const int64_t steps = ceil_div(shape.rows_per_group, teams);
  const int64_t waves =
      count_waves(shape, steps, resident, demands.sums_columns, device.multiprocessors);
  int64_t blocks = std::max<int64_t>(waves * resident / shape.groups, 1);
  if (demands.sums_columns) blocks = std::min<int64_t>(blocks, max_summing_blocks_per_group(shape));
  blocks = ceil_div(steps, ceil_div(steps, blocks));  // The fewest that are done as soon.
  if (blocks * shape.groups > INT_MAX / pieces) return {};
  launch_shape.blocks = blocks * shape.groups * pieces;

  constexpr int kLineColumns = 64;
  const int strip_length = strip_bytes(demands.columns) / 2;
  return ResidentPlan{.rows = int(shape.rows_per_group),
                      .width = shape.width,
                      .lanes = lanes,
                      .teams = teams,
                      .rows_in_warp = ceil_div(kWarpSize, lanes),
                      .row_step = int(blocks * teams),
                      .element_step = blocks * teams * shape.width,
                      .last_whole_strip = shape.rows() * shape.width - strip_length,
                      .strip = round_up(ceil_div(shape.width, warps * pieces), kLineColumns),
                      .warps = Divisor(warps),
                      .pieces = Divisor(pieces),
                      .blocks_per_group = Divisor(blocks),
                      .launch_shape = launch_shape};
}

}  // namespace jaxkern::rowwise

// Turns the groups' sizes into the scheduler's table, so that they never reach the host.
#include "common/require.h"
#include "common/runtime.h"
#include "gemm/group_sizes.cuh"
#include "gemm/tile_scheduler.h"

namespace jaxkern::gemm {
namespace {

constexpr int kMostWarps = 32;

struct Params {
  Groups groups;
  TileScheduler scheduler;
};

// Calls visit(index in the table, group) with tiles counted from the entry's first. Gives their
// number.
template <class Visit>
JK_DEVICE int for_each_group(const Params& params, int entry, Visit visit) {
  const auto& [groups, scheduler] = params;
  const bool fits = sizes_fit(groups, entry);
  RunningSum rows, tiles;
  for (int first = 0; first <= groups.count; first += kWarpSize) {
    const int index = first + lane_index();
    const bool is_rest = index == groups.count;
    int size = fits ? size_of_group(groups, entry, index) : 0;
    const int first_row = rows.add(size);
    if (is_rest && groups.clears_rest) size = groups.rows - first_row;

    const bool has_tiles = index < groups.count || (is_rest && !scheduler.splits_k);
    const Content unless_bad = is_rest || size == 0 ? Content::kZeros : Content::kProduct;
    const Group group = {
        .first_tile = tiles.add(has_tiles ? scheduler.row_tiles(size) * scheduler.column_tiles : 0),
        .first_row = entry * groups.rows + first_row,
        .rows = size,
        .matrix = is_rest ? 0 : (groups.share_weights ? 0 : entry * groups.count) + index,
        .content = fits ? unless_bad : Content::kNans};
    if (index <= groups.count) visit(entry * (groups.count + 1) + index, group);
  }
  return tiles.total;
}

// A warp for each entry. Where there are several, each first counts its tiles for the others.
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    fill_table(const __grid_constant__ Params params) {
  __shared__ int tiles_of[kMostWarps];
  const auto& [groups, scheduler] = params;
  const int warp = warp_index(), warps = blockDim.x / kWarpSize;
  RunningSum all_tiles;
  for (int first = 0; first < groups.entries; first += warps) {
    const int entry = first + warp;
    const bool is_followed = entry + 1 < groups.entries;
    const int count = is_followed ? for_each_group(params, entry, [](int, Group) {}) : 0;
    if (lane_index() == 0) tiles_of[warp] = count;
    __syncthreads();
    const int before = all_tiles.add(lane_index() < warps ? tiles_of[lane_index()] : 0);
    __syncthreads();
    if (entry >= groups.entries) continue;

    const int first_tile = __shfl_sync(kAllLanes, before, warp);
    const int tiles = for_each_group(params, entry, [&](int index, Group group) {
      group.first_tile += first_tile;
      params.scheduler.table[index] = group;
    });
    if (!is_followed && lane_index() == 0) {
      scheduler.table[scheduler.table_size].first_tile = first_tile + tiles;
      *scheduler.counter = 0;
    }
  }
}

}  // namespace

int plan_tiles(const Groups& groups, const TileScheduler& scheduler, cudaStream_t stream) {
  const int64_t tiles = scheduler.most_tiles(groups);
  require(tiles < 1 << 30, "a GEMM must have fewer than 2^30 tiles, not up to ", tiles);
  launch(fill_table, {1, unsigned(std::min(groups.entries, kMostWarps) * kWarpSize)}, stream,
         {groups, scheduler});
  return tiles;
}

size_t workspace_bytes(int64_t entries, int64_t groups) {
  return TileScheduler::bytes(entries * (groups + 1));
}

}  // namespace jaxkern::gemm

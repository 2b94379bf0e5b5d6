// How the resident norms spread rows over threads, blocks and clusters.
//
// A thread has a few columns, and steps through rows. At each step a warp holds one strip of
// memory: several narrow rows, or a part of a wider one.
#pragma once

#include <climits>
#include <optional>

#include "common/divisor.h"
#include "common/rows/plan.h"

namespace jaxkern::rowwise {

inline constexpr int kFewestOddLanes = 4;
inline constexpr int kResidentExchangeBytes = 1152;

// A thread's columns are a multiple of 4 in this range, and of 8 exactly if rows are aligned.
inline constexpr int kFewestColumns = 16, kMostColumns = 40;

JK_HOST_DEVICE constexpr bool are_vectors(int columns) { return columns % 8 == 0; }

// In a block, as many as have the registers that the backward pass takes.
JK_HOST_DEVICE constexpr int max_resident_threads(int columns) {
  return columns <= 20 ? 512 : columns <= 28 ? 384 : 256;
}

// In shared memory, a strip of an odd width starts anywhere in its first vector.
JK_HOST_DEVICE constexpr int strip_bytes(int columns) {
  return 2 * kWarpSize * columns + (are_vectors(columns) ? 0 : 16);
}

struct ResidentDemands {
  int columns;  // Of a thread.
  int strips;   // That a warp has in shared memory.
  bool sums_columns;
};

struct ResidentPlan {
  int rows, width;  // Of a group.
  int lanes;        // A team's threads in a block: a power of two up to 32, or whole warps.
  int teams;        // In a block.
  int rows_in_warp;
  int row_step;  // From one step to the next.
  int64_t element_step;
  int64_t last_whole_strip;  // One that starts later may reach past the array's end.
  int strip;                 // The columns of a warp.
  Divisor warps;             // That a team has or shares in a block.
  Divisor pieces;            // The blocks of a cluster.
  Divisor blocks_per_group;  // For each piece.
  LaunchShape launch_shape;
};

// Whether the time goes into the steps, and not into a block's start and end.
inline bool is_large(Shape shape) { return shape.rows() * shape.width > 1 << 23; }

// For rows of a warp or more. The fill is the share of that block's columns that are elements.
int rows_in_largest_block(int width, int columns);
float resident_fill(int width, int columns);

// A thread's columns, by default where shared memory is no limit.
int choose_resident_columns(Shape shape, int strips = 0, int max_shared_bytes = INT_MAX);

// Nothing if the device cannot hold a row this way.
std::optional<ResidentPlan> make_resident_plan(Shape shape, ResidentDemands demands,
                                               const Device& device);

}  // namespace jaxkern::rowwise

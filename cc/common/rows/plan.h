// How rows are spread over threads, blocks and clusters.
//
// A team of threads holds a batch of a few rows in shared memory, or one piece of their width.
// With narrow rows many teams share a block. The pieces of wide rows meet in a cluster, or else in
// global memory between two launches.
#pragma once

#include <functional>

#include "common/rows/rows.h"

namespace jaxkern::rowwise {

inline constexpr int kMaxClusterBlocks = 16;
inline constexpr int kMaxStatisticBytes = 32;

// What a kernel needs.
struct Demands {
  int vector_length;  // Elements in one access.
  int batch_rows;
  int max_threads;
  int thread_bytes;     // Shared memory that a thread should have.
  int vector_bytes;     // Shared memory for each vector of a batch's width.
  int statistic_bytes;  // Of a batch. 0 if the pieces of a row do not depend on each other.
  bool writes_elements;
  // Whether threads keep their columns over many batches, to sum them. Else a block takes one.
  bool keeps_columns;
};

struct Plan {
  Shape shape;
  int lanes;    // Threads in a team: a power of two up to 32, or whole warps.
  int teams;    // In a block: a power of two.
  int vectors;  // Of one row, that a thread holds.
  int pieces;
  bool is_clustered;
  // Rows this far apart start at the same place within a vector, and make a batch. A power of two.
  int period;
  int64_t batches;       // In a group.
  int blocks_per_group;  // For each piece.
  int exchange_bytes;    // The front of shared memory, where teams reduce.
  unsigned shared_bytes;

  JK_HOST_DEVICE int threads() const { return lanes * teams; }

  LaunchShape launch_shape() const {
    return {unsigned(shape.groups * blocks_per_group * pieces), unsigned(threads()), shared_bytes,
            unsigned(is_clustered ? pieces : 1)};
  }
};

// Within its group.
JK_HOST_DEVICE int64_t first_row_of(int64_t batch, int batch_rows, int period) {
  const int64_t within = batch & (period - 1);
  return (batch - within) * batch_rows + within;
}

struct Device {
  int multiprocessors;
  int max_shared_bytes;
  bool has_clusters;
  std::function<int(LaunchShape)> resident_blocks;
};

Plan make_plan(Shape shape, const Demands& demands, const Device& device);

// Bounds that hold on any device, since workspaces are sized before the device is known.
int max_split_pieces(int width);
int max_summing_blocks_per_group(Shape shape);

}  // namespace jaxkern::rowwise

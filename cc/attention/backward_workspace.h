// How the backward pass divides its work, and the scratch memory that its kernels share.
#pragma once

#include <vector_types.h>

#include <algorithm>

#include "attention/attention.h"

namespace jaxkern::attention::backward {

// The rows that one warp holds.
inline constexpr int kSlabRows = 16;

struct BlockShape {
  int keys;     // That a thread block owns.
  int queries;  // That it takes in one step.
  int columns;  // Of the float32 sums.
};

// Each is the largest whose gradients and scores fit into two consumers' registers.
constexpr BlockShape block_shape(int head_size) {
  if (head_size <= 64) return {128, 128, 64};
  if (head_size <= 128) return {128, 64, 128};
  return {64, 64, 256};
}

// What the main kernel needs of 16 queries. Entry l holds queries 2l, 2l + 1, 2l + 8 and 2l + 9:
// the columns of transposed scores that lane l of a quad has.
struct SlabStatistics {
  float4 log2_sum[4];     // +inf for a query that sees nothing or does not exist.
  float4 minus_delta[4];  // residual_grad - out . out_grad
};

// A gradient that several thread blocks add to, in float32. It is stored in the order of the
// registers that it comes from, [sequence, slab, 8 columns, lane], so that adding is coalesced.
struct Sums {
  float4* data;
  int slabs;
  int columns;

  // Null for rows past the last slab.
  JK_HOST_DEVICE float4* at(int sequence, int row, int column = 0) const {
    const int64_t slab = int64_t{sequence} * slabs + row / kSlabRows;
    return row / kSlabRows < slabs ? data + (slab * columns + column) * (kSlabRows / 4) : nullptr;
  }
};

// [sequence, slab], padded to whole steps.
struct Statistics {
  SlabStatistics* data;
  int slabs;

  JK_HOST_DEVICE SlabStatistics* at(int sequence, int row) const {
    return data + int64_t{sequence} * slabs + row / kSlabRows;
  }
};

// Into how many jobs the steps of a key tile are divided. More than one costs a pass through
// float32 sums, so only when the tiles alone are too few to load the GPU evenly.
inline int count_splits(const Sizes& sizes) {
  constexpr int64_t kMultiprocessors = 132;  // An H100's. Sizes must not depend on the device.
  const BlockShape shape = block_shape(sizes.widest_head());
  const int64_t tiles = int64_t{sizes.batch} * sizes.key_heads * ceil_div(sizes.keys, shape.keys);
  const int64_t steps = int64_t{sizes.group_size()} * ceil_div(sizes.queries, shape.queries);
  const int64_t to_fill = std::min(kMultiprocessors / tiles, steps / 4);
  const int64_t to_even_out = std::min(3 * kMultiprocessors / tiles, steps / 32);
  return std::max({to_fill, to_even_out, int64_t{1}});
}

struct Workspace {
  int splits;
  int* ticket_counter;
  Statistics statistics;
  Sums query_sums;
  Sums key_sums, value_sums;  // Empty without splits. They are adjacent, and come last.
  size_t split_bytes;
  size_t bytes;

  Workspace(const Sizes& sizes, void* memory) : splits(count_splits(sizes)), bytes(0) {
    const BlockShape shape = block_shape(sizes.widest_head());
    const auto take = [&]<class Item>(Item*& pointer, size_t count) {
      pointer = reinterpret_cast<Item*>(reinterpret_cast<uintptr_t>(memory) + bytes);
      bytes += round_up(count * sizeof(Item), 256);
    };
    const auto take_sums = [&](Sums& sums, size_t heads, int rows) {
      sums = {nullptr, ceil_div(rows, kSlabRows), shape.columns};
      take(sums.data, sizes.batch * heads * sums.slabs * shape.columns * (kSlabRows / 4));
    };

    take(ticket_counter, 1);
    statistics.slabs = round_up(sizes.queries, shape.queries) / kSlabRows;
    take(statistics.data, size_t(sizes.batch) * sizes.heads * statistics.slabs);
    take_sums(query_sums, sizes.heads, sizes.queries);
    const size_t unsplit_bytes = bytes;
    take_sums(key_sums, sizes.key_heads, splits > 1 ? sizes.keys : 0);
    take_sums(value_sums, sizes.key_heads, splits > 1 ? sizes.keys : 0);
    split_bytes = bytes - unsplit_bytes;
  }
};

}  // namespace jaxkern::attention::backward

// The scratch memory that the kernels of one pass share.
#pragma once

#include <vector_types.h>

#include "attention/key_split.h"
#include "attention/tilings.h"

namespace jaxkern::attention {

// What the backward pass needs of 16 queries. Entry l holds queries 2l, 2l + 1, 2l + 8 and 2l + 9:
// the columns of transposed scores that lane l of a quad has.
struct SlabStatistics {
  // The residual in the units of Exponents, and +inf for a query that sees nothing or is padding.
  float4 log_sum[4];
  float4 log_sum_low[4];  // The rest of it, in powers of two.
  float4 minus_delta[4];  // residual_grad - out . out_grad

  // A query's place among the 16 floats of a member.
  static JK_HOST_DEVICE int place_of(int row) { return row % 8 / 2 * 4 + row / 8 * 2 + row % 2; }
};

// [sequence, slab], padded to whole tiles.
struct Statistics {
  static constexpr int kLargestTile = 128;

  SlabStatistics* data;
  int slabs;

  JK_HOST_DEVICE SlabStatistics* at(int sequence, int row) const {
    return data + int64_t{sequence} * slabs + row / kSlabRows;
  }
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

// What a pass does not need is null.
struct Workspace {
  int* ticket_counter = nullptr;
  MaskBits mask_bits = {};
  int* list_memory = nullptr;
  size_t list_entries = 0;
  KeySplit key_split;  // For Hopper's forward pass.
  Statistics statistics = {};

  // For Hopper's backward pass, unless it must be reproducible.
  int query_splits = 1;  // Into how many jobs the steps of a key tile are divided.
  Sums query_sums = {};
  Sums key_sums = {}, value_sums = {};  // Only with splits. They are adjacent, and come last.
  size_t key_value_sums_bytes = 0;

  size_t bytes = 0;

  Workspace(const Footprint& footprint, bool on_hopper, void* memory);
};

}  // namespace jaxkern::attention

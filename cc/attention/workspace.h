// The scratch memory that the kernels of one pass share.
#pragma once

#include <vector_types.h>

#include "attention/forward/split_kv.h"
#include "attention/tilings.h"
#include "attention/wide/strips.h"

namespace jaxkern::attention {

// What the backward pass needs of 16 queries. Entry l holds queries 2l, 2l + 1, 2l + 8 and 2l + 9:
// the columns of transposed scores that lane l of a quad has.
struct SlabStatistics {
  // The LSE is shift + log_sum * ln(2). The shift is zero unless it must be subtracted first:
  // see Exponents. log_sum is +inf for a query that sees nothing or is padding.
  float4 shift[4];
  float4 log_sum[4];
  float4 minus_delta[4];  // lse_grad - out . out_grad

  // A query's place among the 16 floats of a member.
  static JK_HOST_DEVICE int place_of(int row) { return row % 8 / 2 * 4 + row / 8 * 2 + row % 2; }
};

// By how much 16 queries' score gradients, summed over the keys, exceed what they should.
struct SlabExcess {
  float of_rounded[kSlabRows];  // As the GEMM with the keys takes them.
  // With a soft cap, nothing says what those should sum to. Above is then only what rounding adds,
  // and here the excess before the cap's derivative.
  float before_cap[kSlabRows];
};

// [sequence, slab], padded to whole tiles.
template <class Slab>
struct PerSlab {
  static constexpr int kLargestTile = 128;

  Slab* data;
  int slabs;

  // Stands for all of them where only the slab of this row is used.
  static JK_HOST_DEVICE PerSlab only(Slab* slab, int row) { return {slab - row / kSlabRows, 0}; }

  JK_HOST_DEVICE int index(int sequence, int row) const {
    return sequence * slabs + row / kSlabRows;
  }
  JK_HOST_DEVICE Slab* at(int sequence, int row) const { return data + index(sequence, row); }
};

struct Statistics : PerSlab<SlabStatistics> {
  int* has_shifts;  // Whether any query has one.
};

using Excess = PerSlab<SlabExcess>;

// A gradient that several thread blocks add to, in float32. It is stored in the order of the
// registers that it comes from, [sequence, slab, 8 columns, lane], so that adding is coalesced.
struct Sums {
  float4* data;
  int slabs;
  int columns;
  // Only Hopper adds a float4 at once. Elsewhere each of its numbers has a plane of 32 lanes.
  bool is_planar;

  // Null for rows past the last slab.
  JK_HOST_DEVICE float4* at(int sequence, int row, int column = 0) const {
    const int64_t slab = int64_t{sequence} * slabs + row / kSlabRows;
    return row / kSlabRows < slabs ? data + (slab * columns + column) * (kSlabRows / 4) : nullptr;
  }
};

// What a pass does not need is null.
struct Workspace {
  int* tile_counter = nullptr;
  MaskBits mask_bits = {};
  int* list_memory = nullptr;
  size_t list_entries = 0;
  SplitKv split_kv;  // For the forward pass in 16 bits.
  Statistics statistics = {};
  Excess excess = {};

  // For a backward pass that finds the scores once, and so adds atomically.
  int query_splits = 1;  // Into how many work tiles the steps of a key tile are divided.
  Sums query_sums = {};
  Sums key_sums = {}, value_sums = {};  // Only with splits. They are adjacent, and come last.
  size_t key_value_sums_bytes = 0;

  // For wide heads. They also have the query sums, and where strips divide a GQA group's queries,
  // the key and value sums of one group.
  char* strip = nullptr;
  SlabExcess* strip_excess = nullptr;

  size_t bytes = 0;

  Workspace(const Footprint& footprint, bool on_hopper, void* memory);
};

}  // namespace jaxkern::attention

// What some of the keys contribute to a warp's 16 queries, on its way through a SplitKv's memory.
#pragma once

#include "attention/forward/epilogue.cuh"
#include "attention/forward/split_kv.h"

namespace jaxkern::attention {

template <int kColumns>
JK_DEVICE void write_partial(const SplitKv& split, int index, int sequence, int first_query,
                             const Fragment<kColumns>& weighted_values, Denominators denominators) {
  float4* target = split.partials + split.index(sequence, first_query, index) + lane_index();
  const int vectors = first_query < split.slabs * kSlabRows ? split.vectors : 0;
  const auto [maximum, sum] = denominators;
  store_if(vectors > 0, target, {maximum.of[0], maximum.of[1], sum.of[0], sum.of[1]});
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    store_if(1 + i < vectors, target + (1 + i) * kWarpSize, weighted_values.vector(i));
  }
}

}  // namespace jaxkern::attention

// What some of the keys contribute to a warp's 16 queries, on its way through a SplitKv's memory.
#pragma once

#include "attention/forward/epilogue.cuh"
#include "attention/forward/split_kv.h"
#include "common/vector.cuh"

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

template <int kColumns>
struct PartialRows {
  Fragment<kColumns> weighted_values;
  Denominators denominators;

  // Of no keys. The maximum is finite, so that combining subtracts no infinity from another.
  JK_DEVICE PartialRows() : denominators{{-FLT_MAX, -FLT_MAX}, {0, 0}} { weighted_values.clear(); }

  JK_DEVICE void read(const SplitKv& split, int index, int sequence, int first_query,
                      int first_column) {
    const float4* source =
        split.partials + split.index(sequence, first_query, index) + lane_index();
    const float4 head = __ldcs(source);
    denominators = {{head.x, head.y}, {head.z, head.w}};
    repeat<kColumns / 8>([&](int i) {
      const int vector = 1 + first_column / 8 + i;
      if (vector < split.vectors)
        weighted_values.set_vector(i, __ldcs(source + vector * kWarpSize));
    });
  }

  JK_DEVICE void combine(PartialRows other) {
    RowValues own, others;
    repeat<2>([&](int half) {
      float &maximum = denominators.maximum.of[half], &sum = denominators.sum.of[half];
      const float raised = fmaxf(maximum, other.denominators.maximum.of[half]);
      own.of[half] = fast_exp(maximum - raised);
      others.of[half] = fast_exp(other.denominators.maximum.of[half] - raised);
      maximum = raised;
      sum = sum * own.of[half] + other.denominators.sum.of[half] * others.of[half];
    });
    weighted_values.scale_rows(own);
    other.weighted_values.scale_rows(others);
    weighted_values.combine(other.weighted_values, std::plus());
  }
};

}  // namespace jaxkern::attention

// The forward epilogue for a warp's queries.
#pragma once

#include "attention/arrays.cuh"
#include "common/online_softmax.cuh"

namespace jaxkern::attention {

// Replaces each value by what rounding value * factor to T loses.
template <class T, int kColumns>
JK_DEVICE void keep_rounding_errors(Fragment<kColumns>& fragment, RowValues factors) {
  // Rounds again, since keeping the output's rounded values until here would spill.
  for (float& factor : factors.of) factor = __int_as_float(fresh(__float_as_int(factor)));
#pragma unroll
  for (int i = 0; i < fragment.kSize; i += 2) {
    float &even = fragment.values[i], &odd = fragment.values[i + 1];
    const float factor = factors.of[i / 2 % 2];
    const float2 rounded = unpack_pair<T>(pack_pair<T>(even * factor, odd * factor));
    even = fmaf(even, factor, -rounded.x), odd = fmaf(odd, factor, -rounded.y);
  }
}

// Lets the sink join the denominators, and writes the output and the LSE of 16 queries.
// Uses `weighted_values` up.
template <class T, int kColumns>
JK_DEVICE void run_epilogue(const Problem& problem, Fragment<kColumns>& weighted_values,
                            Denominators denominators, int batch, int head, int first_query,
                            int first_column = 0) {
  // A query that sees no key has weighed values by zero, which does not stop a NaN.
  const RowValues& sums = denominators.sum;
  if (__any_sync(kAllLanes, sums.of[0] == 0 || sums.of[1] == 0)) {
    weighted_values.for_each(
        [&](float& value, int half, int) { value = sums.of[half] == 0 ? 0 : value; });
  }

  RowValues normalizer, lse, lse_low;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Normalization row({denominators.maximum.of[half], sums.of[half]}, problem.dropout.gain,
                            problem.sinks,
                            [&] { return __ldg(problem.sinks + problem.sequence(batch, head)); });
    normalizer.of[half] = row.factor, lse.of[half] = row.lse, lse_low.of[half] = row.lse_low;
  }
  if (first_column == 0) {
    store_per_query(problem, lse, problem.lse, batch, head, first_query);
    if (problem.lse_low) {
      store_per_query(problem, lse_low, problem.lse_low, batch, head, first_query);
    }
  }
  store(weighted_values, normalizer, view<T>(problem.out, batch, head, first_query, first_column));
  if constexpr (sizeof(T) == 2) {
    if (!problem.out_low) return;
    keep_rounding_errors<T>(weighted_values, normalizer);
    store(weighted_values, {1, 1},
          view<bfloat16>(problem.out.at(problem.out_low), batch, head, first_query, first_column));
  }
}

}  // namespace jaxkern::attention

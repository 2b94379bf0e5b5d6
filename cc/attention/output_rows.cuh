// The end of the forward pass for a warp's queries.
#pragma once

#include "attention/arrays.cuh"
#include "common/online_softmax.cuh"

namespace jaxkern::attention {

// Lets the sink join the denominators, and writes the output and the residuals of 16 queries.
template <class T, int kColumns>
JK_DEVICE void write_rows(const Problem& problem, const Fragment<kColumns>& weighted_values,
                          Denominators denominators, int batch, int head, int first_query,
                          int first_column = 0) {
  RowValues normalizer, residual, residual_low;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float maximum = denominators.maximum.of[half], sum = denominators.sum.of[half];
    float gain = problem.dropout.gain;
    if (problem.sinks) {
      const float sink = __ldg(problem.sinks + problem.sequence(batch, head));
      const float top = fmaxf(maximum, sink), kept = fast_exp(maximum - top);
      sum = fmaf(sum, kept, fast_exp(sink - top));
      gain *= kept;
      maximum = top;
    }
    const float log_sum = __logf(sum);
    normalizer.of[half] = sum == 0 ? 0 : rough_quotient(gain, sum);
    residual.of[half] = maximum + log_sum;
    residual_low.of[half] = sum == 0 ? 0 : (maximum - residual.of[half]) + log_sum;
  }
  if (first_column == 0) {
    store_per_query(problem, residual, problem.residual, batch, head, first_query);
    if (problem.residual_low) {
      store_per_query(problem, residual_low, problem.residual_low, batch, head, first_query);
    }
  }
  store(weighted_values, normalizer, view<T>(problem.out, batch, head, first_query, first_column));
}

}  // namespace jaxkern::attention

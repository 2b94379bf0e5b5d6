// Softmax over rows that arrive one block of columns at a time.
#pragma once

#include <cfloat>

#include "common/fragment.cuh"

namespace jaxkern::attention {

class OnlineSoftmax {
 public:
  // Takes in the maximum of scale * scores, for a positive `scale` and hidden scores of -inf.
  // Returns the factors that bring sums over earlier blocks to the new maximum.
  template <int kColumns>
  JK_DEVICE RowValues raise_maximum(const Fragment<kColumns>& scores, float scale) {
    RowValues correction;
    const RowValues largest = reduce(scores, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float maximum = fmaxf(maximum_[half], quad_max(largest.of[half]) * scale);
      correction.of[half] = fast_exp2(maximum_[half] - maximum);
      maximum_[half] = maximum;
      lane_sum_[half] *= correction.of[half];
    }
    return correction;
  }

  // Replaces the same scores by scale * score - maximum.
  template <int kColumns>
  JK_DEVICE void shift(Fragment<kColumns>& scores, float scale) const {
    scores.for_each(
        [&](float& score, int half, int) { score = fmaf(score, scale, -maximum_[half]); });
  }

  // Replaces shifted scores by 2^score, and adds those to the denominator.
  template <int kColumns>
  JK_DEVICE void exponentiate(Fragment<kColumns>& scores) {
    scores.for_each([](float& score, int, int) { score = fast_exp2(score); });
    const RowValues added = reduce(scores, [](float a, float b) { return a + b; });
    lane_sum_[0] += added.of[0];
    lane_sum_[1] += added.of[1];
  }

  struct Totals {
    RowValues normalizer;  // 0 for a row that saw nothing,
    RowValues log_sum;     // whose natural log of the denominator is -inf.
  };

  JK_DEVICE Totals totals() const {
    Totals result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(lane_sum_[half]);
      result.normalizer.of[half] = sum == 0 ? 0 : __fdividef(1, sum);
      result.log_sum.of[half] = (maximum_[half] + __log2f(sum)) * kLn2;
    }
    return result;
  }

 private:
  // Over this lane's columns, in two chains a row to halve the latency.
  template <int kColumns, class Combine>
  static JK_DEVICE RowValues reduce(const Fragment<kColumns>& scores, Combine combine) {
    float chains[4];
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      chains[i % 4] = i < 4 ? scores.values[i] : combine(chains[i % 4], scores.values[i]);
    }
    return {combine(chains[0], chains[1]), combine(chains[2], chains[3])};
  }

  // Finite, so that a wholly hidden block subtracts no infinity from another.
  float maximum_[2] = {-FLT_MAX, -FLT_MAX};
  float lane_sum_[2] = {0, 0};
};

}  // namespace jaxkern::attention

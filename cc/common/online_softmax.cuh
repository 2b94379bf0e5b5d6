// Softmax over rows that arrive one block of columns at a time.
#pragma once

#include <cfloat>

#include "common/fragment.cuh"

namespace jaxkern {

// How scores become powers of two: (score * factor - shift) * unit.
//
// As a rule the factor has log2(e) in it and the unit is 1, which makes one instruction. But the
// shift is then a rounded product, and a bias such as -1e9 would swamp it. With one, the factor
// is 1, so that subtracting comes first and is exact.
struct Exponents {
  float factor;
  bool subtracts_first;

  static JK_DEVICE Exponents of_plain(float scale) { return {scale * kLog2E, false}; }
  static JK_DEVICE Exponents of_scores() { return {1, true}; }

  JK_DEVICE float unit() const { return subtracts_first ? kLog2E : 1; }
};

// The softmax's denominator is sum * exp(maximum).
struct Denominators {
  RowValues maximum, sum;
};

class OnlineSoftmax {
 public:
  // A maximum needs a positive factor, so a negative one's sign goes to the scores.
  template <int kColumns>
  static JK_DEVICE void take_sign(Exponents exponents, Fragment<kColumns>& scores) {
    if (exponents.factor < 0) scores.for_each([](float& score, int, int) { score = -score; });
  }

  // What is left then. A zero would turn hidden scores into NaN.
  static JK_DEVICE Exponents positive(Exponents exponents) {
    return {fabsf(exponents.factor) + FLT_MIN, exponents.subtracts_first};
  }

  // Takes in the maximum of scores of which the hidden ones are -inf. Returns the factors that
  // bring sums over earlier blocks to the new maximum.
  template <int kColumns>
  JK_DEVICE RowValues raise_maximum(const Fragment<kColumns>& scores, Exponents exponents) {
    RowValues correction;
    const RowValues largest = reduce(scores, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float maximum = fmaxf(maximum_[half], quad_max(largest.of[half]) * exponents.factor);
      correction.of[half] = fast_exp2((maximum_[half] - maximum) * exponents.unit());
      maximum_[half] = maximum;
      lane_sum_[half] *= correction.of[half];
    }
    return correction;
  }

  // Replaces the same scores by their distance from the maximum, in powers of two.
  template <int kColumns>
  JK_DEVICE void shift(Fragment<kColumns>& scores, Exponents exponents) const {
    scores.for_each([&](float& score, int half, int) {
      score = fmaf(score, exponents.factor, -maximum_[half]);
    });
    if (exponents.subtracts_first) scores.scale_rows({kLog2E, kLog2E});
  }

  // Replaces shifted scores by 2^score, and adds those to the denominator.
  template <int kColumns>
  JK_DEVICE void exponentiate(Fragment<kColumns>& scores) {
    scores.for_each([](float& score, int, int) { score = fast_exp2(score); });
    const RowValues added = reduce(scores, [](float a, float b) { return a + b; });
    lane_sum_[0] += added.of[0];
    lane_sum_[1] += added.of[1];
  }

  JK_DEVICE Denominators denominators(Exponents exponents) const {
    const float unit = exponents.subtracts_first ? 1 : kLn2;
    return {{maximum_[0] * unit, maximum_[1] * unit},
            {quad_sum(lane_sum_[0]), quad_sum(lane_sum_[1])}};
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

}  // namespace jaxkern

// Softmax over rows that arrive one block of columns at a time.
#pragma once

#include <cfloat>

#include "common/denominator.h"
#include "common/fragment.cuh"

namespace jaxkern {

// How a score becomes a power of two: (score * scale - shift) * log2(e).
//
// One multiply-add does it, but rounds shift * log2(e) on the way, an error that grows with the
// shift. Past `exact_above`, the scaled score is rounded instead and the shift is subtracted first.
// That is exact near the maximum, so both passes agree on the weights whatever the scores' size.
struct Exponents {
  // Below it, the multiply-add moves a weight by less than 2e-5.
  static constexpr float kLargeShift = 128;

  float scale;
  float exact_above = kLargeShift;

  JK_DEVICE bool is_exact(float shift) const { return fabsf(shift) > exact_above; }
};

// Those of a thread's two rows.
struct Denominators {
  RowValues maximum, sum;
};

// The end of a row's softmax, where any sink joins the denominator.
struct Normalization {
  float factor;        // For the weighted values.
  float lse, lse_low;  // The latter is what rounding the former lost.

  JK_DEVICE Normalization(Denominator keys, float gain, bool has_sink, auto load_sink) {
    float maximum = keys.maximum, sum = keys.sum, log_sum = __logf(sum);
    if (has_sink) {
      const float sink = load_sink();
      const float top = fmaxf(maximum, sink), kept = fast_exp(maximum - top);
      const float of_keys = sum * kept;
      sum = of_keys + fast_exp(sink - top);
      // The backward pass takes the keys' share from this, however little a sink leaves them.
      log_sum = sink == top && of_keys < 0x1p-6f ? small_log1p(of_keys) : __logf(sum);
      gain *= kept;
      maximum = top;
    }
    factor = sum == 0 ? 0 : rough_quotient(gain, sum);
    lse = maximum + log_sum;
    lse_low = sum == 0 ? 0 : (maximum - lse) + log_sum;
  }
};

struct MultiplyAdd {
  RowValues factor, term;

  template <int kColumns>
  JK_DEVICE void operator()(Fragment<kColumns>& scores) const {
    scores.for_each(
        [&](float& score, int half, int) { score = fmaf(score, factor.of[half], term.of[half]); });
  }
};

class OnlineSoftmax {
 public:
  // A maximum needs a positive scale, so a negative one's sign goes to the scores.
  template <int kColumns>
  static JK_DEVICE void take_sign(Exponents exponents, Fragment<kColumns>& scores) {
    if (exponents.scale < 0) scores.for_each([](float& score, int, int) { score = -score; });
  }

  // What is left then. A zero would turn hidden scores into NaN.
  static JK_DEVICE Exponents positive(Exponents exponents) {
    return {fabsf(exponents.scale) + FLT_MIN, exponents.exact_above};
  }

  // Takes in the maximum of scores of which the hidden ones are -inf. Returns the factors that
  // bring sums over earlier blocks to the new maximum.
  template <int kColumns>
  JK_DEVICE RowValues raise_maximum(const Fragment<kColumns>& scores, Exponents exponents) {
    return raise_maximum(lane_maximum(scores), exponents);
  }

  template <int kColumns>
  static JK_DEVICE RowValues lane_maximum(const Fragment<kColumns>& scores) {
    return reduce(scores, [](float a, float b) { return fmaxf(a, b); });
  }

  JK_DEVICE RowValues raise_maximum(RowValues largest, Exponents exponents) {
    RowValues correction;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest.of[half] = fmaxf(maximum_[half], largest.of[half] * exponents.scale);
    }
    // Each lane votes for its own columns, so that the vote need not wait for the exchange.
    may_be_exact_ = __any_sync(
        kAllLanes, exponents.is_exact(largest.of[0]) || exponents.is_exact(largest.of[1]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float maximum = quad_max(largest.of[half]);
      correction.of[half] = fast_exp(maximum_[half] - maximum);
      maximum_[half] = maximum;
      lane_sum_[half] *= correction.of[half];
    }
    return correction;
  }

  // Subtracts the maximum from the same scores where that must come first. Returns what then makes
  // them their distance from the maximum, in powers of two.
  template <int kColumns>
  JK_DEVICE MultiplyAdd subtract_if_large(Fragment<kColumns>& scores, Exponents exponents) const {
    const float factor = exponents.scale * kLog2E;
    MultiplyAdd rest = {{factor, factor}, {-maximum_[0] * kLog2E, -maximum_[1] * kLog2E}};
    if (__builtin_expect(!may_be_exact_, true)) return rest;
    if (exponents.exact_above == 0 && exponents.scale == 1) {
      scores.for_each([&](float& score, int half, int) { score -= maximum_[half]; });
      return {rest.factor, {0, 0}};
    }
    // Row by row, so that no row's bits depend on its neighbours.
    RowValues scale = {1, 1}, first = {0, 0};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!exponents.is_exact(maximum_[half])) continue;
      scale.of[half] = exponents.scale, first.of[half] = maximum_[half];
      rest.factor.of[half] = kLog2E, rest.term.of[half] = 0;
    }
    scores.for_each([&](float& score, int half, int) {
      score = __fmul_rn(score, scale.of[half]) - first.of[half];
    });
    return rest;
  }

  // Both steps at once.
  template <int kColumns>
  JK_DEVICE void shift(Fragment<kColumns>& scores, Exponents exponents) const {
    subtract_if_large(scores, exponents)(scores);
  }

  // Replaces shifted scores by 2^score, and adds those to the denominator.
  template <int kColumns>
  JK_DEVICE void exponentiate(Fragment<kColumns>& scores) {
    scores.for_each([](float& score, int, int) { score = fast_exp2(score); });
    const RowValues added = reduce(scores, [](float a, float b) { return a + b; });
    lane_sum_[0] += added.of[0];
    lane_sum_[1] += added.of[1];
  }

  JK_DEVICE float maximum(int half) const { return maximum_[half]; }

  JK_DEVICE Denominators denominators() const {
    return {{maximum_[0], maximum_[1]}, {quad_sum(lane_sum_[0]), quad_sum(lane_sum_[1])}};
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
  bool may_be_exact_;
};

}  // namespace jaxkern

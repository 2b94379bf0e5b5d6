// The arithmetic that softmax, log softmax and cross entropy share.
#pragma once

#include "common/rows/format.cuh"

namespace jaxkern::rowwise {

// Results of 16 bits hide the few last bits that the fast form loses.
template <class F>
JK_DEVICE typename F::Real exponential(typename F::Real x) {
  if constexpr (F::kWidestBytes == 2) {
    return fast_exp(x);
  } else {
    return exp(x);
  }
}

// The sum of exp(x - maximum), where hidden elements are -inf. If all are, the sum is 0.
template <class F>
struct Exponentials {
  using Real = typename F::Real;

  // Finite, so that no infinity is subtracted from another.
  Real maximum = cuda::std::numeric_limits<Real>::lowest();
  Real sum = 0;

  // Returns the weights that it has added.
  JK_DEVICE auto absorb(typename F::Values x) {
    const Real earlier = maximum;
    repeat<F::kLength>([&](int i) { maximum = max(maximum, x[i]); });
    repeat<F::kLength>([&](int i) { x[i] = weight(x[i]); });
    sum = sum * weight(earlier) + x.sum();
    return x;
  }

  JK_DEVICE void merge(auto lanes) {
    const Real own_maximum = maximum;
    lanes.maximum(maximum);
    sum *= weight(own_maximum);
    lanes.sum(sum);
  }

  JK_DEVICE Real weight(Real x) const { return exponential<F>(x - maximum); }
  JK_DEVICE Real log_sum() const { return log(sum); }

  // What finish() needs, so that a row with nothing visible gives 0, or -inf for the log.
  JK_DEVICE Real normalizer(bool is_log) const {
    return sum == 0 ? 0 : is_log ? log_sum() : 1 / sum;
  }

  template <bool kIsLog>
  JK_DEVICE Real finish(Real x, Real normalizer) const {
    return kIsLog ? x - maximum - normalizer : weight(x) * normalizer;
  }
};

// Clears hidden elements of the NaN that the rest of their row has given them.
template <class Values>
JK_DEVICE void restore_hidden(const Values& x, Values& results, bool is_log) {
  repeat<sizeof x / sizeof x[0]>([&](int i) {
    if (x[i] == -kInfinity) results[i] = is_log ? x[i] : 0;
  });
}

// What the gradient needs of a row. The backward pass starts again from the logits: it reads as
// much as it would of the result, whose rounding would add to the gradient's error.
template <class F>
struct GradientSums {
  using Real = typename F::Real;

  Exponentials<F> exponentials;
  Real weighted = 0;  // The cotangents times exp(x - maximum), for softmax.
  Real plain = 0;     // The cotangents, for log softmax.

  JK_DEVICE void absorb(const typename F::Values& x, const typename F::Values& grad, bool is_log) {
    const Real earlier = exponentials.maximum;
    const auto weights = exponentials.absorb(x);
    if (is_log) {
      plain += grad.sum();
    } else {
      weighted *= exponentials.weight(earlier);
      // A hidden element's cotangent may be NaN.
      repeat<F::kLength>([&](int i) {
        if (x[i] != -kInfinity) weighted += weights[i] * grad[i];
      });
    }
  }

  JK_DEVICE void merge(auto lanes) {
    const Real own_maximum = exponentials.maximum;
    exponentials.merge(lanes);
    weighted *= exponentials.weight(own_maximum);
    lanes.sum(weighted, plain);
  }
};

template <class F>
class LogitGradient {
 public:
  using Real = typename F::Real;

  LogitGradient() = default;

  // One of the two sums is 0.
  JK_DEVICE explicit LogitGradient(const GradientSums<F>& row)
      : maximum_(row.exponentials.maximum),
        normalizer_(row.exponentials.normalizer(/*is_log=*/false)),
        shared_(row.weighted * normalizer_ + row.plain) {}

  template <bool kIsLog>
  JK_DEVICE Real at(Real x, Real cotangent) const {
    const Real probability = exponential<F>(x - maximum_) * normalizer_;
    // A hidden element stays clear of a NaN elsewhere in its row.
    if (!kIsLog) return x == -kInfinity ? 0 : probability * (cotangent - shared_);
    return normalizer_ == 0 ? 0 : x == -kInfinity ? cotangent : cotangent - probability * shared_;
  }

 private:
  Real maximum_, normalizer_, shared_;
};

// Calls run<true>() or run<false>(), so that a flag is tested once and not for each element.
template <class Run>
JK_DEVICE void with_flag(bool flag, Run run) {
  flag ? run.template operator()<true>() : run.template operator()<false>();
}

}  // namespace jaxkern::rowwise

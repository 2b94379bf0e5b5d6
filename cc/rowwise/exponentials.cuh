// The arithmetic that softmax, log softmax and cross entropy share.
#pragma once

#include "rowwise/format.cuh"

namespace jaxkern::rowwise {

// Results of 16 bits hide the few last bits that the fast form loses.
template <class F>
JK_DEVICE typename F::Real exponential(typename F::Real x) {
  if constexpr (F::kWidestBytes == 2) {
    return fast_exp2(x * kLog2E);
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

  JK_DEVICE void absorb(const typename F::Values& x) {
    const Real earlier = maximum;
    repeat<F::kLength>([&](int i) { maximum = max(maximum, x[i]); });
    Real added = weight(x[0]);
    repeat<F::kLength - 1>([&](int i) { added += weight(x[i + 1]); });
    sum = sum * weight(earlier) + added;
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

  JK_DEVICE void save(Array maxima, Array log_sums, int64_t row) const {
    if (maxima) store_wide(maxima, row, maximum);
    if (log_sums) store_wide(log_sums, row, log_sum());
  }
};

// What a forward pass saved of a row.
template <class F>
struct SavedRow {
  using Real = typename F::Real;
  Real maximum = 0, log_sum = 0;

  static JK_DEVICE SavedRow load(Array maxima, Array log_sums, int64_t row) {
    return {load_wide<Real>(maxima, row), load_wide<Real>(log_sums, row)};
  }

  JK_DEVICE bool sees_nothing() const { return log_sum == -kInfinity; }
  JK_DEVICE Real probability(Real x) const { return exponential<F>(x - maximum - log_sum); }
};

// Both gradients have the form u - p * sum(u), for the probability p. For log softmax u is the
// cotangent, and for softmax it is p times that. This turns (saved, cotangent) into (p, u).
template <bool kIsLog, class F, class Real>
JK_DEVICE void to_gradient_terms(const SavedRow<F>& row, Real& saved, Real& cotangent) {
  if constexpr (kIsLog) {
    saved = row.sees_nothing() ? 0 : row.probability(saved);
    cotangent = row.sees_nothing() ? 0 : cotangent;
  } else {
    cotangent = saved == 0 ? 0 : saved * cotangent;  // A hidden element's cotangent may be NaN.
  }
}

template <class Real>
struct Total {
  Real value = 0;

  JK_DEVICE void merge(auto lanes) { lanes.sum(value); }
};

// Calls run<true>() or run<false>(), so that a flag is tested once and not for each element.
template <class Run>
JK_DEVICE void with_flag(bool flag, Run run) {
  flag ? run.template operator()<true>() : run.template operator()<false>();
}

}  // namespace jaxkern::rowwise

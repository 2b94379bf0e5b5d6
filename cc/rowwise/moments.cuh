// The statistic of a norm's forward pass.
#pragma once

#include "common/vector.cuh"

namespace jaxkern::rowwise {

// Sums of powers of x - center. Any center gives the exact mean and variance, and one near the
// mean keeps them free of cancellation however large the mean is.
template <class Real>
struct Moments {
  Real count = 0, center = 0, first = 0, second = 0;

  JK_DEVICE void merge(auto lanes) {
    Real total = count, weighted = count * center;
    lanes.sum(total, weighted);
    const Real merged = rough_quotient(weighted, max(total, Real(1))), moved = center - merged;
    second += moved * (2 * first + count * moved);
    first += count * moved;
    lanes.sum(first, second);
    count = total, center = merged;
  }

  JK_DEVICE Real off_center(int width) const { return rough_quotient(first, Real(width)); }

  JK_DEVICE Real variance(int width) const {
    const Real spread = second * (1 / Real(width)) - off_center(width) * off_center(width);
    return spread < 0 ? 0 : spread;
  }

  // To those of the two arrays that are present.
  JK_DEVICE void write(Array means, Array variances, int64_t row, int width) const {
    if (means) store_wide(means, row, center + off_center(width));
    if (variances) store_wide(variances, row, variance(width));
  }
};

// Brings a row's elements to a mean of 0 and a variance of 1.
template <class Real>
struct Normalizer {
  Real center, factor, shift;

  Normalizer() = default;
  JK_DEVICE Normalizer(const Moments<Real>& row, int width, double epsilon)
      : center(row.center),
        factor(rsqrt(row.variance(width) + Real(epsilon))),
        shift(-row.off_center(width) * factor) {}

  JK_DEVICE Real operator()(Real x) const { return (x - center) * factor + shift; }
};

}  // namespace jaxkern::rowwise

// The backward pass between its products: from scores and the weights' gradients to the weights
// and the scores' gradients.
#pragma once

#include <functional>

#include "attention/dropout.cuh"
#include "attention/hiding.cuh"
#include "attention/scoring.cuh"
#include "attention/workspace.h"

namespace jaxkern::attention {

using Statistic = float4 (SlabStatistics::*)[4];

// One statistic of each query, repeated for all its keys. `slabs` start at the patch's queries.
template <Rows kRows, int kColumns>
JK_DEVICE Fragment<kColumns> spread(const SlabStatistics* slabs, Statistic statistic) {
  Fragment<kColumns> spread;
  if constexpr (kRows == Rows::kKeys) {
#pragma unroll
    for (int slab = 0; slab < kColumns / kSlabRows; ++slab) {
      const auto [a, b, c, d] = (slabs[slab].*statistic)[lane_in_quad()];
      spread.set_vector(2 * slab, {a, b, a, b});
      spread.set_vector(2 * slab + 1, {c, d, c, d});
    }
  } else {
    const float* numbers = reinterpret_cast<const float*>(slabs->*statistic);
    spread.for_each([&](float& value, int half, int) {
      value = numbers[SlabStatistics::place_of(fragment_row(half))];
    });
  }
  return spread;
}

// With respect to what a gradient is taken: the scaled products, or the sum that a bias joins.
enum class Upstream { kProducts, kBias };

// What stays the same over a kernel's steps.
struct Differentiation {
  const Problem& problem;
  const MaskBits& mask_bits;
  Band band;
  float scale;

  // Turns `products` into weights and `grads`, which are out_grad @ values.T, into the gradient.
  // The weights have yet to pass through drop().
  template <class T, Upstream kUpstream = Upstream::kProducts, Rows kRows, int kColumns,
            class Bias = GlobalBias>
  JK_DEVICE void run(Patch<kRows> patch, bool is_mixed, const SlabStatistics* statistics,
                     Fragment<kColumns>& products, Fragment<kColumns>& grads,
                     Bias bias = {}) const {
    const auto each_query = [&](Statistic which) {
      return spread<kRows, kColumns>(statistics, which);
    };
    drop(problem, patch, grads);
    grads.combine(each_query(&SlabStatistics::minus_delta), [&](float grad, float minus_delta) {
      return fmaf(grad, problem.dropout.gain, minus_delta);
    });

    if (problem.softcap) {
      saturate(problem, scale, products);
      if constexpr (kUpstream == Upstream::kProducts) {
        grads.combine(products, [](float grad, float tanh) { return grad * fmaf(tanh, -tanh, 1); });
      }
    }
    add_biases<T>(problem, scale, patch, products, bias);

    const Exponents exponents = exponents_of(problem, scale);
    products.combine(each_query(&SlabStatistics::log_sum), [&](float score, float log_sum) {
      return fmaf(score, exponents.factor, -log_sum);
    });
    if (exponents.subtracts_first) {
      products.combine(each_query(&SlabStatistics::log_sum_low),
                       [](float difference, float low) { return fmaf(difference, kLog2E, -low); });
    }
    hide_outside(band, patch, products, -kInfinity);
    if (is_mixed) hide_sparse(problem, mask_bits, patch, products, -kInfinity);
    products.for_each([](float& power, int, int) { power = fast_exp2(power); });
    grads.combine(products, std::multiplies());
  }

  // The same in parts, each of which frees registers for the options' work on the next. Calls
  // take(first column, patch, weights, gradient) for each.
  template <class T, int kWidest = 64, Rows kRows, int kColumns, class Bias, class Take>
  JK_DEVICE void run_in_parts(Patch<kRows> patch, bool is_mixed, const SlabStatistics* statistics,
                              const Fragment<kColumns>& products, const Fragment<kColumns>& grads,
                              Bias bias, Take take) const {
    constexpr int kPart = std::min(kColumns, kWidest);
#pragma unroll
    for (int column = 0; column < kColumns; column += kPart) {
      auto weights = products.template part<kPart>(column);
      auto score_grads = grads.template part<kPart>(column);
      run<T>(patch, is_mixed, statistics, weights, score_grads, bias);
      take(column, patch, weights, score_grads);
      patch.first_column += kPart;
      if constexpr (patch.kIsTransposed) statistics += kPart / kSlabRows;
    }
  }
};

}  // namespace jaxkern::attention

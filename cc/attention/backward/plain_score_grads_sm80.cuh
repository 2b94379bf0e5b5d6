// What score_grads.cuh does, for a plain problem in a portable kernel that owns keys.
//
// ptxas overlaps nothing across a branch. So this takes all of a warp's slabs at once, and comes in
// pieces, which the kernel orders so that a GEMM hides the exponentials.
#pragma once

#include "attention/backward/score_grads.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

template <int kSlabs, int kColumns>
class PlainDifferentiation {
 public:
  using Slabs = Fragment<kColumns>[kSlabs];

  // `patch` is that of the first slab.
  JK_DEVICE PlainDifferentiation(const Band& band, Patch<Rows::kKeys> patch,
                                 const SlabStatistics* statistics)
      : band_(band), patch_(patch), statistics_(statistics) {}

  // Turns products into the weights' powers of two, which are -inf where they are hidden.
  JK_DEVICE void find_powers(float scale, bool is_shifted, Slabs& products) const {
    if (is_shifted) {
      repeat<kSlabs>(
          [&](int slab) { subtract_shifts<Rows::kKeys>(statistics_, scale, products[slab]); });
    }
    const float factor = (is_shifted ? 1 : scale) * kLog2E;
    combine(products, &SlabStatistics::log_sum,
            [=](float score, float log_sum) { return fmaf(score, factor, -log_sum); });
    mask(products, -kInfinity);
  }

  static JK_DEVICE void exponentiate(Slabs& powers) {
    repeat<kSlabs>([&](int slab) {
      powers[slab].for_each([](float& power, int, int) { power = fast_exp2(power); });
    });
  }

  // Takes values @ out_grads.T. A weight of zero would not stop a hidden infinity among them.
  JK_DEVICE void subtract_deltas(Slabs& grads) const {
    combine(grads, &SlabStatistics::minus_delta, std::plus());
    mask(grads, 0);
  }

  // Leaves the score gradients.
  static JK_DEVICE void weigh(Slabs& grads, const Slabs& weights) {
    repeat<kSlabs>([&](int slab) { grads[slab].combine(weights[slab], std::multiplies()); });
  }

 private:
  JK_DEVICE void combine(Slabs& slabs, Statistic statistic, auto operation) const {
    const auto of_queries = spread<Rows::kKeys, kColumns>(statistics_, statistic);
    repeat<kSlabs>([&](int slab) { slabs[slab].combine(of_queries, operation); });
  }

  JK_DEVICE void mask(Slabs& slabs, float filler) const {
    if (reaches_edge<kSlabs, kColumns>(band_, patch_)) mask_slabs(band_, patch_, slabs, filler);
  }

  const Band& band_;
  const Patch<Rows::kKeys> patch_;
  const SlabStatistics* statistics_;
};

}  // namespace jaxkern::attention

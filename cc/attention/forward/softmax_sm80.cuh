// The portable forward pass between its GEMMs: from products to scores, and from those to weights.
#pragma once

#include "attention/options/mask.cuh"
#include "attention/options/score_mod.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

template <class T>
class Scoring {
 public:
  JK_DEVICE Scoring(const Problem& problem, const MaskBits& mask_bits, Band band, int batch)
      : problem_(problem), mask_bits_(mask_bits), band_(band), scale_(problem.scale[batch]) {}

  // Leaves scores that lack only exponents(), and are -inf where they are hidden.
  template <int kColumns>
  JK_DEVICE void run(Patch<Rows::kQueries> patch, bool is_mixed,
                     Fragment<kColumns>& products) const {
    apply_score_mod<T>(problem_, scale_, patch, products);
    OnlineSoftmax::take_sign(signed_exponents_, products);
    apply_band_mask(band_, patch, products, -kInfinity);
    if (is_mixed) apply_sparse_masks(problem_, mask_bits_, patch, products, -kInfinity);
  }

  JK_DEVICE Exponents exponents() const { return OnlineSoftmax::positive(signed_exponents_); }

 private:
  const Problem& problem_;
  const MaskBits& mask_bits_;
  const Band band_;
  const float scale_;
  const Exponents signed_exponents_ = exponents_of<T>(problem_, scale_);
};

// The same for a plain problem in 16 bits, with one branch for all of a warp's slabs.
class PlainScoring {
 public:
  JK_DEVICE PlainScoring(const Problem& problem, Band band, int batch)
      : band_(band), signed_exponents_{problem.scale[batch]} {}

  // `patch` is that of the first slab.
  template <int kSlabs, int kColumns>
  JK_DEVICE void run(Patch<Rows::kQueries> patch, Fragment<kColumns> (&products)[kSlabs]) const {
    if (signed_exponents_.scale >= 0 && !reaches_edge<kSlabs, kColumns>(band_, patch)) return;
    repeat<kSlabs>([&](int slab) { OnlineSoftmax::take_sign(signed_exponents_, products[slab]); });
    mask_slabs(band_, patch, products, -kInfinity);
  }

  JK_DEVICE Exponents exponents() const { return OnlineSoftmax::positive(signed_exponents_); }

 private:
  const Band band_;
  const Exponents signed_exponents_;
};

// Turns a block's scores into weights, and brings the sums over earlier blocks to their maximum.
template <int kSlabs, int kKeys, int kFeatures>
JK_DEVICE void advance_softmax(OnlineSoftmax (&softmax)[kSlabs], Exponents exponents,
                               Fragment<kKeys> (&scores)[kSlabs],
                               Fragment<kFeatures> (&weighted_values)[kSlabs]) {
  // All branches come first, so that the arithmetic after them hides behind the exponentials.
  RowValues corrections[kSlabs];
  MultiplyAdd to_powers[kSlabs];
  repeat<kSlabs>(
      [&](int slab) { corrections[slab] = softmax[slab].raise_maximum(scores[slab], exponents); });
  repeat<kSlabs>([&](int slab) {
    to_powers[slab] = softmax[slab].subtract_if_large(scores[slab], exponents);
  });
  repeat<kSlabs>([&](int slab) {
    to_powers[slab](scores[slab]);
    softmax[slab].exponentiate(scores[slab]);
    weighted_values[slab].scale_rows(corrections[slab]);
  });
}

}  // namespace jaxkern::attention

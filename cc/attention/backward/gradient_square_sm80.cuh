// The gradients of 128 keys and values of 128 features, as eight warps' squares.
//
// A warp that sums both gradients of its own keys has registers for only 16, so each operand that
// it loads serves two MMAs, and shared memory sets the pace. In a square, each serves four. The
// price is that the weights pass through shared memory too, and a second barrier in each step.
#pragma once

#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

// Which of the ScoreBuffers holds what.
inline constexpr unsigned kScoreGradBuffer = 0, kWeightBuffer = 1;

class GradientSquare {
 public:
  static constexpr int kSide = 64, kSlabs = kSide / kSlabRows;

  JK_DEVICE explicit GradientSquare(unsigned warp) : warp_(warp) { clear(sums); }

  JK_DEVICE bool is_of_values() const { return warp_ & 4; }
  JK_DEVICE int first_key() const { return warp_ % 2 * kSide; }
  JK_DEVICE int first_feature() const { return warp_ / 2 % 2 * kSide; }

  // Adds a step's share from ScoreBuffers, and calls meanwhile(i) beside its ith 16 queries.
  template <class T, int kQueries>
  JK_DEVICE void add(const auto& scores, const Tile<T, kQueries, 2 * kSide>& queries,
                     const Tile<T, kQueries, 2 * kSide>& out_grads, auto meanwhile) {
    const unsigned buffer = is_of_values() ? kWeightBuffer : kScoreGradBuffer;
    const auto left_of = [&](int slab, int query) {
      const uint4 words = scores.left_words(buffer, first_key() + slab * kSlabRows, query);
      if (slab == kSlabs - 1) meanwhile(query / 16);
      return words;
    };
    sm80::gemm_nn(sm80::Native<T>(), sums, left_of, is_of_values() ? out_grads : queries,
                  first_feature());
  }

  Fragment<kSide> sums[kSlabs];

 private:
  unsigned warp_;
};

}  // namespace jaxkern::attention

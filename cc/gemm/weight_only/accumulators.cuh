// A warp's part of the GEMM: all of the block's tokens, by some slabs of its columns.
#pragma once

#include "gemm/weight_only/operands.cuh"

namespace jaxkern::gemm::weight_only {

template <int kTokens>
class Accumulators {
 public:
  JK_DEVICE Accumulators() {
    repeat<kWarpSlabs>([&](int slab) { slabs_[slab].clear(); });
  }

  // The tensor cores sum a range of K whose weights share their scales, and those sums are scaled
  // in float32.
  template <int kWidth>
  JK_DEVICE void add(int slab, int first_token, const Fragment<kWidth>& sums, float2 scales) {
    repeat<Fragment<kWidth>::kSize>([&](int i) {
      slabs_[slab].values[first_token / 2 + i] +=
          (i % 4 < 2 ? scales.x : scales.y) * sums.values[i];
    });
  }

  // Calls visit(token, column, sums) for this thread's pairs of columns, and tokens below `tokens`.
  template <class Visit>
  JK_DEVICE void for_each_pair(int tokens, Visit visit) const {
    repeat<kTokens / kTokensAtOnce * 2>([&](int i) {
      const int token = i / 2 * kTokensAtOnce + fragment_first_column() + i % 2;
      if (token >= tokens) return;
      repeat<kWarpSlabs>([&](int slab) {
        const float* sums = slabs_[slab].values + i / 2 * 4 + i % 2;
        visit(token, thread_column(slab), float2{sums[0], sums[2]});
      });
    });
  }

 private:
  Fragment<kTokens> slabs_[kWarpSlabs];
};

}  // namespace jaxkern::gemm::weight_only

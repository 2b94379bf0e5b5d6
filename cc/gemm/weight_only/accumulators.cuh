// A warp's part of the GEMM: all of the block's tokens, by some slabs of its columns.
//
// The GEMM is transposed: 16 columns of the weight, a slab, are an instruction's rows, and the
// tokens are its columns. So few tokens leave little of an instruction idle.
#pragma once

#include "common/fragment.cuh"
#include "common/vector.cuh"
#include "gemm/weight_only/kernels.h"

namespace jaxkern::gemm::weight_only {

inline constexpr int kSlabColumns = 16;
inline constexpr int kTokensAtOnce = 8;

template <int kTokens, int kSlabs>
struct Accumulators {
  Fragment<kTokens> slabs[kSlabs];

  JK_DEVICE Accumulators() {
    repeat<kSlabs>([&](int slab) { slabs[slab].clear(); });
  }

  // The first of this thread's two in a slab: quad q has the columns 2q and 2q + 1, as the
  // instruction's rows q and q + 8.
  static JK_DEVICE int column(int slab) {
    return (threadIdx.x / kWarpSize * kSlabs + slab) * kSlabColumns + 2 * quad_index();
  }

  // The tensor cores sum a range of K whose weights share their scales, and those sums are scaled
  // in float32.
  template <int kWidth>
  JK_DEVICE void add(int slab, int first_token, const Fragment<kWidth>& sums, float2 scales) {
    repeat<Fragment<kWidth>::kSize>([&](int i) {
      slabs[slab].values[first_token / 2 + i] += (i % 4 < 2 ? scales.x : scales.y) * sums.values[i];
    });
  }

  // Calls visit(token, column, sums) for this thread's pairs of columns, and tokens below `tokens`.
  // Warps past the strip's columns have none.
  template <class Visit>
  JK_DEVICE void for_each_pair(int tokens, Visit visit) const {
    repeat<kTokens / kTokensAtOnce * 2>([&](int i) {
      const int token = i / 2 * kTokensAtOnce + fragment_first_column() + i % 2;
      if (token >= tokens || column(0) >= kBlockColumns) return;
      repeat<kSlabs>([&](int slab) {
        const float* sums = slabs[slab].values + i / 2 * 4 + i % 2;
        visit(token, column(slab), float2{sums[0], sums[2]});
      });
    });
  }
};

}  // namespace jaxkern::gemm::weight_only

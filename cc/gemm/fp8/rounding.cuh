// From runs of floats to e4m3 codes and their scale, bit for bit as in the reference.
#pragma once

#include <cfloat>

#include "common/fp8.cuh"
#include "common/tile.cuh"
#include "gemm/epilogue/deferred.cuh"
#include "gemm/fp8/fp8.h"

namespace jaxkern::gemm::fp8 {

// Division by a scale. The correction makes the quotient the one that `/` gives.
struct Scale {
  float scale, inverse;

  // An infinity makes NaN of all that share its scale. A scale that would lose bits is 0.
  static JK_DEVICE Scale for_largest(float magnitude) {
    const float scale = magnitude < kInfinity ? magnitude / 448 : NAN;
    return scale < FLT_MIN ? Scale{0, 0} : Scale{scale, __frcp_rn(scale)};
  }

  JK_DEVICE float divide(float x) const {
    const float rough = x * inverse;
    return fmaf(fmaf(-rough, scale, x), inverse, rough);
  }
};

// Magnitudes compare as integers, which puts NaN on top.
template <class T>
struct Bits {
  static constexpr int kWords = sizeof(Run<T>) / sizeof(uint32_t);
  Vector<uint32_t, kWords> words;

  static JK_DEVICE Bits magnitudes_of(const Run<T>& run) {
    Bits bits;
    memcpy(&bits, &run, sizeof bits);
    repeat<kWords>([&](int i) { bits.words[i] &= sizeof(T) == 2 ? 0x7fff7fff : 0x7fffffff; });
    return bits;
  }

  static JK_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    return sizeof(T) == 2 ? __vmaxu2(a, b) : max(a, b);
  }

  JK_DEVICE uint32_t largest_word() const {
    uint32_t largest = words[0];
    repeat<kWords - 1>([&](int i) { largest = larger(largest, words[i + 1]); });
    return largest;
  }
};

// Rounds value(0) to value(7), which go to that row from `column` on.
JK_DEVICE void store_codes(Block& block, unsigned row, int column, auto value) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({value(i), value(i + 1)}, __NV_SATFINITE, __NV_E4M3);
  };
  store_unsplit(reinterpret_cast<uint2*>(&block.codes[row][column ^ row % 8 * kPieceBytes]),
                uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
}

}  // namespace jaxkern::gemm::fp8

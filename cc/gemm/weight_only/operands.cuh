// From shared memory to the tensor cores' operands, with no rounding on the way.
//
// The GEMM is transposed: 16 columns of the weight, a slab, are an instruction's rows, and 8
// tokens are its columns. So few tokens leave little of an instruction idle.
#pragma once

#include "gemm/weight_only/stage.cuh"

namespace jaxkern::gemm::weight_only {

inline constexpr int kSlabColumns = 16;
inline constexpr int kTokensAtOnce = 8;

// What the tensor cores multiply for tokens of type T.
template <class T>
using Narrow = std::conditional_t<sizeof(T) == 2, T, bfloat16>;

// (bits & mask) ^ flipped. The compiler would spend an instruction on each constant.
JK_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flipped) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flipped));
  return result;
}

template <class T>
JK_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  if constexpr (std::is_same_v<T, bfloat16>) {
    // b * -1 + a, since Ampere has no other arithmetic on bfloat16.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(0xbf80bf80u), "r"(a));
  } else {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  }
  return difference;
}

// Bytes 0 and 2 as a pair of T. They go into the mantissa of a number whose last place is worth 1,
// which is then subtracted: several times the rate of the conversion instructions.
template <class T>
JK_DEVICE uint32_t widen_even_bytes(uint32_t bytes) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    // Only seven bits fit. The sign goes into the subtrahend's exponent, and turns 128 into 256.
    constexpr uint32_t k128 = 0x43004300;
    return subtract_pairs<T>(mask_and_flip(bytes, 0x007f007f, k128),
                             mask_and_flip(bytes, 0x00800080, k128));
  } else {
    constexpr uint32_t k1152 = 0x64806480;
    return subtract_pairs<T>(mask_and_flip(bytes, 0x00ff00ff, k1152), k1152);
  }
}

// Rows of a slab as a left operand: quad q has the columns 2q and 2q + 1, as its rows q and q + 8.
// `address` is the slab's in the row with this lane's number.
template <class T, int kRows>
JK_DEVICE PackedFragment<T, kRows> load_values(uint32_t address) {
  PackedFragment<T, kRows> slab;
  repeat<kRows / kWarpSize>([&](int i) {
    // Transposed in pairs of bytes, a word has two columns of one row and then of the next.
    const uint4 four =
        load_matrices</*kTransposes=*/true>(address + i * kWarpSize * kPanelRowBytes);
    const uint32_t words[] = {four.x, four.y, four.z, four.w};
    repeat<8>(
        [&](int j) { slab.pairs[8 * i + j] = widen_even_bytes<T>(words[j / 2] >> j % 2 * 8); });
  });
  return slab;
}

// A slice of K of eight tokens. Quad q has token q, and pair i of lane l starts at k = 8i + 2l.
// A float32 is exactly the sum of three bfloat16 parts, of which the smallest comes first.
template <class T, int kCount>
struct KSlice {
  static constexpr int kParts = sizeof(T) == 2 ? 1 : 3, kPairs = kCount / 8;
  uint32_t pairs[kParts][kPairs];

  template <int kTokens>
  JK_DEVICE KSlice(const Tile<T, kTokens, kStepRows>& tile, int token, int first) {
    if constexpr (kParts == 1) {
      repeat<kPairs / 4>([&](int i) {
        const uint32_t lane = lane_index();
        const uint4 words =
            load_matrices(tile.address(token, first + 32 * i, lane % 8, lane / 8 * 8));
        uint32_t* four = pairs[0] + 4 * i;
        four[0] = words.x, four[1] = words.y, four[2] = words.z, four[3] = words.w;
      });
    } else {
      repeat<kPairs>([&](int i) {
        const uint32_t address =
            tile.address(token, first, quad_index(), 8 * i + 2 * lane_in_quad());
        float2 rest = *at<float2>(tile, address);
        repeat<kParts>([&](int part) {
          pairs[kParts - 1 - part][i] = __byte_perm(take_top(rest.x), take_top(rest.y), 0x7632);
        });
      });
    }
  }

  // Clears the rest of K, whatever they hold.
  JK_DEVICE void keep(Range k_range) {
    const Range own = k_range.relative_to(2 * lane_in_quad());
    repeat<kPairs>([&](int i) {
      const uint32_t mask =
          (own.contains(8 * i) ? 0x0000ffffu : 0) | (own.contains(8 * i + 1) ? 0xffff0000u : 0);
      repeat<kParts>([&](int part) { pairs[part][i] &= mask; });
    });
  }

 private:
  static JK_DEVICE uint32_t take_top(float& rest) {
    const float top = __uint_as_float(__float_as_uint(rest) & 0xffff0000u);
    rest = rest == top ? 0 : rest - top;  // An infinity must not leave a NaN.
    return __float_as_uint(top);
  }
};

}  // namespace jaxkern::gemm::weight_only

// From each format's codes to pairs of 16-bit floats, exactly and mostly by moving bits: several
// times the rate of the conversion instructions.
#pragma once

#include "common/fp8.cuh"
#include "common/fragment.cuh"
#include "gemm/weight_only/gemm.h"

namespace jaxkern::gemm::weight_only {

template <class T>
inline constexpr bool kIsBfloat16 = std::is_same_v<T, bfloat16>;

JK_DEVICE constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// (bits & mask) ^ flipped. The compiler would spend an instruction on each constant.
JK_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flipped) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flipped));
  return result;
}

// a * b + c. Ampere has no other arithmetic on bfloat16.
template <class T>
JK_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsBfloat16<T>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class T>
JK_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusOne = kIsBfloat16<T> ? 0xbf80 : 0xbc00;
  return multiply_add_pairs<T>(b, twice(kMinusOne), a);
}

// 128 or 1,024: the number whose last place is worth 1. An integer goes into its mantissa.
template <class T>
inline constexpr uint32_t kUnitBase = kIsBfloat16<T> ? 0x4300 : 0x6400;

// Bytes 0 and 2.
template <Format kFormat, class T>
JK_DEVICE uint32_t widen_even_bytes(uint32_t bytes) {
  constexpr uint32_t kBase = kUnitBase<T>;
  if constexpr (kFormat == Format::kFp8) {
    const uint16_t both = __byte_perm(bytes, 0, 0x20);
    return kIsBfloat16<T> ? widen_float8<T, 2>(both).words[0] : widen_float8_pair(both);
  } else if constexpr (kIsBfloat16<T>) {
    // Only seven bits fit. The sign goes into the subtrahend's exponent, and turns 128 into 256.
    return subtract_pairs<T>(mask_and_flip(bytes, twice(0x7f), twice(kBase)),
                             mask_and_flip(bytes, twice(0x80), twice(kBase)));
  } else {
    return subtract_pairs<T>(mask_and_flip(bytes, twice(0xff), twice(kBase + 128)),
                             twice(kBase + 128));
  }
}

// Nibbles 0 and 4, plus kUnitBase. A code less its zero point is the difference of two of these.
template <class T>
JK_DEVICE uint32_t based_nibbles(uint32_t word) {
  return mask_and_flip(word, twice(0xf), twice(kUnitBase<T>));
}

// Hidden from the compiler, which would shift in the pipe that the masks keep busy, and not
// multiply.
static __constant__ uint32_t kPowersOfTwo[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512};

// Nibbles j and j + 4. A code's exponent becomes the low end of T's, and a carry takes its sign to
// the top. What is left is the difference of the exponents' biases, subnormals included.
template <class T>
inline constexpr uint32_t kE2m1Rebias = twice(kIsBfloat16<T> ? 0x7e80 : 0x7400);

template <class T>
JK_DEVICE uint32_t widen_e2m1(uint32_t word, int j, uint32_t factors = kE2m1Rebias<T>) {
  constexpr int kShift = kIsBfloat16<T> ? 6 : 9;
  constexpr uint32_t kSign = 0x8000;
  // The odd nibbles stay where they are, since they must move up anyway.
  const int low_bit = j % 2 * 4;
  const uint32_t codes = word >> j / 2 * 8 & twice(0xf << low_bit);
  const uint32_t spread = codes * kPowersOfTwo[kShift - low_bit] + twice(kSign - (8 << kShift));
  return multiply_add_pairs<T>(spread & twice(kSign | 7 << kShift), factors, 0);
}

// A run of a slab as a left operand. ldmatrix has transposed the bytes in pairs, so a word has two
// columns of one row and then of the next.
template <Format kFormat, class T>
JK_DEVICE PackedFragment<T, kRunRows> widen_run(uint4 bytes) {
  const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
  PackedFragment<T, kRunRows> run;
  repeat<8>([&](int j) { run.pairs[j] = widen_even_bytes<kFormat, T>(words[j / 2] >> j % 2 * 8); });
  return run;
}

// The same from a packed word of each column, and for int4 the columns' two bytes of zero points.
template <Format kFormat, class T>
JK_DEVICE PackedFragment<T, kRunRows> widen_run(uint2 words, uint32_t zero_points) {
  PackedFragment<T, kRunRows> run;
  repeat<8>([&](int i) {
    const int j = i / 2, side = i % 2;
    const uint32_t word = side ? words.y : words.x;
    if constexpr (kFormat == Format::kInt4) {
      run.pairs[i] =
          subtract_pairs<T>(based_nibbles<T>(word >> 4 * j),
                            based_nibbles<T>(__byte_perm(zero_points, 0, side * 0x1111)));
    } else {
      run.pairs[i] = widen_e2m1<T>(word, j);
    }
  });
  return run;
}

// Powers of two lose nothing in bfloat16. So these weights are scaled in place of their sums, which
// would have to be at every run.
template <Format kFormat, class T>
inline constexpr bool kScalesExactly = kFormat == Format::kMxfp4 && kIsBfloat16<T>;

// Rounds once, though a scale has more bits than T. float16 lacks the range to split it in two.
template <class T>
JK_DEVICE void scale_rounding(PackedFragment<T, kRunRows>& run, float2 scales) {
  repeat<8>([&](int i) {
    const float scale = i % 2 ? scales.y : scales.x;
    uint32_t& pair = run.pairs[i];
    if constexpr (kIsBfloat16<T>) {
      const uint32_t high = pack_pair<T>(scale, scale);
      const float rest = scale - unpack_pair<T>(high).x;
      pair = multiply_add_pairs<T>(pair, high,
                                   multiply_add_pairs<T>(pair, pack_pair<T>(rest, rest), 0));
    } else {
      const float2 codes = unpack_pair<T>(pair);
      pair = pack_pair<T>(codes.x * scale, codes.y * scale);
    }
  });
}

// With the two columns' bytes of scales, as e8m0_scale() reads them. A small scale fits into the
// product that widens.
template <bool kHasSmallScales>
JK_DEVICE PackedFragment<bfloat16, kRunRows> dequantize_mxfp4(uint2 words, uint32_t exponents) {
  constexpr uint32_t kSmallest = twice(0x40), kOne = twice(127 << 7);
  PackedFragment<bfloat16, kRunRows> run;
  repeat<8>([&](int i) {
    const uint32_t word = i % 2 ? words.y : words.x;
    const uint32_t bits = __byte_perm(exponents, 0, i % 2 ? 0x4141 : 0x4040) << 7;
    if constexpr (kHasSmallScales) {
      run.pairs[i] = widen_e2m1<bfloat16>(word, i / 2, bits + (kE2m1Rebias<bfloat16> - kOne));
    } else {
      const uint32_t power = __vmaxu2(bits, kSmallest);
      run.pairs[i] = multiply_add_pairs<bfloat16>(widen_e2m1<bfloat16>(word, i / 2),
                                                  multiply_add_pairs<bfloat16>(power, 0, power), 0);
    }
  });
  return run;
}

template <Format kFormat>
JK_DEVICE int scale_bytes(const WeightShape& shape) {
  return kFormat == Format::kInt4 ? shape.scale_bytes() : kFormat == Format::kMxfp4 ? 1 : 4;
}

// The numbers of an even column and the next, in a row that has one for each.
template <class Pair>
JK_DEVICE Pair own_pair(const char* row, int column) {
  return reinterpret_cast<const Pair*>(row)[column / 2];
}

template <Format kFormat>
JK_DEVICE float2 load_scales(const char* row, const WeightShape& shape, int column) {
  if constexpr (kFormat == Format::kMxfp4) {
    const uchar2 exponents = own_pair<uchar2>(row, column);
    return {quantization::e8m0_scale(exponents.x), quantization::e8m0_scale(exponents.y)};
  } else if (scale_bytes<kFormat>(shape) == 2) {
    const auto scales = widened<2>(own_pair<uint32_t>(row, column), shape.scale_type);
    return {scales[0], scales[1]};
  } else {
    return own_pair<float2>(row, column);
  }
}

}  // namespace jaxkern::gemm::weight_only

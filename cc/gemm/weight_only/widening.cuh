// From each format's codes to pairs of 16-bit floats, exactly and mostly by moving bits: several
// times the rate of the conversion instructions.
#pragma once

#include "common/fp8.cuh"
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

// Nibbles j and j + 4. A code's exponent becomes the low end of T's, and a carry takes its sign to
// the top. What is left is the difference of the exponents' biases, subnormals included.
template <class T>
JK_DEVICE uint32_t widen_e2m1(uint32_t word, int j) {
  constexpr int kShift = kIsBfloat16<T> ? 6 : 9;
  constexpr uint32_t kSign = 0x8000, kRebias = kIsBfloat16<T> ? 0x7e80 : 0x7400;
  // The odd nibbles stay where they are, since they must move up anyway.
  const int low_bit = j % 2 * 4;
  const uint32_t codes = word >> j / 2 * 8 & twice(0xf << low_bit);
  uint32_t spread;  // The compiler would shift and add in two instructions.
  asm("mad.lo.u32 %0, %1, %2, %3;"
      : "=r"(spread)
      : "r"(codes), "r"(1u << kShift - low_bit), "r"(twice(kSign - (8 << kShift))));
  return multiply_add_pairs<T>(spread & twice(kSign | 7 << kShift), twice(kRebias), 0);
}

}  // namespace jaxkern::gemm::weight_only

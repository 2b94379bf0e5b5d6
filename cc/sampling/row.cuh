// A row of logits as the blocks of a cluster read it, and the order of its tokens.
#pragma once

#include <bit>

#include "common/vector.cuh"

namespace jaxkern::sampling {

inline constexpr int kThreads = 512, kLength = 8;

// Larger for a larger number and, among equal ones, for a lower index. No token has the rank 0.
class Ranking {
 public:
  explicit Ranking(unsigned classes) : spare_bits_(std::countl_zero(classes)) {}

  JK_DEVICE uint64_t rank(float value, int index) const {
    const uint32_t bits = __float_as_uint(value + 0.f);  // -0 becomes 0.
    const uint32_t ordered = bits ^ (int(bits) >> 31 | 0x80000000);
    return uint64_t{ordered} << 32 | uint32_t(~index) << spare_bits_;
  }

  JK_DEVICE int index_of(uint64_t rank) const { return ~uint32_t(rank) >> spare_bits_; }

  static JK_DEVICE float value_of(uint64_t rank) {
    const uint32_t ordered = rank >> 32;
    return __uint_as_float(ordered ^ (int(~ordered) >> 31 | 0x80000000));
  }

 private:
  int spare_bits_;  // The index starts right after the number, so that a radix select ends early.
};

template <class T>
struct Row {
  const T* logits;
  int classes;
  int block, blocks;

  // Calls visit(logit, index) for this thread's tokens. Vectors are aligned in memory, and what
  // they hold of other rows counts as -inf.
  JK_DEVICE void for_each(auto visit) const {
    using Piece = Stored<T, kLength>;
    const auto load = [&](int first) {
      const Range part = {-first, classes - first};
      const bool is_whole = part.begin <= 0 && part.end >= kLength;
      return is_whole ? Piece::load_global(logits + first)
                      : Piece::load_part(logits + first, 1, part);
    };
    const int skew = reinterpret_cast<uintptr_t>(logits) / sizeof(T) % kLength;
    const int stride = blocks * kThreads * kLength;
    int first = (block * kThreads + threadIdx.x) * kLength - skew;
#pragma unroll 1
    for (Piece next = load(first); first < classes; first += stride) {
      float values[kLength];
      next.to(values);
      next = load(first + stride);
      repeat<kLength>(
          [&](int i) { visit(unsigned(first + i) < classes ? values[i] : -kInfinity, first + i); });
    }
  }
};

}  // namespace jaxkern::sampling

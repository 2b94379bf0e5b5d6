// Tiles of 16-bit numbers as Hopper's tensor cores and stmatrix see them.
#pragma once

#include "common/tile.cuh"
#include "sm90/pipeline.cuh"

namespace jaxkern::sm90 {

inline constexpr int kPanelColumns = 64;

// A matrix descriptor counts 16 bytes. Its low word has the start and the stride between panels,
// and its high word the stride between eight rows and the swizzle.
inline constexpr uint32_t kSwizzledRows = 8 * kPanelRowBytes >> 4 | 1u << 30;

template <uint32_t kHigh>
JK_DEVICE uint64_t make_descriptor(uint32_t low) {
  uint64_t joined;
  asm("mov.b64 %0, {%1, %2};" : "=l"(joined) : "r"(low), "n"(kHigh));
  return joined;
}

// A tile as wgmma reads it. A GEMM sums over the tile's columns, or its rows if `kSumsRows`.
template <class T, bool kSumsItsRows, int kPanelBytes>
class SharedOperand {
 public:
  using Element = T;
  static constexpr bool kSumsRows = kSumsItsRows;

  JK_DEVICE explicit SharedOperand(uint32_t address) : start_(address >> 4) {}

  // The matrix descriptor for the 16 steps of K from `k` on.
  JK_DEVICE uint64_t descriptor(int k) const {
    constexpr uint32_t kPanelStride = kPanelBytes >> 4 << 16;
    const int offset =
        kSumsRows ? k * kPanelRowBytes : k / kPanelColumns * kPanelBytes + k % kPanelColumns * 2;
    return make_descriptor<kSwizzledRows>(start_ + kPanelStride + (offset >> 4));
  }

 private:
  uint32_t start_;
};

JK_DEVICE void store_matrices(uint32_t address, const uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

template <class T, int kRows, int kColumns>
struct Tile : jaxkern::Tile<T, kRows, kColumns> {
  static_assert(sizeof(T) == 2);
  using jaxkern::Tile<T, kRows, kColumns>::kPanelBytes;

  // The rows from `first` on, a multiple of 8, in a GEMM that sums over columns.
  JK_DEVICE auto rows(int first = 0) const {
    return SharedOperand<T, false, kPanelBytes>(shared_address(this) + first * kPanelRowBytes);
  }

  // The columns from `first` on, a multiple of 64, in a GEMM that sums over rows.
  JK_DEVICE auto columns(int first = 0, int first_row = 0) const {
    return SharedOperand<T, true, kPanelBytes>(shared_address(this) + first * (kPanelBytes / 64) +
                                               first_row * kPanelRowBytes);
  }

  // A warp reads the 16 rows from `row` on.
  JK_DEVICE PackedFragment<T, kColumns> load(int row) const {
    PackedFragment<T, kColumns> fragment;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint4 pairs = load_matrices(this->square_address(row, column));
      memcpy(fragment.pairs + column / 4, &pairs, sizeof pairs);
    }
    return fragment;
  }

  // A warp writes 16 rows, with their first element at (row, first_column).
  template <int kWidth>
  JK_DEVICE void store(const PackedFragment<T, kWidth>& fragment, int row, int first_column) {
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      store_matrices(this->square_address(row, first_column + column), fragment.pairs + column / 4);
    }
  }
};

}  // namespace jaxkern::sm90

// Matrices in shared memory, in the one layout that every unit of every architecture reads.
//
// A tile is a series of panels, each 128 bytes wide. Within a panel the 16-byte pieces of row r are
// permuted by xor with r % 8, which keeps every access free of bank conflicts.
#pragma once

#include "common/fragment.cuh"

namespace jaxkern {

inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPieceBytes = 16;

JK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
JK_DEVICE void* shared_pointer(uint32_t address) { return __cvta_shared_to_generic(address); }

template <class T, int kRowCount, int kColumnCount>
struct alignas(1024) Tile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanelColumns = kPanelRowBytes / sizeof(T);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static_assert(kRows % 8 == 0);

  T panels[kPanels][kRows][kPanelColumns];

  // The shared address of element (row + lane_row, column + lane_column), for a `row` that is a
  // multiple of 8 and columns that share no bit. The parts stay apart so that the compiler works
  // out the lane's once, and folds the others into the instruction.
  JK_DEVICE uint32_t address(int row, int column, uint32_t lane_row, uint32_t lane_column) const {
    const uint32_t own = lane_row * kPanelRowBytes +
                         (lane_column * uint32_t{sizeof(T)} ^ lane_row % 8 * kPieceBytes);
    return shared_address(this) + column / kPanelColumns * kPanelBytes + row * kPanelRowBytes +
           (own ^ column % kPanelColumns * uint32_t{sizeof(T)});
  }

  // What this lane names to ldmatrix or stmatrix for the 16 rows of two pieces at (row, column).
  // The four registers hold the upper left, lower left, upper right and lower right quarter.
  JK_DEVICE uint32_t square_address(int row, int column) const {
    const uint32_t lane = lane_index();
    return address(row, column, lane % 16, lane / 16 * (kPieceBytes / sizeof(T)));
  }
};

// Four matrices of 8 rows of 16 bytes. Transposing takes the elements for 16-bit numbers.
template <bool kTransposes = false>
JK_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 words;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
  }
  return words;
}

}  // namespace jaxkern

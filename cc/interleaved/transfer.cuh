// Moves parts of matrices in and out of a block, whatever the alignment of their rows.
//
// A view here reaches to the end of its matrix's rows, so its width tells if they are aligned.
#pragma once

#include <algorithm>

#include "common/vector.cuh"
#include "sm80/tile_copy.cuh"

namespace jaxkern::interleaved {

template <class T>
inline constexpr int kPieceLength = kPieceBytes / sizeof(T);

template <class T>
JK_DEVICE bool is_aligned(const MatrixView<T>& view) {
  return view.columns % kPieceLength<T> == 0;
}

// Element by element through registers. Each thread keeps to one column of a panel.
template <int kThreads, class T, int kRows, int kColumns>
JK_DEVICE void load_unaligned_tile(Tile<T, kRows, kColumns>& tile, MatrixView<T> source) {
  constexpr int kPanelColumns = kPanelRowBytes / sizeof(T), kRowsAtOnce = kThreads / kPanelColumns;
  constexpr int kRowsInFlight = 32, kLoads = kRowsInFlight / kRowsAtOnce;
  static_assert(kRows % kRowsInFlight == 0 && 8 % kRowsAtOnce == 0);
  const uint32_t thread = fresh_thread_index();
  const int own_row = thread / kPanelColumns, own_column = thread % kPanelColumns;
#pragma unroll 1
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    const T* next = source.template vector_at<T>(own_row, column + own_column);
    const int rows = column + own_column < source.columns ? source.rows - own_row : 0;
#pragma unroll 1
    for (int row = 0; row < kRows; row += kRowsInFlight) {
      Stored<T, 1> elements[kLoads];
      repeat<kLoads>([&](int i) {
        elements[i] = {};
        if (i * kRowsAtOnce < rows - row) elements[i] = Stored<T, 1>::load_global(next);
        next += kRowsAtOnce * source.row_stride;
      });
      repeat<kLoads>([&](int i) {
        const int offset = i * kRowsAtOnce;
        elements[i].store_shared(shared_pointer(
            tile.address(row + offset / 8 * 8, column, own_row + offset % 8, own_column)));
      });
    }
  }
}

// Fills the tile, with zeros past the source. The copies may still be under way afterwards.
template <int kThreads, class T, int kRows, int kColumns>
JK_DEVICE void load_tile(Tile<T, kRows, kColumns>& tile, MatrixView<T> source) {
  if (is_aligned(source)) {
    sm80::copy_tile<kThreads>(tile, source);
  } else {
    load_unaligned_tile<kThreads>(tile, source);
  }
}

// Results pass through one of these for each warp, so that a store covers whole 128-byte lines.
template <class T>
struct Outbox {
  static constexpr int kColumns = kPanelRowBytes / sizeof(T);
  Tile<T, kFragmentRows, kColumns> tile;

  // Takes the fragment's columns from `first_column` on, scaled and rounded.
  template <int kFragmentColumns>
  JK_DEVICE void fill(const Fragment<kFragmentColumns>& fragment, int first_column, float scale) {
    const uint32_t lane = fresh_thread_index() % kWarpSize;
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      repeat<2>([&](int half) {
        const float* pair = fragment.values + (first_column + column) / 2 + 2 * half;
        const float scaled[] = {pair[0] * scale, pair[1] * scale};
        Stored<T, 2>::from(scaled).store_shared(
            shared_pointer(tile.address(8 * half, column, lane / 4, lane % 4 * 2)));
      });
    }
    __syncwarp();
  }

  // Writes as much as fits into the target: of the contents, or else of zeros.
  JK_DEVICE void send(MatrixView<T> target, bool zeros) const {
    if (is_aligned(target)) {
      send_vectors<kPieceLength<T>>(target, zeros);
    } else {
      send_vectors<1>(target, zeros);
    }
  }

 private:
  template <int kLength>
  JK_DEVICE void send_vectors(MatrixView<T> target, bool zeros) const {
    constexpr int kLanesPerRow = std::min(kColumns / kLength, kWarpSize);
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow, kColumnsAtOnce = kLanesPerRow * kLength;
    constexpr int kUnrolled = kLength == 1 ? 1 : kFragmentRows;
    const uint32_t lane = fresh_thread_index() % kWarpSize;
    const int own_row = lane / kLanesPerRow, own_column = lane % kLanesPerRow * kLength;
    T* next = target.template vector_at<T>(own_row, own_column);
#pragma unroll kUnrolled
    for (int row = 0; row < kFragmentRows; row += kRowsAtOnce) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kColumnsAtOnce) {
        const uint32_t source = tile.address(0, column, own_row + row, own_column);
        auto vector = Stored<T, kLength>::load_shared(shared_pointer(source));
        if (zeros) vector = {};
        if (own_row < target.rows - row && own_column < target.columns - column) {
          vector.store_global(next + column);
        }
      }
      next += kRowsAtOnce * target.row_stride;
    }
  }
};

}  // namespace jaxkern::interleaved

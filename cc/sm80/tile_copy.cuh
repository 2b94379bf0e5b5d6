// Fills a tile from global memory with cp.async. All threads of a block take part.
#pragma once

#include "common/tile.cuh"
#include "sm80/async_copy.cuh"

namespace jaxkern::sm80 {

// The source's width is a multiple of 16 bytes. What lies past its rows or columns is not read, and
// becomes zero.
template <int kThreads, class T, int kRows, int kColumns>
JK_DEVICE void copy_tile(Tile<T, kRows, kColumns>& tile, MatrixView<T> source) {
  constexpr int kPiecesPerRow = kPanelRowBytes / kPieceBytes;
  constexpr int kRowsAtOnce = kThreads / kPiecesPerRow;
  static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
  const uint32_t thread = fresh_thread_index();
  const int own_row = thread / kPiecesPerRow;
  const int own_column = thread % kPiecesPerRow * (kPieceBytes / sizeof(T));
  const T* start = source.template vector_at<T>(own_row, own_column);
#pragma unroll
  for (int row = 0; row < kRows; row += kRowsAtOnce, start += kRowsAtOnce * source.row_stride) {
#pragma unroll
    for (int column = 0; column < kColumns; column += tile.kPanelColumns) {
      copy_or_clear_async(tile.address(row, column, own_row, own_column), start + column,
                          row < source.rows - own_row && column < source.columns - own_column);
    }
  }
}

}  // namespace jaxkern::sm80

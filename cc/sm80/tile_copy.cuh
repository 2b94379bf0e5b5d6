// Fills a tile from global memory with cp.async.
#pragma once

#include <algorithm>

#include "common/tile.cuh"
#include "sm80/async_copy.cuh"

namespace jaxkern::sm80 {

// One thread's 16-byte pieces of a source. A specialization says where the rows lie:
//
//   PieceReader(source, own_row, own_column)
//   seek(row, step)                 the next copies are of `row` + own_row, which is `step` further
//   copy(target, row, column)       starts the copy of a piece, or clears the target
template <class Source>
class PieceReader;

// What lies past the matrix's rows or columns is not read, and becomes zero.
template <class T>
class PieceReader<MatrixView<T>> {
 public:
  JK_DEVICE PieceReader(MatrixView<T> source, int own_row, int own_column)
      : start_(source.template vector_at<T>(own_row, own_column)),
        row_stride_(source.row_stride),
        rows_(source.rows - own_row),
        columns_(source.columns - own_column) {}

  JK_DEVICE void seek(int, int step) { start_ += step * row_stride_; }

  JK_DEVICE void copy(uint32_t target, int row, int column) const {
    copy_or_clear_async(target, start_ + column, row < rows_ && column < columns_);
  }

 private:
  const T* start_;
  int64_t row_stride_;
  int rows_, columns_;
};

// For a block of kThreads, or one warp. The source's width is a multiple of 16 bytes.
template <int kThreads, class T, int kRows, int kColumns, class Source>
JK_DEVICE void copy_tile(Tile<T, kRows, kColumns>& tile, Source source) {
  constexpr int kPiecesPerRow = kPanelRowBytes / kPieceBytes;
  constexpr int kRowsAtOnce = std::min(kThreads / kPiecesPerRow, kRows);
  static_assert(kRows % kRowsAtOnce == 0 && (kRowsAtOnce % 8 == 0 || 8 % kRowsAtOnce == 0));
  const uint32_t thread = kThreads == kWarpSize ? lane_index() : fresh_thread_index();
  const int own_row = thread / kPiecesPerRow;
  if (kRows * kPiecesPerRow < kThreads && own_row >= kRows) return;
  const int own_column = thread % kPiecesPerRow * (kPieceBytes / sizeof(T));
  PieceReader<Source> reader(source, own_row, own_column);
#pragma unroll
  for (int row = 0; row < kRows; row += kRowsAtOnce) {
    reader.seek(row, row == 0 ? 0 : kRowsAtOnce);
#pragma unroll
    for (int column = 0; column < kColumns; column += tile.kPanelColumns) {
      reader.copy(tile.address(row / 8 * 8, column, row % 8 + own_row, own_column), row, column);
    }
  }
}

}  // namespace jaxkern::sm80

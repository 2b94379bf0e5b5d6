// Copies rows that lie anywhere into a tile, with cp.async. Rows that do not exist become zeros.
#pragma once

#include "common/tile.cuh"
#include "common/vector.cuh"
#include "gemm/gemm.h"
#include "sm80/async_copy.cuh"

namespace jaxkern::gemm {

inline constexpr int kNoRow = -1;

// Where the operand has the GEMM's row `first + row`, of which `count` exist.
JK_DEVICE int source_row(const Operand& operand, int first, int row, int count) {
  const int own = row < count ? first + row : kNoRow;
  return operand.row_indices && row < count ? __ldg(operand.row_indices + own) : own;
}

// A warp's kCount rows of a tile. Each lane has the sources of those it copies a piece of, since a
// shuffle between two copies would queue behind the tensor cores' reads of shared memory.
template <int kCount>
class GatheredRows {
 public:
  GatheredRows() = default;

  // Lane l gives the source of row l.
  JK_DEVICE explicit GatheredRows(int lanes_source) {
    repeat<kCount / kRowsAtOnce>([&](int i) {
      sources_[i] = __shfl_sync(kAllLanes, lanes_source, i * kRowsAtOnce + own_row());
    });
  }

  // `source` is the tile's first column in the operand's row 0, with `columns` from there on.
  template <class T, int kRows, int kColumns>
  JK_DEVICE void copy(Tile<T, kRows, kColumns>& tile, int first_row, const T* source,
                      int row_stride, int columns) const {
    const int own_column = lane_index() % kPiecesPerRow * (kPieceBytes / sizeof(T));
    // Worked out here and once, so that each copy takes one multiplication and few registers.
    const uint32_t targets[] = {
        uint32_t(fresh(tile.address(first_row, 0, own_row(), own_column))),
        uint32_t(fresh(tile.address(first_row, 0, kRowsAtOnce + own_row(), own_column)))};
    const char* first = reinterpret_cast<const char*>(source + own_column);
    asm volatile("" : "+l"(first));
    const uint32_t row_bytes = row_stride * sizeof(T);
    repeat<kCount / kRowsAtOnce>([&](int i) {
      const int row = fresh(sources_[i]);
      const char* start = first + uint64_t{uint32_t(row)} * row_bytes;
      repeat<tile.kPanels>([&](int panel) {
        sm80::copy_or_clear_async(
            targets[i % 2] + i / 2 * 8 * kPanelRowBytes + panel * tile.kPanelBytes,
            start + panel * kPanelRowBytes,
            row != kNoRow && own_column + panel * tile.kPanelColumns < columns);
      });
    });
  }

 private:
  static constexpr int kPiecesPerRow = kPanelRowBytes / kPieceBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kPiecesPerRow;

  static JK_DEVICE int own_row() { return lane_index() / kPiecesPerRow; }

  int sources_[kCount / kRowsAtOnce];
};

}  // namespace jaxkern::gemm

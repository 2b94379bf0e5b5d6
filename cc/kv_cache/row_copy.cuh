// One warp fills a tile with rows that lie anywhere in an array.
#pragma once

#include "common/tile.cuh"
#include "common/vector.cuh"
#include "kv_cache/caches.h"
#include "sm80/tile_copy.cuh"

namespace jaxkern::kv_cache {

// Lane i names the row that goes to row i of the tile. For Caches::kNoRow, and past the columns,
// nothing is read and the tile gets zeros.
template <class T>
struct ScatteredRows {
  struct Row {
    const T* start;
    int columns;
  };

  const T* origin;
  int stride, columns;
  int lanes_row;

  JK_DEVICE Row operator[](int tile_row) const {
    const int row = __shfl_sync(kAllLanes, lanes_row, tile_row);
    return {origin + int64_t{row} * stride, row == Caches::kNoRow ? 0 : columns};
  }
};

}  // namespace jaxkern::kv_cache

// Warps that want the same rows run side by side, so those need no long stay in the cache either.
template <class T>
class jaxkern::sm80::PieceReader<jaxkern::kv_cache::ScatteredRows<T>> {
  using Source = kv_cache::ScatteredRows<T>;

 public:
  JK_DEVICE PieceReader(Source source, int own_row, int own_column)
      : source_(source), own_row_(own_row), own_column_(own_column) {}

  JK_DEVICE void seek(int row, int) { row_ = source_[row + own_row_]; }

  JK_DEVICE void copy(uint32_t target, int, int column) const {
    stream_or_clear_async(target, row_.start + own_column_ + column,
                          column < row_.columns - own_column_);
  }

 private:
  Source source_;
  int own_row_, own_column_;
  typename Source::Row row_;
};

namespace jaxkern::kv_cache {

template <class T, int kRows, int kColumns, class Source>
JK_DEVICE void copy_elements(Tile<T, kRows, kColumns>& tile, ScatteredRows<Source> source) {
  constexpr int kRowsAtOnce = 8;
  T* target = reinterpret_cast<T*>(&tile);
#pragma unroll 1
  for (int round = 0; round < kRows / kRowsAtOnce * (kColumns / kWarpSize); ++round) {
    const int row = round % (kRows / kRowsAtOnce) * kRowsAtOnce;
    const int column = round / (kRows / kRowsAtOnce) * kWarpSize;
    T elements[kRowsAtOnce];
    repeat<kRowsAtOnce>([&](int i) {
      const auto [start, columns] = source[row + i];
      elements[i] = column + lane_index() < columns ? T(start[column + lane_index()]) : T{};
    });
    repeat<kRowsAtOnce>([&](int i) {
      const uint32_t offset = tile.address(row, column, i, lane_index()) - shared_address(&tile);
      target[offset / sizeof(T)] = elements[i];
    });
  }
}

// A cache cannot be padded without a copy, so rows that are not whole pieces go through registers.
template <class T, int kRows, int kColumns>
JK_DEVICE void copy_rows(Tile<T, kRows, kColumns>& tile, ScatteredRows<T> source) {
  if (source.columns % (kPieceBytes / sizeof(T)) == 0)
    return sm80::copy_tile<kWarpSize>(tile, source);
  copy_elements(tile, source);
}

}  // namespace jaxkern::kv_cache

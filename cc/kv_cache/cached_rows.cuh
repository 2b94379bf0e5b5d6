// One warp brings rows of a KV cache into a tile, with cp.async. Missing rows become zeros.
//
// fp8 lands at the start of the 16 bytes that it will fill, and is widened in place.
#pragma once

#include "common/fp8.cuh"
#include "common/tile.cuh"
#include "kv_cache/caches.h"
#include "sm80/async_copy.cuh"

namespace jaxkern::kv_cache {

struct RowSource {
  const void* first;  // Of row 0.
  int row_size, columns;
  bool is_fp8 = false;

  template <class T>
  static JK_DEVICE RowSource of(const Caches& caches, const Cache& cache, int key_head) {
    const int64_t skipped = int64_t{key_head} * cache.head_size * (caches.is_fp8 ? 1 : sizeof(T));
    return {static_cast<const char*>(cache.data) + skipped, caches.row_size(cache), cache.head_size,
            caches.is_fp8};
  }
};

// The kCount rows of a tile from `first_row` on, a multiple of 8.
template <int kCount, class T, int kRows, int kColumns>
class CachedRows {
 public:
  JK_DEVICE CachedRows(Tile<T, kRows, kColumns>& tile, int first_row)
      : tile_(tile), first_row_(first_row) {}

  // Lane l names the source of row l.
  JK_DEVICE void copy(RowSource source, int lanes_row) const {
    // All shuffles come first: one between two copies would wait for shared memory each time.
    int rows[kCount / kRowsAtOnce];
    repeat<kCount / kRowsAtOnce>(
        [&](int i) { rows[i] = __shfl_sync(kAllLanes, lanes_row, i * kRowsAtOnce + own_row()); });
    const auto copy_pieces = [&](int element_bytes, auto copy_piece) {
      // Worked out here and once, so that each row takes one multiplication and few registers.
      const char *first = static_cast<const char*>(source.first) + own_column() * element_bytes,
                 *start;
      asm volatile("" : "+l"(first));
      const uint32_t row_bytes = source.row_size * element_bytes;
      const int columns = fresh(source.columns - own_column());
      for_each_piece([&](int i, int column, uint32_t target) {
        if (column == 0) start = first + uint64_t{uint32_t(rows[i] = fresh(rows[i]))} * row_bytes;
        copy_piece(target, start + column * element_bytes,
                   rows[i] != Caches::kNoRow && column < columns);
      });
    };
    if (source.is_fp8) return copy_pieces(1, sm80::copy_or_clear_part_async<kLength>);
    copy_pieces(sizeof(T), sm80::copy_or_clear_async);
  }

  // Once this lane's copies of fp8 have landed.
  JK_DEVICE void widen() const {
    for_each_piece([](int, int, uint32_t address) {
      void* piece = shared_pointer(address);
      widen_float8<T, kLength>(*static_cast<const uint64_t*>(piece)).store_shared(piece);
    });
  }

 private:
  static constexpr int kLength = kPieceBytes / sizeof(T);
  static constexpr int kPiecesPerRow = kPanelRowBytes / kPieceBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kPiecesPerRow;

  static JK_DEVICE int own_row() { return fresh_thread_index() % kWarpSize / kPiecesPerRow; }
  static JK_DEVICE int own_column() { return threadIdx.x % kPiecesPerRow * kLength; }

  JK_DEVICE void for_each_piece(auto visit) const {
    const uint32_t starts[] = {
        uint32_t(fresh(tile_.address(first_row_, 0, own_row(), own_column()))),
        uint32_t(fresh(tile_.address(first_row_, 0, kRowsAtOnce + own_row(), own_column())))};
    repeat<kCount / kRowsAtOnce>([&](int i) {
      repeat<Tile<T, kRows, kColumns>::kPanels>([&](int panel) {
        visit(i, panel * tile_.kPanelColumns,
              starts[i % 2] + i / 2 * 8 * kPanelRowBytes + panel * tile_.kPanelBytes);
      });
    });
  }

  Tile<T, kRows, kColumns>& tile_;
  int first_row_;
};

template <int kCount, class T, int kRows, int kColumns>
JK_DEVICE auto cached_rows(Tile<T, kRows, kColumns>& tile, int first_row) {
  return CachedRows<kCount, T, kRows, kColumns>(tile, first_row);
}

}  // namespace jaxkern::kv_cache

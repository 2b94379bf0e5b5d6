// One warp brings rows of a KV cache into a tile, with cp.async. Missing rows become zeros.
//
// fp8 lands at the start of the 16 bytes that it will fill, and is widened in place.
#pragma once

#include "attention/prefill/prefill.h"
#include "common/fp8.cuh"
#include "common/tile.cuh"
#include "sm80/async_copy.cuh"

namespace jaxkern::attention {

// Rows of the cache for the keys of one tile of queries.
class SlotFinder {
 public:
  JK_DEVICE SlotFinder(const Prefill& prefill, int tile, int keys)
      : caches_(prefill.caches),
        owner_(caches_.owners[tile]),
        first_slot_(prefill.first_slots[tile]),
        keys_(keys) {}

  JK_DEVICE int row_of(int key) const {
    const int slot = first_slot_ + key;
    return key < keys_ ? caches_.row_in(caches_.page_of(owner_, slot), slot) : caches_.kNoRow;
  }

 private:
  const kv_cache::Caches& caches_;
  int owner_, first_slot_, keys_;
};

// The kCount rows of a tile from `first_row` on, a multiple of 8.
template <int kCount, class T, int kRows, int kColumns>
class CachedRows {
 public:
  JK_DEVICE CachedRows(Tile<T, kRows, kColumns>& tile, int first_row)
      : tile_(tile), first_row_(first_row) {}

  // Lane l names the source of row l.
  JK_DEVICE void copy(const kv_cache::Caches& caches, const kv_cache::Cache& cache, int key_head,
                      int lanes_row) const {
    // All shuffles come first: one between two copies would wait for shared memory each time.
    int rows[kCount / kRowsAtOnce];
    repeat<kCount / kRowsAtOnce>(
        [&](int i) { rows[i] = __shfl_sync(kAllLanes, lanes_row, i * kRowsAtOnce + own_row()); });
    const auto copy_pieces = [&]<class Source>(const Source* data, auto copy_piece) {
      const Source* first = data + key_head * cache.head_size + own_column();
      const uint32_t row_size = caches.row_size(cache);
      for_each_piece([&](int i, int column, uint32_t target) {
        copy_piece(target, first + uint64_t{uint32_t(rows[i])} * row_size + column,
                   rows[i] != caches.kNoRow && column < cache.head_size - own_column());
      });
    };
    if (!caches.is_fp8) {
      return copy_pieces(static_cast<const T*>(cache.data), sm80::copy_or_clear_async);
    }
    copy_pieces(static_cast<const float8*>(cache.data), sm80::copy_or_clear_part_async<kLength>);
  }

  // Once this lane's copies of fp8 have landed.
  JK_DEVICE void widen() const {
    for_each_piece([](int, int, uint32_t address) {
      void* piece = __cvta_shared_to_generic(address);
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
    const uint32_t starts[] = {tile_.address(first_row_, 0, own_row(), own_column()),
                               tile_.address(first_row_, 0, kRowsAtOnce + own_row(), own_column())};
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

}  // namespace jaxkern::attention

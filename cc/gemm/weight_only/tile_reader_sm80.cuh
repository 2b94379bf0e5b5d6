// Copies of tiles from global to shared memory, for rows at any alignment.
#pragma once

#include "common/tile.cuh"
#include "common/vector.cuh"
#include "sm80/async_copy.cuh"

namespace jaxkern::gemm::weight_only::portable {

inline constexpr int kThreads = 128;

// A pointer for one of a tile's shared addresses.
template <class Word, class AnyTile>
JK_DEVICE Word* at(const AnyTile& tile, uint32_t address) {
  char* start = reinterpret_cast<char*>(const_cast<AnyTile*>(&tile));
  return reinterpret_cast<Word*>(start + (address - shared_address(start)));
}

// A thread's share of a series of tiles: one piece in every few rows.
template <class AnyTile>
class TileReader {
  using T = typename AnyTile::Element;

 public:
  JK_DEVICE TileReader(const T* origin, int row_stride)
      : next_(origin + int64_t{own_row()} * row_stride + own_column()) {}

  JK_DEVICE void advance(int64_t elements) { next_ += elements; }

  template <bool kIsAligned>
  JK_DEVICE void copy(AnyTile& tile, int row_stride, int rows, int columns) const {
    const int rows_left = own_column() < columns ? rows - own_row() : 0;
    if (!kIsAligned && row_stride % kPieceColumns != 0) {
      return copy_unaligned(tile, row_stride, rows_left, columns);
    }
    const T* source = next_;
    repeat<kPieces>([&](int piece) {
      sm80::copy_or_clear_async(address(tile, piece), source, piece * kRowsAtOnce < rows_left);
      source += int64_t{row_stride} * kRowsAtOnce;
    });
  }

 private:
  static constexpr int kPieceColumns = kPieceBytes / sizeof(T);
  static constexpr int kPiecesPerRow = AnyTile::kColumns / kPieceColumns;
  static constexpr int kRowsAtOnce = kThreads / kPiecesPerRow;
  static constexpr int kPieces = AnyTile::kRows / kRowsAtOnce;

  static JK_DEVICE int own_row() { return threadIdx.x / kPiecesPerRow; }
  static JK_DEVICE int own_column() { return threadIdx.x % kPiecesPerRow * kPieceColumns; }

  static JK_DEVICE uint32_t address(const AnyTile& tile, int piece) {
    return tile.address(piece * kRowsAtOnce, own_column(), own_row(), 0);
  }

  // cp.async needs aligned rows, so others go through registers. A whole word could reach past the
  // array's end, so the last few pieces are read by elements.
  JK_DEVICE void copy_unaligned(AnyTile& tile, int row_stride, int rows_left, int columns) const {
    const int last = (rows_left - 1) / kRowsAtOnce, rows_after = (rows_left - 1) % kRowsAtOnce;
    const int own_columns = columns - own_column();
    const bool is_at_end = rows_left > 0 && last < kPieces &&
                           int64_t{rows_after} * row_stride + own_columns < kPieceColumns + 3;
    copy_words(tile, row_stride, is_at_end ? last * kRowsAtOnce : rows_left, columns);
    if (!is_at_end) return;
    const T* source = next_ + int64_t{last} * kRowsAtOnce * row_stride;
    Stored<T, kPieceColumns>::load_part(source, 1, {0, own_columns})
        .store_shared(at<uint4>(tile, address(tile, last)));
  }

  // Reads the aligned words that hold a byte of the source, and shifts them into place.
  JK_DEVICE void copy_words(AnyTile& tile, int row_stride, int rows_left, int columns) const {
    static_assert(kRowsAtOnce % 4 == 0, "a thread's pieces must be misaligned alike");
    const int skipped = reinterpret_cast<uintptr_t>(next_) % 4;
    const int bytes = skipped + min(columns - own_column(), kPieceColumns) * int{sizeof(T)};
    const char* source = reinterpret_cast<const char*>(next_) - skipped;
    uint32_t words[kPieces][5] = {};
    repeat<kPieces>([&](int piece) {
      repeat<5>([&](int i) {
        if (piece * kRowsAtOnce >= rows_left || 4 * i >= bytes) return;
        words[piece][i] = __ldg(reinterpret_cast<const uint32_t*>(source) + i);
      });
      source += int64_t{row_stride} * kRowsAtOnce * sizeof(T);
    });
    repeat<kPieces>([&](int piece) {
      const auto word = [&](int i) {
        return __funnelshift_r(words[piece][i], words[piece][i + 1], 8 * skipped);
      };
      *at<uint4>(tile, address(tile, piece)) = {word(0), word(1), word(2), word(3)};
    });
  }

  const T* next_;
};

}  // namespace jaxkern::gemm::weight_only::portable

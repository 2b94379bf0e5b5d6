// What one step of the GEMM reads, and its way from global to shared memory.
#pragma once

#include "common/tile.cuh"
#include "common/vector.cuh"
#include "quantization/quantization.h"
#include "sm80/async_copy.cuh"

namespace jaxkern::gemm::weight_only {

using quantization::WeightShape;

inline constexpr int kThreads = 128;
inline constexpr int kStepRows = 64;
// One cache line of each row. Wider strips would be too few to fill the GPU at a width of 4,096.
inline constexpr int kBlockColumns = 128;
// A step that has more groups fetches the others' scales as it reaches them.
inline constexpr int kStagedGroups = 2;

// A regular weight has aligned rows, and its groups are made of whole steps. Its loop is free of
// the branches for other weights, which would otherwise be half of the instructions.
inline bool is_regular(const WeightShape& shape) {
  return shape.rows % kStepRows == 0 && shape.group_size % kStepRows == 0 &&
         shape.columns % kPieceBytes == 0;
}

using ValueTile = Tile<int8_t, kStepRows, kBlockColumns>;

// Whatever lies past the edges of the arrays is unspecified.
template <class T, int kTokens>
struct Stage {
  ValueTile values;
  Tile<T, kTokens, kStepRows> x;
  float scales[kStagedGroups][kBlockColumns];
};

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

// One block's tokens and columns.
template <class T>
struct Sources {
  const T* x;
  const int8_t* values;
  const float* scales;
  int tokens, columns;
};

// A thread's column of the scales, one group after another. A warp has those that it uses.
class ScaleReader {
 public:
  template <class T>
  JK_DEVICE ScaleReader(const Sources<T>& sources, const WeightShape& shape, int row)
      : next_(sources.scales + int64_t{row / shape.group_size} * shape.columns + own_column()),
        end_row_((row / shape.group_size + 1) * shape.group_size) {}

  JK_DEVICE int end_row() const { return end_row_; }

  JK_DEVICE void advance(const WeightShape& shape) {
    next_ += shape.columns, end_row_ += shape.group_size;
  }

  JK_DEVICE void copy(float* target, int columns) const {
    if (own_column() < columns) sm80::copy_async<4>(target + own_column(), next_);
  }

  JK_DEVICE void copy_now(float* target, int columns) const {
    __syncwarp();
    if (own_column() < columns) target[own_column()] = __ldg(next_);
    __syncwarp();
  }

 private:
  static_assert(kBlockColumns == kThreads);
  static JK_DEVICE int own_column() { return threadIdx.x; }

  const float* next_;
  int end_row_;
};

// Copies one step after another.
template <class T, int kTokens, bool kIsRegular>
class StageReader {
 public:
  JK_DEVICE StageReader(const Sources<T>& sources, const WeightShape& shape, int row)
      : values_(sources.values + int64_t{row} * shape.columns, shape.columns),
        x_(sources.x + row, shape.rows),
        scales_(sources, shape, row),
        tokens_(sources.tokens),
        columns_(sources.columns) {}

  JK_DEVICE void copy_step(Stage<T, kTokens>& stage, const WeightShape& shape, int row) {
    const int rows = kIsRegular ? kStepRows : shape.rows - row;
    values_.copy<kIsRegular>(stage.values, shape.columns, rows, columns_);
    values_.advance(int64_t{kStepRows} * shape.columns);
    x_.template copy<kIsRegular>(stage.x, shape.rows, tokens_, rows);
    x_.advance(kStepRows);

    if constexpr (kIsRegular) {
      if (scales_.end_row() == row) scales_.advance(shape);
      scales_.copy(stage.scales[0], columns_);
    } else {
      copy_any_scales(stage, shape, row);
    }
  }

 private:
  JK_DEVICE void copy_any_scales(Stage<T, kTokens>& stage, const WeightShape& shape, int row) {
    JK_NO_UNROLL
    while (scales_.end_row() <= row) scales_.advance(shape);
    repeat<kStagedGroups>([&](int i) {
      if (i > 0) {
        if (scales_.end_row() >= min(row + kStepRows, shape.rows)) return;
        scales_.advance(shape);
      }
      scales_.copy(stage.scales[i], columns_);
    });
  }

  TileReader<ValueTile> values_;
  TileReader<Tile<T, kTokens, kStepRows>> x_;
  ScaleReader scales_;
  int tokens_, columns_;
};

}  // namespace jaxkern::gemm::weight_only

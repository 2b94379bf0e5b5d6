// What one step of the GEMM reads, and its way from global to shared memory.
#pragma once

#include "gemm/weight_only/kernels.h"
#include "gemm/weight_only/tile_reader_sm80.cuh"
#include "gemm/weight_only/widening.cuh"

namespace jaxkern::gemm::weight_only::portable {

inline constexpr int kStepRows = 64;
static_assert(kBlockColumns == kThreads, "a thread copies one column's runs and scales");
// A step that has more groups fetches the others' scales as it reaches them.
inline constexpr int kStagedGroups = 2;

// The groups of a regular weight are made of whole blocks of this many rows.
JK_HOST_DEVICE constexpr int regular_rows(Format format) {
  return format == Format::kMxfp4 ? kRunRows : kStepRows;
}

// A regular weight also has aligned rows and whole steps. Its loop is free of the branches for
// other weights, which would otherwise be half of the instructions.
inline bool is_regular(const WeightShape& shape) {
  return shape.rows % kStepRows == 0 && shape.group_size % regular_rows(shape.format) == 0 &&
         shape.columns % kPieceBytes == 0;
}

using ByteTile = Tile<int8_t, kStepRows, kBlockColumns>;

struct RunTile {
  static constexpr int kRuns = kStepRows / kRunRows;
  alignas(kPieceBytes) uint32_t words[kRuns][kBlockColumns][kRunWords];

  // A warp reads every other one of 16 columns. Swapped in the upper eight, they cover all banks.
  static JK_DEVICE int slot(int column) { return column ^ (column >> 3 & 1); }
};

// One group's scales, and int4's zero points, as they are stored.
template <Format kFormat>
struct alignas(kPieceBytes) GroupRow {
  char scales[kBlockColumns * (kFormat == Format::kMxfp4 ? 1 : sizeof(float))];
};

template <>
struct alignas(kPieceBytes) GroupRow<Format::kInt4> {
  char scales[kBlockColumns * sizeof(float)];
  char zero_points[kBlockColumns];
};

// Whatever lies past the edges of the arrays is unspecified.
template <Format kFormat, class T, int kTokens>
struct Stage {
  std::conditional_t<is_packed(kFormat), RunTile, ByteTile> values;
  Tile<T, kTokens, kStepRows> x;
  GroupRow<kFormat> groups[kStagedGroups];
};

// As TileReader, for packed codes. Their runs are always aligned.
class RunReader {
 public:
  JK_DEVICE RunReader(const int8_t* origin, int) : next_(origin + threadIdx.x * kPieceBytes) {}

  JK_DEVICE void advance(int64_t bytes) { next_ += bytes; }

  template <bool>
  JK_DEVICE void copy(RunTile& tile, int all_columns, int rows, int columns) const {
    repeat<RunTile::kRuns>([&](int run) {
      sm80::copy_or_clear_async(shared_address(tile.words[run][RunTile::slot(threadIdx.x)]),
                                next_ + int64_t{run} * all_columns * kPieceBytes,
                                int(threadIdx.x) < columns && run * kRunRows < rows);
    });
  }

 private:
  const int8_t* next_;
};

// One block's tokens and columns. The leaves start at its matrix and its first column.
template <class T>
struct Sources {
  const T* x;
  const int8_t* values;
  const char *scales, *zero_points;
  int tokens, columns;
};

// The block's columns of one group after another.
template <Format kFormat>
class GroupReader {
 public:
  template <class T>
  JK_DEVICE GroupReader(const Sources<T>& sources, const WeightShape& shape, int row)
      : scales_(sources.scales),
        zero_points_(sources.zero_points),
        end_row_((row / shape.group_size + 1) * shape.group_size) {
    skip(shape, row / shape.group_size);
  }

  JK_DEVICE int end_row() const { return end_row_; }

  JK_DEVICE void advance(const WeightShape& shape) { skip(shape, 1), end_row_ += shape.group_size; }

  template <bool kIsAligned>
  JK_DEVICE void copy(GroupRow<kFormat>& group, const WeightShape& shape, int columns) const {
    for_each_leaf(group, shape, [&](char* target, const char* source, int size) {
      if (!kIsAligned && size < 4 && shape.columns % 4 != 0) {
        return copy_own_column(target, source, size, columns);
      }
      const int byte = 4 * threadIdx.x;
      if (byte < columns * size) sm80::copy_async<4>(target + byte, source + byte);
    });
  }

  // A warp copies the columns that it uses.
  JK_DEVICE void copy_now(GroupRow<kFormat>& group, const WeightShape& shape, int columns) const {
    __syncwarp();
    for_each_leaf(group, shape, [&](char* target, const char* source, int size) {
      copy_own_column(target, source, size, columns);
    });
    __syncwarp();
  }

 private:
  JK_DEVICE void skip(const WeightShape& shape, int64_t groups) {
    scales_ += groups * shape.columns * scale_bytes<kFormat>(shape);
    if (kFormat == Format::kInt4) zero_points_ += groups * shape.columns;
  }

  JK_DEVICE void for_each_leaf(GroupRow<kFormat>& group, const WeightShape& shape,
                               auto visit) const {
    visit(group.scales, scales_, scale_bytes<kFormat>(shape));
    if constexpr (kFormat == Format::kInt4) visit(group.zero_points, zero_points_, 1);
  }

  static JK_DEVICE void copy_own_column(char* target, const char* source, int size, int columns) {
    if (int(threadIdx.x) >= columns) return;
    const auto copy = [&]<class Word>(Word* words) {
      words[threadIdx.x] = __ldg(reinterpret_cast<const Word*>(source) + threadIdx.x);
    };
    if (size == 4) return copy(reinterpret_cast<uint32_t*>(target));
    size == 2 ? copy(reinterpret_cast<uint16_t*>(target)) : copy(target);
  }

  const char *scales_, *zero_points_;
  int end_row_;
};

// Copies one step after another.
template <Format kFormat, class T, int kTokens, bool kIsRegular>
class StageReader {
  using OwnStage = Stage<kFormat, T, kTokens>;

 public:
  JK_DEVICE StageReader(const Sources<T>& sources, const WeightShape& shape, int row)
      : values_(sources.values + code_offset(kFormat, shape.columns, row, 0), shape.columns),
        x_(sources.x + row, shape.rows),
        groups_(sources, shape, row),
        tokens_(sources.tokens),
        columns_(sources.columns) {}

  JK_DEVICE void copy_step(OwnStage& stage, const WeightShape& shape, int row) {
    const int rows = kIsRegular ? kStepRows : shape.rows - row;
    values_.template copy<kIsRegular>(stage.values, shape.columns, rows, columns_);
    values_.advance(code_offset(kFormat, shape.columns, kStepRows, 0));
    x_.template copy<kIsRegular>(stage.x, shape.rows, tokens_, rows);
    x_.advance(kStepRows);

    if constexpr (kIsRegular) {
      repeat<kStepRows / regular_rows(kFormat)>([&](int i) {
        if (groups_.end_row() == row + i * regular_rows(kFormat)) groups_.advance(shape);
        groups_.template copy</*kIsAligned=*/true>(stage.groups[i], shape, columns_);
      });
    } else {
      copy_any_groups(stage, shape, row);
    }
  }

 private:
  JK_DEVICE void copy_any_groups(OwnStage& stage, const WeightShape& shape, int row) {
    JK_NO_UNROLL
    while (groups_.end_row() <= row) groups_.advance(shape);
    repeat<kStagedGroups>([&](int i) {
      if (i > 0) {
        if (groups_.end_row() >= min(row + kStepRows, shape.rows)) return;
        groups_.advance(shape);
      }
      groups_.template copy</*kIsAligned=*/false>(stage.groups[i], shape, columns_);
    });
  }

  std::conditional_t<is_packed(kFormat), RunReader, TileReader<ByteTile>> values_;
  TileReader<Tile<T, kTokens, kStepRows>> x_;
  GroupReader<kFormat> groups_;
  int tokens_, columns_;
};

}  // namespace jaxkern::gemm::weight_only::portable

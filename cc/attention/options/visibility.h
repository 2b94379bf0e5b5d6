// Which keys a query sees, block by block. Every kernel takes its blocks from here alone.
//
// A kernel owns a tile of rows and walks through blocks of columns. Rows are queries and columns
// keys, except in the kernels that sum the keys' gradients, where scores are transposed.
#pragma once

#include <algorithm>

#include "attention/attention.h"

namespace jaxkern::attention {

enum class Rows { kQueries, kKeys };

// The rows that one warp's Fragment holds.
inline constexpr int kSlabRows = 16;

// What lengths, causality, a sliding window and an offset leave visible in one batch entry: the
// pairs below both lengths with column - row in `reach`.
struct Band {
  int rows, columns;
  Range reach;

  static JK_HOST_DEVICE Band of(const Problem& problem, int batch, Rows rows = Rows::kQueries) {
    const int64_t offset = problem.query_offset[batch];
    const auto clamp = [&](int64_t distance) {
      return int(std::min<int64_t>(std::max<int64_t>(distance, -problem.sizes.queries),
                                   problem.sizes.keys));
    };
    const SlidingWindow window = problem.window.of(batch);
    const Range reach = {clamp(offset - window.left), clamp(offset + window.right + 1)};
    int queries = problem.query_lengths[batch], keys = problem.key_lengths[batch];
    if (queries == 0 || keys == 0) queries = keys = 0;  // So that neither side is ever read.
    if (rows == Rows::kQueries) return {queries, keys, reach};
    return {keys, queries, {1 - reach.end, 1 - reach.begin}};
  }

  // Both ends only move forward with the row, until rows end. The first may be negative.
  JK_HOST_DEVICE Range columns_of(int row) const {
    return {row + reach.begin, row < rows ? std::min(row + reach.end, columns) : 0};
  }

  // The columns that all of these rows see.
  JK_HOST_DEVICE Range common_columns(Range some_rows) const {
    const int end = some_rows.end <= rows ? columns_of(some_rows.begin).end : 0;
    return {columns_of(some_rows.end - 1).begin, end};
  }

  // The blocks that all of these rows see in full.
  JK_HOST_DEVICE Range full_blocks(Range some_rows, int block_size) const {
    const Range common = common_columns(some_rows);
    return {ceil_div(std::max(common.begin, 0), block_size), common.end / block_size};
  }

  // The blocks of which these rows see anything. Never empty: where nothing is visible, one wholly
  // hidden block yields the zeros without a code path of their own.
  JK_HOST_DEVICE Range blocks(Range some_rows, int block_size) const {
    if (some_rows.begin >= rows) return {0, 1};
    const int begin = std::max(columns_of(some_rows.begin).begin, 0);
    const int end = columns_of(std::min(some_rows.end, rows) - 1).end;
    return begin < end ? Range{begin / block_size, ceil_div(end, block_size)} : Range{0, 1};
  }
};

// A mask as bits, in squares of 16 queries by 16 keys. A query's keys are one word.
struct MaskBits {
  uint16_t* words;
  int query_slabs, key_slabs;

  JK_HOST_DEVICE uint16_t* square(int matrix, int query, int key) const {
    const int64_t row = int64_t{matrix} * query_slabs + std::min(query >> 4, query_slabs - 1);
    return words + (row * key_slabs + std::min(key >> 4, key_slabs - 1)) * kSlabRows;
  }
};

struct Block {
  int index;
  bool is_mixed;  // Whether the mask or the segments may hide any of it.

  JK_HOST_DEVICE int encode() const { return 2 * index + is_mixed; }
  static JK_HOST_DEVICE Block decode(int entry) { return {entry >> 1, bool(entry & 1)}; }
};

// The blocks that one tile steps through: at least one.
struct Walk {
  Range steps;
  const int* list;  // Without one, a step is the block of its own number.

  JK_HOST_DEVICE Block operator[](int step) const {
    return list ? Block::decode(list[step]) : Block{step, false};
  }
};

// For each tile, the count and then the blocks of its band that a mask and segments do not empty.
struct BlockLists {
  int* entries;
  int heads;  // That have lists of their own: those of the rows, or 1.
  int tiles, capacity;

  JK_HOST_DEVICE int* of(int batch, int head, int tile) const {
    const int64_t sequence = int64_t{batch} * heads + std::min(head, heads - 1);
    return entries + (sequence * tiles + tile) * capacity;
  }
};

// How one kernel divides the scores.
struct Tiling {
  Rows rows;
  int tile_rows, block_columns;

  JK_HOST_DEVICE int heads(const Sizes& sizes) const {
    return rows == Rows::kQueries ? sizes.heads : sizes.key_heads;
  }
  JK_HOST_DEVICE int tiles(const Sizes& sizes) const {
    return ceil_div(rows == Rows::kQueries ? sizes.queries : sizes.keys, tile_rows);
  }
  JK_HOST_DEVICE int blocks(const Sizes& sizes) const {
    return ceil_div(rows == Rows::kQueries ? sizes.keys : sizes.queries, block_columns);
  }
  JK_HOST_DEVICE Range rows_of(int tile) const {
    return {tile * tile_rows, (tile + 1) * tile_rows};
  }

  BlockLists lists(const Sizes& sizes, const Matrices& mask, int* memory) const {
    return {memory, mask.varies_by_head ? heads(sizes) : 1, tiles(sizes), 1 + blocks(sizes)};
  }

  JK_HOST_DEVICE Walk walk(const Band& band, const BlockLists& lists, int batch, int head,
                           int tile) const {
    if (!lists.entries) return {band.blocks(rows_of(tile), block_columns), nullptr};
    const int* list = lists.of(batch, head, tile);
    return {{1, 1 + list[0]}, list};
  }
};

// How much of a block a mask and segments leave visible. Of the two, the least counts.
enum Coverage { kNone, kSome, kAll };

// For a kernel that looks blocks up. A tile's list holds the Coverage of each block of its band.
struct BlockMap {
  BlockLists lists;

  JK_HOST_DEVICE Coverage at(const Tiling& tiling, const Band& band, int batch, int head, int tile,
                             int block) const {
    const Range blocks = band.blocks(tiling.rows_of(tile), tiling.block_columns);
    return blocks.contains(block) ? within_band(batch, head, tile, block - blocks.begin) : kNone;
  }

  // `index` counts from the first block of the tile's band.
  JK_HOST_DEVICE Coverage within_band(int batch, int head, int tile, int index) const {
    return lists.entries ? Coverage(lists.of(batch, head, tile)[1 + index]) : kAll;
  }
};

}  // namespace jaxkern::attention

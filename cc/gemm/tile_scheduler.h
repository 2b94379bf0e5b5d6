// Numbers the tiles of all groups, whose sizes only the device knows.
#pragma once

#include <algorithm>

#include "gemm/gemm.h"

namespace jaxkern::gemm {

// What a group's tiles hold.
enum class Content {
  kProduct,
  kZeros,  // Rows past the last group, or an empty group's weight gradient.
  kNans,   // An entry whose sizes are negative or too large.
};

// Each entry has one of these for each group, and one for its remaining rows.
struct Group {
  int first_tile;
  int first_row, rows;
  int matrix;  // Of b or, under kTN, of the output.
  Content content;
};

// One block's part of the output, and its range of K.
struct WorkTile {
  int first_m, rows;  // As many rows as are left in the group.
  int first_n;
  int first_k, depth;
  int group, matrix;  // The former is its row of the table.
  Content content;
  int steps;  // At least one, or none to end the kernel.
};

struct TileShape {
  int rows, columns, depth;
};

struct TileScheduler {
  Group* table;
  int* counter;  // Of the tiles that blocks have claimed.
  int table_size;
  TileShape shape;
  int column_tiles;
  int m, k, parts_of_k;
  bool splits_k;
  int band_rows = 2048;

  TileScheduler(const Problem& problem, TileShape tile, void* workspace)
      : table(static_cast<Group*>(workspace)),
        table_size(problem.groups.entries * (problem.groups.count + 1)),
        shape(tile),
        m(problem.m),
        k(problem.k),
        parts_of_k(problem.a.is_pair() ? 2 : 1),
        splits_k(problem.layout == Layout::kTN) {
    counter = &table[table_size + 1].first_tile;
    // A tile holds the same columns of the gate and of up.
    if (problem.layout == Layout::kNN && problem.b.is_pair()) shape.columns /= 2;
    column_tiles = ceil_div(problem.n, shape.columns);
  }

  // One more row of the table ends it, and another holds the counter.
  static size_t bytes(int64_t table_size) { return (table_size + 2) * sizeof(Group); }

  JK_HOST_DEVICE int row_tiles(int group_rows) const {
    return ceil_div(splits_k ? m : group_rows, shape.rows);
  }

  // Whatever the sizes.
  int64_t most_tiles(const Groups& groups) const {
    const int partial = groups.sizes ? std::min(groups.count, groups.rows) : 0;
    const int64_t of_entry =
        splits_k ? int64_t{groups.count} * row_tiles(0) : int64_t{row_tiles(groups.rows)} + partial;
    return of_entry * groups.entries * column_tiles;
  }

  JK_HOST_DEVICE WorkTile locate(int tile) const {
    int low = 0, high = table_size;
    JK_NO_UNROLL
    while (low < high) {
      const int middle = high - (high - low) / 2;
      table[middle].first_tile <= tile ? low = middle : high = middle - 1;
    }
    if (low == table_size) return {};
    const Group group = table[low];

    // Down a band of rows, then to the right: the tiles that run together are about square, and
    // find most of their operands in the L2 cache.
    const unsigned index = tile - group.first_tile, band_height = band_rows / shape.rows;
    const unsigned band = index / column_tiles / band_height;
    const unsigned left = row_tiles(group.rows) - band * band_height;
    const unsigned height = left < band_height ? left : band_height;
    const unsigned in_band = index - band * band_height * column_tiles;
    const int row = (band * band_height + in_band % height) * shape.rows;

    const int depth = group.content != Content::kProduct ? 0 : splits_k ? group.rows : k;
    return {.first_m = splits_k ? row : group.first_row + row,
            .rows = (splits_k ? m : group.rows) - row,
            .first_n = int(in_band / height) * shape.columns,
            .first_k = splits_k ? group.first_row : 0,
            .depth = depth,
            .group = low,
            .matrix = group.matrix,
            .content = group.content,
            .steps = depth ? ceil_div(depth, shape.depth) * parts_of_k : 1};
  }
};

// Fills the scheduler's table and resets its counter. Returns most_tiles().
int plan_tiles(const Groups& groups, const TileScheduler& scheduler, cudaStream_t stream);

}  // namespace jaxkern::gemm

// The second half of every weight's gradient: adds up the rows of partial sums that a backward
// kernel's blocks leave, in an order that depends on shapes alone.
#pragma once

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern {

struct ColumnSums {
  static constexpr int kMaxWeights = 3;
  // More rows than this take several passes, each of which sums this many into one.
  static constexpr int kRowsPerPass = 1024;

  Array partials;  // [weights, matrices, rows, width] in float32 or float64, and then the scratch.
  int weights;
  int64_t matrices, rows;
  int width;
  Array totals[kMaxWeights];  // [matrices, width], or absent.

  // Of each matrix: its partial sums, and what the passes before the last make of them.
  static int64_t rows_with_scratch(int64_t rows) {
    int64_t total = rows;
    while ((rows = ceil_div(rows, kRowsPerPass)) > 1) total += rows;
    return total;
  }
};

void launch_column_sums(ColumnSums sums, cudaStream_t stream);

}  // namespace jaxkern

// Adds up the rows of partial sums that a sweep leaves, in an order that depends on shapes alone.
#pragma once

#include "pointwise/pointwise.h"

namespace jaxkern::pointwise {

// Each band of each group leaves one line: this many rows for a group and result.
inline int64_t partial_rows(Shape shape) {
  const Lines lines(shape, kSummingSteps);
  return lines.bands * (lines.longest() / shape.width);
}

// Each pass sums this many rows into one.
inline constexpr int kRowsPerPass = 256;

// From `sums.workspace`, which starts with [matrices, rows, width], to `sums.totals`.
void launch_column_sums(Sums sums, int64_t matrices, int64_t rows, int width, cudaStream_t stream);

}  // namespace jaxkern::pointwise

#include "pointwise/column_sums.h"

namespace jaxkern::pointwise {

size_t column_sums_workspace_bytes(Shape shape) {
  int64_t rows = partial_rows(shape), total = rows;
  while ((rows = ceil_div(rows, kRowsPerPass)) > 1) total += rows;
  return shape.groups * total * shape.width * sizeof(float);
}

}  // namespace jaxkern::pointwise

// An operand that is repeated along some axes of a larger array, and read in place.
#pragma once

#include "common/axis_map.h"
#include "common/element.h"

namespace jaxkern::rowwise {

class Broadcast {
 public:
  Array array;
  int column_stride = 0;  // 0 or 1.

  Broadcast() = default;

  // `own` and `full` are the leading axes of the operand and of the larger array.
  Broadcast(Array array, std::span<const int64_t> own, std::span<const int64_t> full,
            int64_t elements_per_row, bool has_columns)
      : array(array), column_stride(has_columns), rows_(own, full, elements_per_row) {}

  JK_HOST_DEVICE explicit operator bool() const { return bool(array); }

  // Where the operand's elements for a row of the larger array start.
  JK_HOST_DEVICE int64_t offset(uint64_t row) const { return rows_(row); }

 private:
  AxisMap<uint64_t> rows_;
};

}  // namespace jaxkern::rowwise

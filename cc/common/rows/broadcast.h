// An operand that is repeated along some axes of a larger array, and read in place.
#pragma once

#include <algorithm>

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
      : array(array), column_stride(has_columns), rows_(own, full, elements_per_row) {
    own = own.first(std::min(own.size(), full.size()));
    if (std::ranges::all_of(own, [](int64_t size) { return size == 1; })) return;
    row_stride_ = std::ranges::equal(own, full) ? elements_per_row : kUneven;
  }

  JK_HOST_DEVICE explicit operator bool() const { return bool(array); }

  // Whether offsets grow in equal steps.
  JK_HOST_DEVICE bool is_even() const { return row_stride_ != kUneven; }

  // Where the operand's elements for a row of the larger array start.
  JK_HOST_DEVICE int64_t offset(uint64_t row) const {
    return is_even() ? row * row_stride_ : rows_(row);
  }

 private:
  static constexpr int64_t kUneven = -1;

  // Most operands have one row, or every row. They are spared the map's divisions.
  int64_t row_stride_ = 0;
  AxisMap<uint64_t> rows_;
};

}  // namespace jaxkern::rowwise

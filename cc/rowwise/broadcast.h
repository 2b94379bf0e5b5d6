// An operand that is repeated along some axes of a larger array, and read in place.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>

#include "common/element.h"

namespace jaxkern::rowwise {

class Broadcast {
 public:
  Array array;
  int column_stride = 0;  // 0 or 1.

  Broadcast() = default;

  // `own` and `full` are the leading axes of the operand and of the larger array. Each of `own`
  // is 1 or as in `full`, and those missing at its end count as 1.
  Broadcast(Array array, std::span<const int64_t> own, std::span<const int64_t> full,
            int64_t elements_per_row, bool has_columns)
      : array(array), column_stride(has_columns) {
    int64_t rows_below = 1, stride = elements_per_row;
    for (size_t axis = full.size(); axis-- > 0; rows_below *= full[axis]) {
      if (axis >= own.size() || own[axis] == 1) continue;
      if (own[axis] != full[axis]) throw std::invalid_argument("an operand does not broadcast");
      if (count_ == 0 || runs_[count_ - 1].rows_below * runs_[count_ - 1].size != rows_below) {
        if (count_ == kMaxRuns) {
          throw std::invalid_argument("an operand may have at most 4 runs of unbroadcast axes");
        }
        runs_[count_++] = {rows_below, 1, stride};
      }
      runs_[count_ - 1].size *= own[axis];
      stride *= own[axis];
    }
  }

  JK_HOST_DEVICE explicit operator bool() const { return bool(array); }

  // Where the operand's elements for a row of the larger array start.
  JK_HOST_DEVICE int64_t offset(uint64_t row) const {
    int64_t total = 0;
    JK_NO_UNROLL
    for (int i = 0; i < count_; ++i) {
      total += row / runs_[i].rows_below % runs_[i].size * runs_[i].stride;
    }
    return total;
  }

 private:
  static constexpr int kMaxRuns = 4;

  // Adjacent axes that the operand has in full.
  struct Run {
    int64_t rows_below, size, stride;
  };

  Run runs_[kMaxRuns] = {};
  int count_ = 0;
};

}  // namespace jaxkern::rowwise

// Flat indices of an operand that is repeated along some axes of a larger array.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "common/arithmetic.h"
#include "common/require.h"

namespace jaxkern {

template <class Index>
class AxisMap {
 public:
  AxisMap() = default;

  // `own` and `full` are the axes of the operand and of the larger array. Each of `own` is 1 or as
  // in `full`, and those missing at its end count as 1.
  AxisMap(std::span<const int64_t> own, std::span<const int64_t> full, int64_t stride = 1) {
    Index below = 1;
    for (size_t axis = full.size(); axis-- > 0; below *= full[axis]) {
      if (axis >= own.size() || own[axis] == 1) continue;
      require(own[axis] == full[axis], "an operand does not broadcast");
      if (count_ == 0 || runs_[count_ - 1].below * runs_[count_ - 1].size != below) {
        require(count_ != kMaxRuns, "an operand may have at most 4 runs of unbroadcast axes");
        runs_[count_++] = {below, 1, Index(stride)};
      }
      runs_[count_ - 1].size *= own[axis];
      stride *= own[axis];
    }
  }

  // From an index of the larger array to the operand's, times the stride.
  JK_HOST_DEVICE Index operator()(Index index) const {
    Index total = 0;
    JK_NO_UNROLL
    for (int i = 0; i < count_; ++i) {
      total += index / runs_[i].below % runs_[i].size * runs_[i].stride;
    }
    return total;
  }

  // The way back, to the first index of the larger array that reads the operand there.
  AxisMap inverse() const {
    AxisMap map = *this;
    for (Run& run : map.runs_) std::swap(run.below, run.stride);
    return map;
  }

 private:
  static constexpr int kMaxRuns = 4;

  // Adjacent axes that the operand has in full.
  struct Run {
    Index below, size, stride;
  };

  Run runs_[kMaxRuns] = {};
  int count_ = 0;
};

}  // namespace jaxkern

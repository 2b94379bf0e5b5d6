#include "pointwise/plan.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "common/require.h"

namespace jaxkern::pointwise {
namespace {

constexpr int kSectorLength = 16, kLongestStrip = 256;
// From here on, one ragged strip in each line costs next to nothing.
constexpr int kLongLine = 64 * kLongestStrip;
// Threads take further steps only once there are blocks enough to fill the largest GPU.
constexpr int64_t kEnoughBlocks = 1024;

}  // namespace

Shape checked_shape(int64_t groups, int64_t rows_per_group, int64_t width) {
  require(groups >= 1 && rows_per_group >= 1 && width >= 1 && width < kTooWideToSweep,
          "there must be at least one row, of 1 to 2^26 - 1 elements");
  return {groups, rows_per_group, int(width)};
}

Lines::Lines(Shape shape, int max_steps) {
  length = std::lcm(shape.width, kSectorLength);
  while (length % kLongestStrip != 0 && length < kLongLine) length *= 2;
  rows = length / shape.width;
  whole = shape.group_size() / length;
  rest = shape.group_size() % length;

  const int64_t count = whole + (rest > 0);
  log2_depth = std::bit_width(uint64_t(std::min<int64_t>(count, kSweepWarps) - 1));
  const int64_t per_step = kEnoughBlocks * kSweepWarps * kLongestStrip;
  steps = std::clamp<int64_t>(shape.groups * shape.group_size() / per_step, 1, max_steps);
  bands = ceil_div(count, steps << log2_depth);
}

Plan::Plan(Shape shape, int strip_length, int max_steps) : shape(shape), lines(shape, max_steps) {
  const int strips_in_line = ceil_div(lines.longest(), strip_length);
  const int64_t teams = shape.groups * lines.bands * strips_in_line;
  require(teams <= INT_MAX - kSweepWarps, "there are too many rows");
  width = Divisor(shape.width), strips = Divisor(strips_in_line), bands = Divisor(lines.bands);
  blocks = ceil_div(teams, kSweepWarps >> lines.log2_depth);
}

}  // namespace jaxkern::pointwise

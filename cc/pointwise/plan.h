// How a sweep spreads its elements over threads.
//
// Rows are joined into lines whose length is a multiple of every vector's. So at any width vectors
// are aligned, and a thread that walks down the lines meets the same columns in each: it reads its
// biases once, and sums their gradients in registers. A warp takes a strip of adjacent vectors,
// and a team of `depth` warps takes turns at the lines of one strip in one band.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/divisor.h"

namespace jaxkern::pointwise {

inline constexpr int kSweepWarps = 8;
// A thread's lines where it sums them. Then the partial sums add about 1% to the traffic.
inline constexpr int kSummingSteps = 16;
// So that a line, and the elements under one in an array twice as wide, count in 32 bits.
inline constexpr int64_t kTooWideToSweep = 1 << 26;

// The rows of a group share their biases and weights.
struct Shape {
  int64_t groups, rows_per_group;
  int width;

  JK_HOST_DEVICE int64_t group_size() const { return rows_per_group * width; }
  int64_t rows() const { return groups * rows_per_group; }
};

Shape checked_shape(int64_t groups, int64_t rows_per_group, int64_t width);

// What follows from the shape alone. That includes the order of every sum.
struct Lines {
  int length, rows;  // Of each.
  int64_t whole;     // In a group.
  int rest;          // Elements of the group's last line, if that is not whole.
  int log2_depth, steps;
  int64_t bands;

  Lines() = default;
  Lines(Shape shape, int max_steps);

  JK_HOST_DEVICE int longest() const { return whole > 0 ? length : rest; }
};

struct Plan {
  Shape shape;
  Lines lines;
  Divisor width, strips, bands;
  unsigned blocks;

  Plan() = default;
  Plan(Shape shape, int strip_length, int max_steps);
};

}  // namespace jaxkern::pointwise

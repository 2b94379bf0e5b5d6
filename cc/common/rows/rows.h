// What a handler knows of the row engine, on which the norms, softmaxes and cross entropy run.
#pragma once

#include <cstddef>

#include "common/rows/broadcast.h"
#include "common/runtime.h"

namespace jaxkern::rowwise {

inline constexpr int kMaxWidth = 1 << 30;

// A row-major array. The rows of one group share their weights.
struct Shape {
  int64_t groups;
  int64_t rows_per_group;
  int width;

  JK_HOST_DEVICE int64_t rows() const { return groups * rows_per_group; }
  bool is_aligned() const { return width % 8 == 0; }  // To 16 bytes, if elements have two.
};

// Throws std::invalid_argument for sizes that the kernels do not cover.
Shape checked_shape(int64_t groups, int64_t rows_per_group, int64_t width);

// Where a launch runs, and its scratch memory, which needs no initial contents.
struct Context {
  cudaStream_t stream;
  void* workspace;
};

size_t workspace_bytes(Shape shape);
size_t norm_backward_workspace_bytes(Shape shape, int wide_bytes);

}  // namespace jaxkern::rowwise

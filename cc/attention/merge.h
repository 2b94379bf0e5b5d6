// Merges the results of attention over two sets of keys into the result over both.
#pragma once

#include <cstdint>

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern::attention {

// Columns are counted in 32 bits.
inline constexpr int64_t kTooWideToMerge = 1 << 30;

// A result of attention, or the gradient of one. Both arrays are dense.
struct Attended {
  void* out;   // [rows, width]
  float* lse;  // [rows]
};

struct Merge {
  ElementType type;  // Of every `out`, and of at most 32 bits.
  int64_t rows;
  int width;
  Attended a, b;
};

void launch_merge_forward(const Merge& merge, Attended merged, cudaStream_t stream);

// `merged_grad` may lack an LSE, which then counts as zero.
void launch_merge_backward(const Merge& merge, Attended merged_grad, Attended a_grad,
                           Attended b_grad, cudaStream_t stream);

}  // namespace jaxkern::attention

// What a mixture of experts needs around its GEMMs. An assignment is one token's choice of one
// expert, and has the number token * choices + choice, counted through all entries.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/element.h"

namespace jaxkern::moe {

inline constexpr int kMaxExperts = 2048;

// A stable sort of each entry's assignments by expert. Those of no expert come last.
struct Sort {
  int entries, assignments, choices, expert_count;  // The assignments are those of one entry.
  const int* experts;                               // [entries, assignments]
  int* sizes;                                       // [entries, expert_count]
  int *order, *tokens;  // [entries, assignments]: the assignment in each place, and its token.
};

size_t sort_workspace_bytes(int64_t entries, int64_t assignments, int64_t experts);
void launch_sort(const Sort& sort, void* workspace, cudaStream_t stream);

// out[token] = the sum of weight * row over its assignments, in their order and in float32. An
// assignment whose expert is negative has a row of zeros, which is not read.
struct Combine {
  int tokens, choices, width;  // The width is a multiple of 8.
  Array rows, out;
  const int* experts;
  const float* weights;  // Or ones.
};

void launch_combine(const Combine& combine, cudaStream_t stream);

}  // namespace jaxkern::moe

// activation(x @ weight + bias) for few tokens, which reads an int8 weight once and writes no copy.
#pragma once

#include <cstddef>

#include "common/activation.h"
#include "quantization/quantization.h"

namespace jaxkern::gemm::weight_only {

using quantization::WeightShape;

// Each entry is a GEMM of its own. All arrays are dense, and of at most 32 bits.
struct Gemm {
  int entries;
  int tokens;
  WeightShape shape;
  Array x;               // [entries, tokens, rows]
  const int8_t* values;  // [entries or 1, rows, columns]
  const float* scales;   // [entries or 1, groups, columns]
  Array bias;            // [entries or 1, columns], or none.
  Array out;             // [entries, tokens, columns], of x's type or float32.
  // Elements from one entry to the next: 0 where all share the array.
  int64_t values_stride, scales_stride, bias_stride;
  Activation activation;
};

// Any workspace will do. On a GPU without clusters, it limits how many blocks share a sum: each
// needs a float32 copy of `out`.
void launch_gemm(const Gemm& problem, void* workspace, size_t workspace_bytes, cudaStream_t stream);

}  // namespace jaxkern::gemm::weight_only

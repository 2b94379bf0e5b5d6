// activation(x @ weight + bias) for few tokens. It reads the weight once, and writes no copy of
// one that is quantized.
#pragma once

#include <cstddef>

#include "common/activation.h"
#include "gemm/gemm.h"
#include "quantization/quantization.h"

namespace jaxkern::gemm::weight_only {

using quantization::code_offset;
using quantization::Format;
using quantization::is_packed;
using quantization::kRunRows;
using quantization::kRunWords;
using quantization::WeightShape;

// Each entry is a GEMM of its own. All arrays are dense, and of at most 32 bits.
struct Gemm {
  int entries;
  int tokens;
  WeightShape shape;
  Array x;  // [entries, tokens, rows]
  quantization::Leaves leaves;
  Array bias;           // [entries or 1, columns], or none.
  int64_t bias_stride;  // Elements from one entry to the next: 0 where all share the bias.
  Array out;            // [entries, tokens, columns], of x's type or float32.
  Activation activation;
  // With sizes, there is one entry, and each group of its tokens has a matrix and a bias. Rows past
  // the last group are zero, and all are NaN if the sizes do not fit.
  Groups groups;
  const int* out_rows;  // With groups, where each row of `out` goes. Or null.

  // A gate takes two parts of the weight, its own and up's, with `columns` each.
  int columns;
  bool is_gated;
  int first_columns[2];
  const void* up_bias;
};

// Any workspace will do. On a GPU without clusters, it limits how many blocks share a sum: each
// needs a float32 copy of `out`.
void launch_gemm(const Gemm& problem, void* workspace, size_t workspace_bytes, cudaStream_t stream);

}  // namespace jaxkern::gemm::weight_only

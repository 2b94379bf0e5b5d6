// GEMMs over groups of rows, with an epilogue. A dense GEMM has one group.
//
// Every row of every array starts at a multiple of 16 bytes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/activation.h"
#include "common/element.h"

namespace jaxkern::gemm {

// How the row-major operands meet.
enum class Layout {
  kNN,  // out[rows of g] = a[rows of g] @ b[g]
  kNT,  // out[rows of g] = a[rows of g] @ b[g].T
  kTN,  // out[g] = a[rows of g].T @ b[rows of g], so the groups split K: a weight's gradient.
};

// The columns that have one partial sum or one maximum in an epilogue's results, on every GPU.
inline constexpr int kSegmentColumns = 128;

// One matrix or, for a gated layer, the gate's and then up's.
struct Matrices {
  void* parts[2] = {};
  int row_stride = 0;

  JK_HOST_DEVICE bool is_pair() const { return parts[1] != nullptr; }

  template <class T>
  JK_HOST_DEVICE T* at(int part, int64_t row, int column) const {
    return static_cast<T*>(parts[part]) + row * row_stride + column;
  }
};

// Of a pair, kNN multiplies `a` by both of `b`, and kNT sums the two parts' products.
struct Operand : Matrices {
  const int* row_indices = nullptr;  // If given, the GEMM's row i is this row. Not for a pair.
};

// Entries come from vmap. Each has its own rows, which its groups take one after another.
struct Groups {
  int entries = 1, count = 1;
  int rows;                    // Of each entry.
  const int* sizes = nullptr;  // [entries, count]. Without them, one group has all rows.
  bool share_weights = false;  // Whether the entries do.
  bool clears_rest = false;    // Whether rows of no group get zeros, or NaN beside bad sizes.

  JK_HOST_DEVICE int matrices() const { return share_weights ? count : entries * count; }
};

struct Problem {
  Layout layout;
  ElementType type;
  bool highest_precision = false;
  Groups groups;
  int m = 0, n, k = 0;  // The rows of the groups stand for m or, under kTN, for k.
  Operand a, b;
};

// The epilogues. In each, `row_indices` scatter or gather some arrays' rows, as in Operand.

// out = product + bias.
struct Store {
  Matrices out;
  bool is_float32 = false;
  Matrices bias;  // In float32, a row for each matrix of b.
  const int* row_indices = nullptr;
};

// preactivation = product + bias, rounded, and out = activation(preactivation).
struct Activate {
  Activation activation;
  bool is_gated;
  Matrices out, bias;
  Matrices preactivation;  // Optional. Only its rows are scattered.
  const int* row_indices = nullptr;
};

// The product is the gradient of Activate's `out`, before each row's factor.
struct ActivationGrad {
  Activation activation;
  Matrices preactivation, preactivation_grad;
  Matrices activated;              // Activate's `out` again, times the factor.
  const float* factors = nullptr;  // Optional, like their gradient: [rows, segments] partial sums.
  float* factors_grad = nullptr;
  int segments = 0;
  const int* row_indices = nullptr;  // For the preactivation, the factors and their gradient.
};

// What a softmax needs of logit = softcap(product + bias) * scale. Statistics are [rows, segments].
struct Logits {
  Matrices bias;  // As in Store, but padded to whole segments.
  float softcap = 0, scale = 1;
  const int* labels;
  float* label_logits;
  float *maxima, *sums;  // The latter of exp(offset), where offset = logit - maximum.
  // Optional: the sums of exp(offset) * offset; of the offsets above -inf, and their number.
  float *moments = nullptr, *offset_sums = nullptr, *counts = nullptr;
  Matrices offsets;  // Optional, and padded to 8 columns. 16 bits are always float16.
};

struct Launch {
  void* workspace;
  cudaStream_t stream;
};

size_t workspace_bytes(int64_t entries, int64_t groups);

void launch_gemm(const Problem& problem, const Store& epilogue, Launch where);
void launch_gemm(const Problem& problem, const Activate& epilogue, Launch where);        // kNN.
void launch_gemm(const Problem& problem, const ActivationGrad& epilogue, Launch where);  // kNT.
void launch_gemm(const Problem& problem, const Logits& epilogue, Launch where);          // kNT.

}  // namespace jaxkern::gemm

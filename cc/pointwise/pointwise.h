// The launchers of the pointwise kernels. Every array has 16 or 32 bits, and types may be mixed.
#pragma once

#include "common/activation.h"
#include "common/axis_map.h"
#include "common/column_sums.h"
#include "common/element.h"
#include "common/rotation.h"
#include "common/runtime.h"
#include "pointwise/plan.h"

namespace jaxkern::pointwise {

// Rows in an array: all of it, or one half of each of its rows. An absent input reads as zeros.
struct Rows {
  Array array;
  int pitch = 0;
  int origin = 0;          // Of the first row.
  int64_t step_bytes = 0;  // Between the lines of a thread. The launcher sets it.
};

// A row for each group of a `Shape`, such as a bias. An absent one reads as zeros.
struct Weight {
  Rows rows;
  AxisMap<uint32_t> row_of_group;
};

// Where a backward pass leaves the sums of its results over the rows of each group, if anywhere.
struct Sums {
  Array totals;                // [groups, results, width]
  float* workspace = nullptr;  // `column_sums_workspace_bytes` for each result.
};

// Each band of each group leaves one line: this many rows for a group and result.
inline int64_t partial_rows(Shape shape) {
  const Lines lines(shape, kSummingSteps);
  return lines.bands * (lines.longest() / shape.width);
}

inline size_t column_sums_workspace_bytes(Shape shape) {
  return shape.groups * ColumnSums::rows_with_scratch(partial_rows(shape)) * shape.width *
         sizeof(float);
}

struct BiasActivation {
  Shape shape;
  Activation activation;
  Rows x;
  Weight bias;
};

void launch_forward(const BiasActivation& operands, Rows out, cudaStream_t stream);
void launch_backward(const BiasActivation& operands, Rows out_grad, Rows x_grad, Sums bias_grad,
                     cudaStream_t stream);

template <class Part>
struct GateAndUp {
  Part gate, up;
};

struct GatedActivation {
  Shape shape;
  Activation activation;
  GateAndUp<Rows> x;
  GateAndUp<Weight> bias;
};

void launch_forward(const GatedActivation& operands, Rows out, cudaStream_t stream);
void launch_backward(const GatedActivation& operands, Rows out_grad, GateAndUp<Rows> x_grad,
                     Sums bias_grad, cudaStream_t stream);

struct ResidualAddBias {
  Shape shape;
  int64_t shards;
  bool divides_attention;
  Rows hidden, residual, attention;
  Weight attention_bias, bias;
};

void launch_forward(const ResidualAddBias& operands, Rows out, cudaStream_t stream);

// An array and its weight, which is one of two kinds.
struct Weighted {
  Rows x;
  Weight per_feature;
  Array per_token;
};

struct ResidualMix {
  Shape shape;
  Weighted residual, mlp;
};

void launch_forward(const ResidualMix& operands, Rows out, cudaStream_t stream);

// The rope kernel holds up to 8 heads of 16 bits in 64 KiB of shared memory.
inline constexpr int kMaxRopeHeadSize = 4096, kMaxPositionAxes = 128;

struct Rope {
  int64_t tokens;
  int heads, head_size;
  Array x;    // [tokens, heads, head_size]
  void* out;  // Like x.
  Rotation rotation;
  int rotary_start;       // The feature from which the rotation counts.
  bool is_inverse;        // Which is the backward pass.
  Array positions;        // int32, float32 or float64.
  int position_axes = 1;  // Of each token.
  const int* pair_axes;   // Which of those each pair takes, or null for the first.
  // Where a token's positions and frequencies start.
  AxisMap<uint64_t> position_of_token, frequencies_of_token;
};

void launch(const Rope& rope, cudaStream_t stream);

// A packed projection's three arrays. Each group of its heads has queries, then keys, then values.
struct Unpacked {
  int query_heads, key_heads;  // In one group.
  void *query, *key, *value;
};

// The values are not rotated. `parts` stand in for whichever of `rope.x.data` and `rope.out` is
// null.
void launch(const Rope& rope, const Unpacked& parts, cudaStream_t stream);

}  // namespace jaxkern::pointwise

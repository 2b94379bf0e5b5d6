// The norms and softmaxes: parameter structs, and launchers that take them.
#pragma once

#include "common/rows/rows.h"

namespace jaxkern::rowwise {

size_t strided_workspace_bytes(Shape shape, int64_t inner);

struct NormOptions {
  bool centers;  // Layer norm subtracts the mean, and RMS norm does not.
  double epsilon;
};

struct NormForward : NormOptions {
  Array x, residual;
  Broadcast scale, bias, input_bias;  // Their rows are groups.
  Array out, total, mean, variance;
};

struct NormBackward : NormOptions {
  Array x;  // What was normalized.
  Broadcast scale;
  Array mean, variance;
  Array out_grad, total_grad, mean_grad, variance_grad;
  Array x_grad, residual_grad;
  Array scale_grad, bias_grad, input_bias_grad;  // A row for each group.
};

// How attention's scores are scaled, and which of them a query sees. The default changes nothing.
struct Band {
  double scale = 1;
  Broadcast scales;  // In place of `scale`.
  int64_t query_offset = 0;
  Broadcast query_offsets;  // In place of `query_offset`.
  int64_t queries = 0;      // The length of the rows' last axis; 0 where rows are not queries.
  int64_t left = kUnbounded, right = kUnbounded;

  static constexpr int64_t kUnbounded = int64_t{1} << 40;
};

// What both passes of a softmax are given.
struct Logits {
  bool log;  // Takes a mask, but none of attention's options.
  Array x;
  Band band;
  Broadcast mask, bias, alibi_slopes;

  JK_HOST_DEVICE bool has_options() const { return band.queries > 0 || mask; }
};

struct SoftmaxForward : Logits {
  Array out;
};

struct SoftmaxBackward : Logits {
  Array out_grad;
  Array x_grad, logit_grad;  // The latter is the gradient before attention's scale.
};

// A softmax over the middle axis of [row, width, inner]. A mask's column stride is `inner`'s.
struct Strided {
  int64_t inner;
  int64_t mask_stride;  // Along the width.
};

void launch(const NormForward& params, Shape shape, Context context);
void launch(const NormBackward& params, Shape shape, Context context);
void launch(const SoftmaxForward& params, Shape shape, Context context);
void launch(const SoftmaxBackward& params, Shape shape, Context context);
void launch(const SoftmaxForward& params, Shape shape, Strided strided, Context context);
void launch(const SoftmaxBackward& params, Shape shape, Strided strided, Context context);

}  // namespace jaxkern::rowwise

// Cross entropy of rows of logits: its parameters and launchers.
#pragma once

#include "common/rows/rows.h"

namespace jaxkern::loss {

struct CrossEntropy {
  Array logits;
  const int* labels;
  int64_t ignore_index;
  float label_smoothing, z_loss;
  float softcap;  // 0 for none.
  float *loss, *maximum, *log_sum;
  // The classes above -inf, which share the smoothing. If the backward pass lacks it, all do.
  float* class_count;
  const float* loss_grad;  // With these two the forward pass gives the gradient as well,
  Array logits_grad;       // which may overwrite the logits.
};

void launch_forward(const CrossEntropy& params, rowwise::Shape shape, rowwise::Context context);
void launch_backward(const CrossEntropy& params, rowwise::Shape shape, rowwise::Context context);

}  // namespace jaxkern::loss

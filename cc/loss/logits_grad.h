// The gradient of logits that the LM head's epilogue left as offsets from their segment's maximum.
#pragma once

#include <cuda_runtime_api.h>

#include "common/element.h"

namespace jaxkern::loss {

// What makes a row's gradient, for any loss that is linear in the log-probabilities and entropy:
//
//   probability * (of_probability + of_log * log-probability) - of_any - is_label * of_label
//
// A row whose log_sum is NaN has no softmax, and gets of_probability throughout.
struct alignas(16) RowTerms {
  float maximum, log_sum, label_logit;
  float of_probability, of_log, of_any, of_label;
  float padding;
};

struct LogitsGrad {
  int rows, width;  // The latter is a multiple of 8.
  int segment_columns;
  const void* offsets;  // In float16 if the gradient has 16 bits. It may be `grad` itself.
  const float* maxima;  // [rows, segments]
  const int* labels;    // Or -1.
  const RowTerms* terms;
  float inverse_cap;  // A logit times this is its soft cap's tanh. 0 without one.
  Array grad;
};

void launch_logits_grad(const LogitsGrad& params, cudaStream_t stream);

}  // namespace jaxkern::loss

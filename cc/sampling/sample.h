// Draws a token from each row of logits: what a handler knows of it.
#pragma once

#include <cstdint>

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern::sampling {

// A number that each row has for itself, or that all share.
template <class Number>
struct PerRow {
  const Number* data;
  int stride;

  JK_HOST_DEVICE Number operator[](int row) const { return data[row * stride]; }
};

struct Sample {
  Array logits;  // [rows, classes]
  int rows, classes;
  const uint32_t* keys;  // [rows, key_words]
  int key_words;
  PerRow<float> temperature, top_p, min_p;
  PerRow<int> top_k;

  int* tokens;
  float* log_probs;
};

void launch_sample(const Sample& sample, cudaStream_t stream);

}  // namespace jaxkern::sampling

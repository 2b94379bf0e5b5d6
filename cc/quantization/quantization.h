// Weights as int8 values, with a float32 scale for each group of rows in a column.
#pragma once

#include <cstdint>

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern::quantization {

struct WeightShape {
  int rows;
  int columns;
  int group_size;  // At most `rows`. The last group may be shorter.

  JK_HOST_DEVICE int groups() const { return ceil_div(rows, group_size); }
  JK_HOST_DEVICE int64_t value_count() const { return int64_t{rows} * columns; }
  JK_HOST_DEVICE int64_t scale_count() const { return int64_t{groups()} * columns; }
};

// The two forms of some matrices. All arrays are dense.
struct Conversion {
  int64_t matrices;
  WeightShape shape;
  Array weight;    // [matrices, rows, columns], of at most 32 bits.
  int8_t* values;  // [matrices, rows, columns]
  float* scales;   // [matrices, groups, columns]
};

void launch_quantize(const Conversion& conversion, cudaStream_t stream);
void launch_dequantize(const Conversion& conversion, cudaStream_t stream);

}  // namespace jaxkern::quantization

// Weights as codes of 8 or 4 bits, with a scale for each group of rows in a column.
#pragma once

#include <bit>
#include <cstdint>

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern::quantization {

// A plain weight has numbers of 16 bits and no scales. Only Hopper's weight-only GEMM takes one.
enum class Format { kInt8, kFp8, kInt4, kMxfp4, kPlain };

// Codes of 8 bits are [rows, columns]. Those of 4 are packed, as [runs, columns, 4] words: word t
// has row 8j + 2t of its run in nibble j, and the next row in nibble j + 4.
inline constexpr int kRunRows = 32, kRunWords = 4;

JK_HOST_DEVICE constexpr bool is_packed(Format format) {
  return format == Format::kInt4 || format == Format::kMxfp4;
}

// In bytes. For packed codes, `row` must start a run.
JK_HOST_DEVICE constexpr int64_t code_offset(Format format, int columns, int row, int column) {
  if (!is_packed(format)) return int64_t{row} * columns + column;
  return (int64_t{row / kRunRows} * columns + column) * kRunWords * 4;
}

// mxfp4's scale is e8m0: 2^(exponent - 127), or NaN for 255.
JK_HOST_DEVICE float e8m0_scale(uint32_t exponent) {
  const float power = std::bit_cast<float>(exponent == 0 ? 1u << 22 : exponent << 23);
  return power * 0 + power;  // An infinity becomes NaN.
}

// Calls run<format>(), for any but the plain one.
template <class Run>
decltype(auto) with_format(Format format, Run run) {
  if (format == Format::kFp8) return run.template operator()<Format::kFp8>();
  if (format == Format::kInt4) return run.template operator()<Format::kInt4>();
  if (format == Format::kMxfp4) return run.template operator()<Format::kMxfp4>();
  return run.template operator()<Format::kInt8>();
}

struct WeightShape {
  int rows;
  int columns;
  int group_size;  // At most `rows`. The last group may be shorter.
  Format format;
  ElementType scale_type;  // Float32, or for int4 any floats. Unused for mxfp4.

  JK_HOST_DEVICE int groups() const { return ceil_div(rows, group_size); }
  JK_HOST_DEVICE int scale_bytes() const {
    return format == Format::kMxfp4 ? 1 : size_of(scale_type);
  }
  JK_HOST_DEVICE int64_t scale_count() const { return int64_t{groups()} * columns; }

  JK_HOST_DEVICE int64_t value_bytes() const {
    const int stored_rows = is_packed(format) ? ceil_div(rows, kRunRows) * kRunRows : rows;
    return code_offset(format, columns, stored_rows, 0);
  }
};

// One of a weight's arrays, for all matrices or shared by them.
struct Leaf {
  char* data;
  int64_t stride;  // Bytes from one matrix to the next.

  template <class T = char>
  JK_HOST_DEVICE T* of(int64_t matrix) const {
    return reinterpret_cast<T*>(data + matrix * stride);
  }
};

struct Leaves {
  Leaf values;
  Leaf scales;       // [groups, columns]
  Leaf zero_points;  // Likewise, in the low half of a byte. Only int4 has them.
};

// The two forms of some matrices. All arrays are dense.
struct Conversion {
  int64_t matrices;
  WeightShape shape;
  Array weight;  // [matrices, rows, columns], of at most 32 bits.
  Leaves leaves;
};

void launch_quantize(const Conversion& conversion, cudaStream_t stream);
void launch_dequantize(const Conversion& conversion, cudaStream_t stream);

}  // namespace jaxkern::quantization

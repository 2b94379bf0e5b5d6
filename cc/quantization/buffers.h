// Reads a quantized weight from a custom call.
#pragma once

#include "ffi/call.h"
#include "quantization/quantization.h"

namespace jaxkern::ffi {

// The size of an axis, counted from the end.
inline int size_along(const Call& call, const char* name, size_t axis) {
  const auto sizes = call.get(name).dimensions();
  require(sizes.size() >= axis, name, " has too few axes");
  return checked_size(sizes[sizes.size() - axis]);
}

// The leaves' dtypes tell it.
inline quantization::Format weight_format(const Call& call) {
  using enum quantization::Format;
  const DataType codes = call.get("values").element_type();
  if (codes == DataType::U32) return call.find("zero_points") ? kInt4 : kMxfp4;
  require(codes == DataType::S8 || codes == DataType::F8E4M3FN,
          "values must be int8, float8_e4m3fn or uint32");
  return codes == DataType::S8 ? kInt8 : kFp8;
}

// Without the attribute, the groups are equal.
inline quantization::WeightShape weight_shape(const Call& call, int rows) {
  require(!call.has_float64(), "no buffer may be float64");
  const int groups = size_along(call, "scales", 2);
  const int64_t group_size = call.attribute_or<int64_t>("group_size", rows / groups);
  const quantization::Format format = weight_format(call);
  const int64_t scales = call.get("scales").element_count();
  return {rows, size_along(call, "scales", 1), checked_size(std::min<int64_t>(group_size, rows)),
          format,
          format == quantization::Format::kInt4 ? call.floats("scales", scales).type
                                                : ElementType::kFloat32};
}

// Each holds one matrix or all.
inline quantization::Leaves weight_leaves(const Call& call, const quantization::WeightShape& shape,
                                          int64_t matrices) {
  using enum quantization::Format;
  const auto leaf = [&](const char* name, DataType type, int64_t elements) {
    const int64_t bytes = elements * xla::ffi::ByteWidth(type);
    const bool is_shared = int64_t(call.get(name).element_count()) == elements;
    void* data = call.data(name, type, is_shared ? elements : matrices * elements);
    return quantization::Leaf{static_cast<char*>(data), is_shared ? 0 : bytes};
  };
  const DataType codes = call.get("values").element_type();
  const DataType scales = shape.format == kInt4    ? call.get("scales").element_type()
                          : shape.format == kMxfp4 ? DataType::U8
                                                   : DataType::F32;
  return {leaf("values", codes, shape.value_bytes() / xla::ffi::ByteWidth(codes)),
          leaf("scales", scales, shape.scale_count()),
          shape.format == kInt4 ? leaf("zero_points", DataType::U8, shape.scale_count())
                                : quantization::Leaf{}};
}

}  // namespace jaxkern::ffi

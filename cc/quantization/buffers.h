// Reads the shape of a quantized weight from a custom call.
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

// Without the attribute, the groups are equal.
inline quantization::WeightShape weight_shape(const Call& call) {
  require(!call.has_float64(), "no buffer may be float64");
  const int rows = size_along(call, "values", 2), groups = size_along(call, "scales", 2);
  const int64_t group_size = call.attribute_or<int64_t>("group_size", rows / groups);
  return {rows, size_along(call, "values", 1), checked_size(std::min<int64_t>(group_size, rows))};
}

}  // namespace jaxkern::ffi

// The types that a kernel is compiled for.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/vector.cuh"

namespace jaxkern::rowwise {

// Arithmetic in Real, on vectors of kElements. All streamed arrays hold `Only`; if that is void,
// each holds any type up to Real's size, which is told at run time.
template <class RealType, int kElements, class Only = void>
struct Format {
  using Real = RealType;
  static constexpr int kLength = kElements;
  static constexpr int kWidestBytes = std::is_void_v<Only> ? sizeof(Real) : 2;
  using Values = Vector<Real, kLength>;

  // Calls run<T>() for the type of a streamed array.
  template <class Run>
  static JK_DEVICE void with_type(ElementType type, Run run) {
    if constexpr (std::is_void_v<Only>) {
      with_floating_type<kWidestBytes>(type, run);
    } else {
      run.template operator()<Only>();
    }
  }
};

// Absent arrays do not count.
using Arrays = std::initializer_list<Array>;

inline bool has_float64(Arrays arrays) {
  return std::ranges::any_of(arrays, [](Array a) { return a && a.type == ElementType::kFloat64; });
}

// Calls run(format) with the float format in which the widest array moves 16 bytes at a time.
template <class Run>
auto with_float_format(Arrays streamed, Run run) {
  const auto all_are = [&](ElementType type) {
    return std::ranges::all_of(streamed, [=](Array a) { return !a || a.type == type; });
  };
  if (all_are(ElementType::kBfloat16)) return run(Format<float, 8, bfloat16>());
  if (all_are(ElementType::kFloat16)) return run(Format<float, 8, float16>());
  return run(Format<float, 4>());
}

// The same, or double if any streamed or other array is.
template <class Run>
auto with_format(Arrays streamed, Arrays others, Run run) {
  if (has_float64(streamed) || has_float64(others)) return run(Format<double, 4>());
  return with_float_format(streamed, run);
}

}  // namespace jaxkern::rowwise

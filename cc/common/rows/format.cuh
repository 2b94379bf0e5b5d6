// The types that a kernel is compiled for.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/vector.cuh"

namespace jaxkern::rowwise {

// Arithmetic in Real, on vectors of kElements. All streamed arrays hold `Only`; if that is void,
// each holds any type up to Real's size, which is told at run time. A plain format is for rows that
// consist of whole vectors and are read whole, so its kernels test for no edges.
template <class RealType, int kElements, class Only = void, bool kPlain = false>
struct Format {
  using Real = RealType;
  static constexpr int kLength = kElements;
  static constexpr int kWidestBytes = std::is_void_v<Only> ? sizeof(Real) : 2;
  static constexpr bool kIsPlain = kPlain;
  // Only 16-bit rows have so many elements for each byte that their edge tests cost time.
  static constexpr bool kPaysForEdges = kWidestBytes == 2 && !kPlain;
  using Plain = Format<Real, kElements, Only, true>;
  using Scalar = Format<Real, 1, Only>;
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

inline bool all_are(Arrays arrays, ElementType type) {
  return std::ranges::all_of(arrays, [=](Array a) { return !a || a.type == type; });
}

// Calls run(format) with the float format in which the widest array moves 16 bytes at a time.
template <class Run>
auto with_float_format(Arrays streamed, Run run) {
  if (all_are(streamed, ElementType::kBfloat16)) return run(Format<float, 8, bfloat16>());
  if (all_are(streamed, ElementType::kFloat16)) return run(Format<float, 8, float16>());
  return run(Format<float, 4>());
}

// The same, or double if any streamed or other array is; and plain if the rows allow and it pays.
template <class Run>
auto with_format(Arrays streamed, Arrays others, bool is_plain, Run run) {
  if (has_float64(streamed) || has_float64(others)) return run(Format<double, 4>());
  return with_float_format(streamed, [&]<class F>(F format) {
    if constexpr (F::kPaysForEdges) {
      if (is_plain) return run(typename F::Plain());
    }
    return run(format);
  });
}

}  // namespace jaxkern::rowwise

// Index arithmetic that compiles for the host too, so that it can be tested without a GPU.
#pragma once

#ifdef __CUDACC__
#define JK_HOST_DEVICE __host__ __device__ __forceinline__
#define JK_DEVICE __device__ __forceinline__
#else
#define JK_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define JK_NO_UNROLL _Pragma("unroll 1")
#else
#define JK_NO_UNROLL
#endif

namespace jaxkern {

inline constexpr int kWarpSize = 32;

template <class Int, class Step>
JK_HOST_DEVICE constexpr Int ceil_div(Int count, Step step) {
  return (count + step - 1) / step;
}

template <class Int, class Step>
JK_HOST_DEVICE constexpr Int round_up(Int count, Step step) {
  return ceil_div(count, step) * step;
}

// The integers from `begin` up to, but without, `end`.
struct Range {
  int begin;
  int end;

  JK_HOST_DEVICE constexpr int size() const { return end - begin; }
  JK_HOST_DEVICE constexpr bool contains(int index) const { return begin <= index && index < end; }
  JK_HOST_DEVICE constexpr Range relative_to(int origin) const {
    return {begin - origin, end - origin};
  }
};

}  // namespace jaxkern

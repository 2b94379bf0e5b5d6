// Asynchronous GEMMs of one warpgroup: 64 rows, a Fragment in each of its four warps.
//
// A GEMM runs from its start until a finish() that covers it. In between, its result and any
// operand in registers belong to the tensor cores. GEMMs finish in the order of their starts.
#pragma once

#include "sm90/tile.cuh"
#include "sm90/wgmma_instructions.cuh"

namespace jaxkern::sm90 {

inline constexpr int kWarpgroupRows = 64;

// Keeps the compiler from moving any use of these registers across this point.
template <int kColumns>
JK_DEVICE void pin(Fragment<kColumns>& fragment) {
  fragment.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)); });
}

template <class T, int kColumns>
JK_DEVICE void pin(PackedFragment<T, kColumns>& fragment) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(fragment.pairs[i]));
}

namespace detail {

template <int kColumns, class T, bool kRowsOfA, int kBytesOfA, class B>
JK_DEVICE void issue(Fragment<kColumns>& d, SharedOperand<T, kRowsOfA, kBytesOfA> a, B b, int k,
                     bool adds) {
  static_assert(std::is_same_v<T, typename B::Element>);
  Wgmma<T, kColumns>::template issue<kRowsOfA, B::kSumsRows>(d.values, a.descriptor(k),
                                                             b.descriptor(k), adds);
}

template <int kColumns, class T, int kK, class B>
JK_DEVICE void issue(Fragment<kColumns>& d, const PackedFragment<T, kK>& a, B b, int k, bool adds) {
  static_assert(std::is_same_v<T, typename B::Element>);
  Wgmma<T, kColumns>::template issue<B::kSumsRows>(d.values, a.pairs + k / 4, b.descriptor(k),
                                                   adds);
}

template <int kK, int kColumns, class A, class B>
JK_DEVICE void start(Fragment<kColumns>& d, A&& a, B b, bool adds) {
  if constexpr (requires { pin(a); }) pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < kK; k += 16) issue(d, a, b, k, adds || k > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

}  // namespace detail

// Starts d = a * b, with a K dimension of kK. `a` is a SharedOperand or a PackedFragment.
template <int kK, int kColumns, class A, class B>
JK_DEVICE void start_gemm(Fragment<kColumns>& d, A&& a, B b) {
  detail::start<kK>(d, a, b, false);
}

// Starts d += a * b, or d = a * b unless `adds`.
template <int kK, int kColumns, class A, class B>
JK_DEVICE void start_accumulating_gemm(Fragment<kColumns>& d, A&& a, B b, bool adds = true) {
  pin(d);
  detail::start<kK>(d, a, b, adds);
}

// Waits for all GEMMs but the newest kStillRunning, after which `results` may be read.
template <int kStillRunning, class... Fragments>
JK_DEVICE void finish(Fragments&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
  (pin(results), ...);
}

}  // namespace jaxkern::sm90

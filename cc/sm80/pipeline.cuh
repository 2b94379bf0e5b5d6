// A loop whose steps read what all threads of the block have copied to shared memory.
#pragma once

#include "sm80/async_copy.cuh"

namespace jaxkern::sm80 {

// What a block may have on consumer cards, and so on every GPU; and on an A100.
inline constexpr int kLeastSharedBytes = 99 * 1024, kRoomySharedBytes = 163 * 1024;

template <class Shared, int kAvailable = kLeastSharedBytes>
JK_DEVICE Shared& dynamic_shared() {
  static_assert(sizeof(Shared) <= kAvailable);
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// Calls load(step, stage), and compute(step, stage) once those copies and all before them have
// landed. With two stages, a step's copies run beside the step before. There is at least one step.
template <int kStages, class Load, class Compute>
  requires(kStages <= 2)
JK_DEVICE void for_each_step(int steps, Load load, Compute compute) {
  if constexpr (kStages == 2) load(0, 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if constexpr (kStages == 1) {
      __syncthreads();
      load(step, 0);
    }
    wait_for_copies();
    __syncthreads();
    if (kStages == 2 && step + 1 < steps) load(step + 1, ~step & 1);
    compute(step, step & kStages - 1);
  }
}

// With more stages, they run beside several steps.
template <int kStages, class Load, class Compute>
  requires(kStages > 2)
JK_DEVICE void for_each_step(int steps, Load load, Compute compute) {
  constexpr int kAhead = kStages - 1;
#pragma unroll 1
  for (int step = -kAhead; step < steps; ++step) {
    if (step >= 0) {
      wait_for_groups<kAhead - 1>();
      __syncthreads();
    }
    if (const unsigned next = step + kAhead; next < steps) load(next, next % kStages);
    commit_copies();
    if (step >= 0) compute(step, unsigned(step) % kStages);
  }
}

// For steps of two halves with one buffer each, so that each is filled while the other is read.
// compute(step, midway) calls midway() between its halves.
template <class LoadFirst, class LoadSecond, class Compute>
JK_DEVICE void for_each_step_in_halves(int steps, LoadFirst load_first, LoadSecond load_second,
                                       Compute compute) {
  load_first(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies();
    __syncthreads();
    load_second(step);
    compute(step, [&] {
      wait_for_copies();
      __syncthreads();
      if (step + 1 < steps) load_first(step + 1);
    });
  }
}

}  // namespace jaxkern::sm80

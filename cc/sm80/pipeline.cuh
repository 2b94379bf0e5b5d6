// A loop whose steps read what all threads of the block have copied to shared memory.
#pragma once

#include "sm80/async_copy.cuh"

namespace jaxkern::sm80 {

inline constexpr int kMaxSharedBytes = 99 * 1024;  // What consumer cards allow a block.

template <class Shared>
JK_DEVICE Shared& dynamic_shared() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// Calls load(step, stage), and compute(step, stage) once those copies and all before them have
// landed. With two stages, a step's copies run beside the step before. There is at least one step.
template <int kStages, class Load, class Compute>
JK_DEVICE void for_each_step(int steps, Load load, Compute compute) {
  static_assert(kStages == 1 || kStages == 2);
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

}  // namespace jaxkern::sm80

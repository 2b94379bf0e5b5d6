// Copies from global to shared memory that take no registers and do not stall the thread.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace jaxkern::sm80 {

template <int kBytes>
JK_DEVICE void copy_async(void* target, const void* source) {
  const uint32_t address = __cvta_generic_to_shared(target);
  if constexpr (kBytes < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source),
                 "n"(kBytes)
                 : "memory");
  } else {
#pragma unroll
    for (int done = 0; done < kBytes; done += 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address + done),
                   "l"(static_cast<const char*>(source) + done)
                   : "memory");
    }
  }
}

// Sixteen bytes to a shared address: from `source` if it exists, or else zeros.
JK_DEVICE void copy_or_clear_async(uint32_t target, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(exists ? 16 : 0)
               : "memory");
}

// The same for 4 or 8 bytes.
template <int kBytes>
JK_DEVICE void copy_or_clear_part_async(uint32_t target, const void* source, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
               "n"(kBytes), "r"(exists ? kBytes : 0)
               : "memory");
}

// Sixteen bytes that are read once. They are the first to leave the L2 cache.
JK_DEVICE void stream_or_clear_async(uint32_t target, const void* source, bool exists) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
               "l"(source), "r"(exists ? 16 : 0), "l"(policy)
               : "memory");
}

// The same for bytes whose neighbours come next. Those reach the L2 cache in the same DRAM access.
JK_DEVICE void copy_or_clear_with_neighbours_async(uint32_t target, const void* source,
                                                   bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Closes a group: this thread's copies since the last one.
JK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
JK_DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

JK_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jaxkern::sm80

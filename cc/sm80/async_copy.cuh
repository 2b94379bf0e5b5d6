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

JK_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jaxkern::sm80

// The hash behind random bits, as jaxkern/_ops/common/hashing.py defines it.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace jaxkern {

inline constexpr uint32_t kHashStride = 0x9e3779b9u;

JK_DEVICE uint32_t mix(uint32_t word) {
  word = (word ^ word >> 16) * 0x85ebca6bu;
  word = (word ^ word >> 13) * 0xc2b2ae35u;
  return word ^ word >> 16;
}

}  // namespace jaxkern

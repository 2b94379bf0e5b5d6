// The activation functions as run-time values.
#pragma once

#include <cstdint>

#include "common/require.h"

namespace jaxkern {

// Exported programs hold these numbers, as the attribute `activation`, so none may change.
enum class Activation {
  kIdentity = 0,
  kRelu = 1,
  kGelu = 2,
  kGeluTanh = 3,
  kSilu = 4,
  kSigmoid = 5,
  kQuickGelu = 6,
  kRelu2 = 7,
  kClampedSwiglu = 8,  // Only as a gate.
};

inline Activation activation_from(int64_t code, bool is_gate = false) {
  const Activation last = is_gate ? Activation::kClampedSwiglu : Activation::kRelu2;
  require(code >= 0 && code <= int64_t(last), "no activation here has the code ", code);
  return Activation(code);
}

}  // namespace jaxkern

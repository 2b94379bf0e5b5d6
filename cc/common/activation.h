// The activation functions as run-time values.
#pragma once

#include <cstdint>

#include "common/require.h"

namespace jaxkern {

// Exported programs hold these numbers, as the attribute `activation`, so none may change.
enum class Activation { kIdentity = 0, kRelu = 1, kGelu = 2, kGeluTanh = 3, kSilu = 4 };

inline Activation activation_from(int64_t code) {
  require(code >= 0 && code <= int64_t(Activation::kSilu), "no activation has the code ", code);
  return Activation(code);
}

}  // namespace jaxkern

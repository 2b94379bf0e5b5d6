// The activation functions as run-time values.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace jaxkern {

// Exported programs hold these numbers, as the attribute `activation`, so none may change.
enum class Activation { kIdentity = 0, kRelu = 1, kGelu = 2, kGeluTanh = 3, kSilu = 4 };

inline Activation activation_from(int64_t code) {
  if (code < 0 || code > int64_t(Activation::kSilu)) {
    throw std::invalid_argument("no activation has the code " + std::to_string(code));
  }
  return Activation(code);
}

}  // namespace jaxkern

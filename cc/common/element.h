// Element types as run-time values.
#pragma once

#include "common/arithmetic.h"

namespace jaxkern {

enum class ElementType { kBfloat16, kFloat16, kFloat32, kFloat64, kBool, kInt32 };

JK_HOST_DEVICE constexpr int size_of(ElementType type) {
  if (type == ElementType::kBool) return 1;
  if (type == ElementType::kFloat64) return 8;
  return type == ElementType::kBfloat16 || type == ElementType::kFloat16 ? 2 : 4;
}

// Memory on the device, aligned to 16 bytes. An optional array that is absent has none.
struct Array {
  void* data = nullptr;
  ElementType type = ElementType::kBfloat16;

  JK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

}  // namespace jaxkern

// The driver's functions, looked up at run time so that the extension loads without a driver.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "common/runtime.h"

namespace jaxkern {

inline void* find_in_driver(const char* name) {
  constexpr int kOldestDriver = 12040;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kOldestDriver, cudaEnableDefault),
        "look up a function of the driver");
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name + "; update it");
  return function;
}

}  // namespace jaxkern

#define JK_DRIVER(NAME) reinterpret_cast<decltype(&NAME)>(::jaxkern::find_in_driver(#NAME))

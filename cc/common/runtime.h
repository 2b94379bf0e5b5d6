// The CUDA runtime as launchers use it. Failures are exceptions, which handlers hand to XLA.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace jaxkern {

enum class ElementType { kBfloat16, kFloat16 };

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch on this thread would report the error again.
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

inline int multiprocessor_count() {
  int device, count;
  check(cudaGetDevice(&device), "find the current device");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
        "count the multiprocessors");
  return count;
}

struct LaunchShape {
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes = 0;
};

template <class Params>
void launch(void (*kernel)(Params), LaunchShape shape, cudaStream_t stream, Params params) {
  const void* entry = reinterpret_cast<const void*>(kernel);
  if (shape.shared_bytes > 0) {
    // The limit belongs to a device, so it is set on every launch and not remembered.
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserve shared memory");
  }
  void* arguments[] = {&params};
  check(cudaLaunchKernel(entry, shape.blocks, shape.threads, arguments, shape.shared_bytes, stream),
        "launch the kernel");
}

}  // namespace jaxkern

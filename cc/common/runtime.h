// The CUDA runtime as launchers use it. Failures are exceptions, which handlers hand to XLA.
#pragma once

#include <cuda_runtime_api.h>

namespace jaxkern {

void check(cudaError_t status, const char* action);

// Of the current device.
int multiprocessor_count();
int max_shared_bytes();

// Both are false under JAXKERN_PORTABLE=1, which runs the older GPUs' paths anywhere.
bool has_clusters();
bool is_hopper();

struct LaunchShape {
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes = 0;  // A kernel that asks for any has no static shared memory.
  unsigned cluster_blocks = 1;
};

// How many blocks of this shape the device runs at once. 0 if not one cluster fits.
int resident_blocks(const void* kernel, LaunchShape shape);

void launch(const void* kernel, LaunchShape shape, cudaStream_t stream, void* params);

template <class Params>
void launch(void (*kernel)(Params), LaunchShape shape, cudaStream_t stream, Params params) {
  launch(reinterpret_cast<const void*>(kernel), shape, stream, &params);
}

}  // namespace jaxkern

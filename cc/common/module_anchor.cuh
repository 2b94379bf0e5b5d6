// The build includes this ahead of every .cu file, so that load_kernels() can find its module.
#pragma once

#include "common/modules.h"

namespace jaxkern {
namespace {

__global__ void anchor() {}

constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};

[[maybe_unused]] const bool is_registered =
    register_module(reinterpret_cast<const void*>(anchor), JAXKERN_FAMILY,
                    /*needs_hopper=*/kArchitectures[0] == 900);

}  // namespace
}  // namespace jaxkern

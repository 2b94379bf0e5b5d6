// The kernels of each architecture, which are compiled apart.
#pragma once

#include "gemm/gemm.h"

namespace jaxkern::gemm {

namespace hopper {
template <Layout kLayout, class Options>
void launch_kernel(const Problem& problem, const Options& options, Launch where);
}

namespace portable {
template <Layout kLayout, class Options>
void launch_kernel(const Problem& problem, const Options& options, Launch where);
}

}  // namespace jaxkern::gemm

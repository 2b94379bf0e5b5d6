#include "gemm/gemm.h"

#include "common/runtime.h"
#include "gemm/kernels.h"

namespace jaxkern::gemm {
namespace {

template <Layout kLayout, class Options>
void launch_for_device(const Problem& problem, const Options& options, Launch where) {
  if (size_of(problem.type) == 2 && is_hopper()) {
    hopper::launch_kernel<kLayout>(problem, options, where);
  } else {
    portable::launch_kernel<kLayout>(problem, options, where);
  }
}

}  // namespace

void launch_gemm(const Problem& problem, const Store& epilogue, Launch where) {
  if (problem.layout == Layout::kNN) launch_for_device<Layout::kNN>(problem, epilogue, where);
  if (problem.layout == Layout::kNT) launch_for_device<Layout::kNT>(problem, epilogue, where);
  if (problem.layout == Layout::kTN) launch_for_device<Layout::kTN>(problem, epilogue, where);
}

void launch_gemm(const Problem& problem, const Activate& epilogue, Launch where) {
  launch_for_device<Layout::kNN>(problem, epilogue, where);
}

void launch_gemm(const Problem& problem, const ActivationGrad& epilogue, Launch where) {
  const Groups& groups = problem.groups;
  if (epilogue.factors_grad) {  // Rows of no group have no tile.
    const size_t count = size_t(groups.entries) * groups.rows * epilogue.segments;
    check(cudaMemsetAsync(epilogue.factors_grad, 0, count * sizeof(float), where.stream),
          "clear the factors' gradient");
  }
  launch_for_device<Layout::kNT>(problem, epilogue, where);
}

void launch_gemm(const Problem& problem, const Logits& epilogue, Launch where) {
  launch_for_device<Layout::kNT>(problem, epilogue, where);
}

}  // namespace jaxkern::gemm

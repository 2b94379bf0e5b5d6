#include "gemm/epilogue/activate.cuh"
#include "gemm/epilogue/activation_grad.cuh"
#include "gemm/epilogue/logits.cuh"
#include "gemm/mainloop_sm90.cuh"

namespace jaxkern::gemm::hopper {

template void launch_kernel<Layout::kNN>(const Problem&, const Activate&, Launch);
template void launch_kernel<Layout::kNT>(const Problem&, const ActivationGrad&, Launch);
template void launch_kernel<Layout::kNT>(const Problem&, const Logits&, Launch);

}  // namespace jaxkern::gemm::hopper

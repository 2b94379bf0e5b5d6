#include "gemm/epilogue/store.cuh"
#include "gemm/mainloop_sm90.cuh"

namespace jaxkern::gemm::hopper {

template void launch_kernel<Layout::kNN>(const Problem&, const Store&, Launch);
template void launch_kernel<Layout::kNT>(const Problem&, const Store&, Launch);
template void launch_kernel<Layout::kTN>(const Problem&, const Store&, Launch);

}  // namespace jaxkern::gemm::hopper

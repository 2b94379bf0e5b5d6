// One half of the portable backward pass, in a file of its own so that both compile at once.
#include "attention/backward/backward_kernel_sm80.cuh"

namespace jaxkern::attention {

void query_grad_sm80(const Pass& pass, const Gradients& gradients) {
  portable_backward::launch_one_of_two_passes<Rows::kQueries>(pass, gradients);
}

}  // namespace jaxkern::attention

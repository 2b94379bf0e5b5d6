// The backward pass as a whole: prepare, the main kernel for the head size, convert.
#include "attention/backward_kernel_sm90.cuh"

namespace jaxkern::attention {
namespace {

template <class T, int kHead>
struct Tiling {
  using Element = T;
  static constexpr int kHeadSize = kHead;  // Narrower heads are padded with zeros.
  static constexpr int kStages = kHead <= 128 ? 3 : 2;
};

template <class T>
void launch_main(const Problem& problem, const Gradients& gradients,
                 const backward::Workspace& workspace, cudaStream_t stream) {
  const auto run = [&]<class Config>(Config) {
    backward::launch_kernel<Config>(problem, gradients, workspace, stream);
  };
  const int size = problem.sizes.widest_head();
  if (size <= 64) return run(Tiling<T, 64>());
  if (size <= 96) return run(Tiling<T, 96>());
  if (size <= 128) return run(Tiling<T, 128>());
  return run(Tiling<T, 256>());
}

}  // namespace

void launch_backward(const Problem& problem, const Gradients& gradients, void* memory,
                     cudaStream_t stream) {
  const backward::Workspace workspace(problem.sizes, memory);
  with_floating_type<2>(problem.type, [&]<class T>() {
    backward::launch_prepare<T>(problem, gradients, workspace, stream);
    launch_main<T>(problem, gradients, workspace, stream);
    backward::launch_convert<T>(problem, gradients, workspace, stream);
  });
}

}  // namespace jaxkern::attention

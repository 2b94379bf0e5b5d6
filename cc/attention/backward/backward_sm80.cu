// Picks the tiles of the portable backward pass in a single kernel.
#include "attention/backward/backward_kernel_sm80.cuh"

namespace jaxkern::attention {
namespace {

template <class T, int kHead, bool kIsRoomy, bool kLacksOptions>
struct SinglePass {
  using Math = sm80::Native<T>;
  static constexpr int kHeadSize = kHead;
  static constexpr int kSharedBytes = kIsRoomy ? sm80::kRoomySharedBytes : sm80::kLeastSharedBytes;
  static constexpr PortableShape kShape = single_pass_shape(kHead, kIsRoomy);
  static constexpr bool kIsSinglePass = true, kIsPlain = kLacksOptions;
};

template <class T, int kHeadSize, bool kIsPlain>
void launch_tier(const Pass& pass, const Gradients& gradients) {
  using portable_backward::launch_kernel;
  if (max_shared_bytes() >= sm80::kRoomySharedBytes) {
    return launch_kernel<SinglePass<T, kHeadSize, true, kIsPlain>>(pass, gradients);
  }
  launch_kernel<SinglePass<T, kHeadSize, false, kIsPlain>>(pass, gradients);
}

template <class T, int kHeadSize>
void launch_for(const Pass& pass, const Gradients& gradients) {
  if (pass.problem.is_plain()) return launch_tier<T, kHeadSize, true>(pass, gradients);
  launch_tier<T, kHeadSize, false>(pass, gradients);
}

}  // namespace

void backward_sm80(const Pass& pass, const Gradients& gradients) {
  const bool is_narrow = pass.problem.sizes.widest_head() <= 64;
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    (is_narrow ? launch_for<T, 64> : launch_for<T, 128>)(pass, gradients);
  });
}

}  // namespace jaxkern::attention

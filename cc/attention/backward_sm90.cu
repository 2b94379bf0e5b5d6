// Picks the backward kernel for the head size.
#include "attention/backward_kernel_sm90.cuh"

namespace jaxkern::attention {
namespace {

template <class T, int kHead, bool kGeneral = false>
struct Shape {
  using Element = T;
  static constexpr int kHeadSize = kHead;  // Narrower heads are padded with zeros.
  static constexpr int kStages = kHead <= 128 ? 3 : 2;
  static constexpr bool kIsGeneral = kGeneral;  // Or else for plain problems only.
};

template <class T>
void launch_for(const Pass& pass, const Gradients& gradients) {
  const auto run = [&]<class Config>(Config) { backward::launch_kernel<Config>(pass, gradients); };
  const int size = pass.problem.sizes.widest_head();
  if (!pass.problem.is_plain()) {
    if (size <= 64) return run(Shape<T, 64, true>());
    if (size <= 128) return run(Shape<T, 128, true>());
    return run(Shape<T, 256, true>());
  }
  if (size <= 64) return run(Shape<T, 64>());
  if (size <= 96) return run(Shape<T, 96>());
  if (size <= 128) return run(Shape<T, 128>());
  return run(Shape<T, 256>());
}

}  // namespace

void backward_sm90(const Pass& pass, const Gradients& gradients) {
  with_floating_type<2>(pass.problem.type, [&]<class T>() { launch_for<T>(pass, gradients); });
}

}  // namespace jaxkern::attention

// Picks the backward kernel for the head size.
#include "attention/backward/backward_kernel_sm90.cuh"

namespace jaxkern::attention {
namespace {

template <class T, int kHead, Tier kOptions = Tier::kPlain>
struct Shape {
  using Element = T;
  static constexpr int kHeadSize = kHead;  // Narrower heads are padded with zeros.
  static constexpr Tier kTier = kOptions;
  static constexpr bool kIsGeneral = kTier != Tier::kPlain;
  static constexpr bool kStagesBias = kTier == Tier::kStagedBias;
  static constexpr int kStages = kHead > 192 || (kHead <= 64 && kStagesBias) ? 2 : 3;
};

template <class T>
void launch_for(const Pass& pass, const Gradients& gradients) {
  const auto run = [&]<class Config>(Config) { backward::launch_kernel<Config>(pass, gradients); };
  const int size = pass.problem.sizes.widest_head();
  if (pass.problem.softcap) {
    if (size <= 64) return run(Shape<T, 64, Tier::kCapped>());
    if (size <= 128) return run(Shape<T, 128, Tier::kCapped>());
    return run(Shape<T, 256, Tier::kCapped>());
  }
  if (can_stage_bias(pass.problem)) {
    if (size <= 64) return run(Shape<T, 64, Tier::kStagedBias>());
    return run(Shape<T, 128, Tier::kStagedBias>());
  }
  // With 128 columns of scores, the registers suffice for any option only part by part.
  if (!pass.problem.is_plain() && size <= 64) return run(Shape<T, 64, Tier::kGeneral>());
  if (pass.problem.bias) {
    if (size <= 128) return run(Shape<T, 128, Tier::kGeneral>());
    return run(Shape<T, 256, Tier::kGeneral>());
  }
  if (!pass.problem.is_plain()) {
    if (size <= 128) return run(Shape<T, 128, Tier::kLight>());
    return run(Shape<T, 256, Tier::kLight>());
  }
  if (size <= 64) return run(Shape<T, 64>());
  if (size <= 96) return run(Shape<T, 96>());
  if (size <= 128) return run(Shape<T, 128>());
  if (size <= 192) return run(Shape<T, 192>());
  return run(Shape<T, 256>());
}

}  // namespace

void backward_sm90(const Pass& pass, const Gradients& gradients) {
  with_floating_type<2>(pass.problem.type, [&]<class T>() { launch_for<T>(pass, gradients); });
}

}  // namespace jaxkern::attention

// With many tokens, mma.sync is slower than Hopper's memory. wgmma takes the same converted slabs
// from registers, one of each warp, and reads the tokens from shared memory by itself.
#include "matmul/product_kernel.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::matmul {
namespace {

template <class T>
class WarpgroupMultiplier {
 public:
  using Element = T;
  static constexpr int kTokens = 64;

  JK_DEVICE WarpgroupMultiplier(const Sources<T>&, const WeightShape&, int) {}

  static JK_DEVICE void publish_copies() { sm90::publish_to_async_units(); }

  // Each slab is converted while the one before it is multiplied.
  JK_DEVICE void add_step(Totals<kTokens>& totals, const Stage<T, kTokens>& stage,
                          const WeightShape&, int) const {
    const sm90::SharedOperand<T, /*kSumsRows=*/false, kTokens * kPanelRowBytes> x(
        shared_address(&stage.x));
    PackedFragment<T, kStepRows> slabs[kWarpSlabs];
    slabs[0] = load_slab<T, kStepRows>(stage.values, 0, 0);
    repeat<kWarpSlabs>([&](int i) {
      Fragment<kTokens> sums;
      sm90::start_product<kStepRows>(sums, slabs[i], x);
      if (i + 1 < kWarpSlabs) {
        slabs[i + 1] = load_slab<T, kStepRows>(stage.values, 0, i + 1);
        sm90::pin(slabs[i + 1]);
      }
      const float2 scales = load_scales(stage.scales[0], i);
      sm90::finish<0>(sums, slabs[i]);
      totals.add(i, 0, sums, scales);
    });
  }
};

}  // namespace

Kernel warpgroup_kernel(ElementType type) {
  return type == ElementType::kFloat16 ? kernel_for<WarpgroupMultiplier<float16>>()
                                       : kernel_for<WarpgroupMultiplier<bfloat16>>();
}

}  // namespace jaxkern::matmul

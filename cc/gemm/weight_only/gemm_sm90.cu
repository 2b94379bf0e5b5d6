// Hopper's tile of 64 tokens. wgmma takes the same converted slabs from registers, one of each
// warp, and reads the tokens from shared memory by itself, which leaves room for twice the sums.
#include "gemm/weight_only/gemm_kernel.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::gemm::weight_only {
namespace {

template <Format kWeights, class T>
class WarpgroupMma {
 public:
  using Element = T;
  static constexpr Format kFormat = kWeights;
  static constexpr int kTokens = 64;
  static constexpr bool kIsRegular = true;

  JK_DEVICE WarpgroupMma(const Sources<T>&, const WeightShape&, int) {}

  static JK_DEVICE void publish_copies() { sm90::publish_to_async_units(); }

  // The registers hold one slab's sums beside the totals. While a block converts and scales, the
  // tensor cores serve the other blocks of the multiprocessor.
  JK_DEVICE void add_step(Accumulators<kTokens>& accumulators,
                          const Stage<kFormat, T, kTokens>& stage, const WeightShape& shape,
                          int) const {
    // In a cluster an address's high bits number the block, and a descriptor has no room for them.
    const uint32_t address = shared_address(&stage.x) & 0x3ffff;
    constexpr int kRows = regular_rows(kFormat);
    repeat<kStepRows / kRows * kWarpSlabs>([&](int index) {
      const int part = index / kWarpSlabs, i = index % kWarpSlabs;
      const sm90::SharedOperand<T, /*kSumsRows=*/false, kTokens * kPanelRowBytes> x(
          address + part * kRows * sizeof(T));
      auto slab = load_slab<T, kRows>(stage.values, stage.groups[part], part * kRows, i);
      const float2 scales = load_scales(stage.groups[part], shape, i);
      Fragment<kTokens> sums;
      sm90::start_gemm<kRows>(sums, slab, x);
      sm90::finish<0>(sums, slab);
      accumulators.add(i, 0, sums, scales);
    });
  }
};

}  // namespace

Kernel warpgroup_kernel(Format format, ElementType type) {
  return quantization::with_format(format, [&]<Format kFormat>() {
    return type == ElementType::kFloat16 ? kernel_for<WarpgroupMma<kFormat, float16>>()
                                         : kernel_for<WarpgroupMma<kFormat, bfloat16>>();
  });
}

}  // namespace jaxkern::gemm::weight_only

// How the two consumers multiply a step on Hopper. Every instruction beside the MMAs costs time, so
// each kind suits the tiles for which it has fewest.
#pragma once

#include "gemm/weight_only/accumulators.cuh"
#include "gemm/weight_only/stage_sm90.cuh"
#include "gemm/weight_only/widening.cuh"
#include "sm80/mma.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::gemm::weight_only::hopper {

using sm90::kWarpgroupSize;

// Whether none of a step's e8m0 scales is above 1, as in any usual weight.
template <class Stage>
JK_DEVICE bool has_small_scales(const Stage& stage) {
  const uint4 bytes =
      reinterpret_cast<const uint4*>(stage.scales)[lane_index() % (8 * Stage::kRuns)];
  return !__any_sync(kAllLanes, (bytes.x | bytes.y | bytes.z | bytes.w) & 0x80808080);
}

// This thread's codes of one slab, and what turns a run of them into a left operand.
template <class Stage>
class SlabReader {
  using T = typename Stage::Element;
  static constexpr Format kFormat = Stage::kFormat;

 public:
  // `column` is the first of this thread's two.
  JK_DEVICE SlabReader(const Stage& stage, const WeightShape& shape, int column)
      : stage_(stage), shape_(shape), column_(column) {}

  // For one run after another.
  template <int kGroupRuns>
  JK_DEVICE PackedFragment<T, kRunRows> widen(int run) {
    if constexpr (is_packed(kFormat)) {
      if constexpr (kFormat == Format::kInt4) {
        const char* row = stage_.zero_points + run / kGroupRuns * kBlockColumns;
        if (run % kGroupRuns == 0) zero_points_ = own_pair<uint16_t>(row, column_);
      }
      return widen_run<kFormat, T>(words(run), zero_points_);
    } else {
      return widen_run<kFormat, T>(load_matrices</*kTransposes=*/true>(
          stage_.values.address(run * kRunRows, 0, lane_index(), column_ & -kSlabColumns)));
    }
  }

  // The same times its scales, rounded to T.
  template <int kGroupRuns, bool kHasSmallScales>
  JK_DEVICE PackedFragment<T, kRunRows> dequantize(int run) {
    if constexpr (kScalesExactly<kFormat, T>) {
      return dequantize_mxfp4<kHasSmallScales>(words(run),
                                               own_pair<uint16_t>(scale_row(run), column_));
    } else {
      auto slab = widen<kGroupRuns>(run);
      if (run % kGroupRuns == 0) scales_ = scales(run / kGroupRuns);
      scale_rounding(slab, scales_);
      return slab;
    }
  }

  JK_DEVICE float2 scales(int group) const {
    return load_scales<kFormat>(scale_row(group), shape_, column_);
  }

 private:
  // One load has those of two runs.
  JK_DEVICE uint2 words(int run) {
    if (run % 2 == 1) return {words_.z, words_.w};
    const uint32_t lane = lane_index(), column = (column_ & -kSlabColumns) + lane % 8 * 2;
    words_ =
        load_matrices(shared_address(stage_.values.words[run + lane / 16][column + lane / 8 % 2]));
    return {words_.x, words_.y};
  }

  JK_DEVICE const char* scale_row(int group) const {
    return stage_.scales + group * kBlockColumns * scale_bytes<kFormat>(shape_);
  }

  const Stage& stage_;
  const WeightShape& shape_;
  const int column_;
  uint4 words_;
  uint32_t zero_points_ = 0;
  float2 scales_;
};

// For up to 16 tokens, where wgmma would take twice the time of its arithmetic. The consumers take
// the steps in turn, and each warp has two slabs, which share its loads of the tokens.
template <class Stage>
class WarpMma {
  using T = typename Stage::Element;
  static constexpr int kTokens = Stage::kTokens, kSlabs = 2;

 public:
  static constexpr int kTurns = 2;

  // A group of this many runs is summed by the tensor cores, and then scaled in float32.
  template <int kGroupRuns, bool kHasSmallScales = false>
  JK_DEVICE void add_step(const Stage& stage, const WeightShape& shape) {
    constexpr bool kScalesWeights = kScalesExactly<Stage::kFormat, T>;
    SlabReader<Stage> readers[] = {{stage, shape, sums_.column(0) % kBlockColumns},
                                   {stage, shape, sums_.column(1) % kBlockColumns}};
    Fragment<kTokens> of_group[kSlabs];
    repeat<Stage::kRuns>([&](int run) {
      uint4 x[kTokens / kTokensAtOnce];
      repeat<kTokens / kTokensAtOnce>([&](int octet) {
        const uint32_t lane = lane_index();
        x[octet] = load_matrices(
            stage.x.address(octet * kTokensAtOnce, run * kRunRows, lane % 8, lane / 8 * 8));
      });
      repeat<kSlabs>([&](int i) {
        if constexpr (kScalesWeights) {
          multiply(sums_.slabs[i], readers[i].template dequantize<kGroupRuns, kHasSmallScales>(run),
                   x);
        } else {
          if (run % kGroupRuns == 0) of_group[i].clear();
          multiply(of_group[i], readers[i].template widen<kGroupRuns>(run), x);
          if ((run + 1) % kGroupRuns != 0) return;
          sums_.add(i, 0, of_group[i], readers[i].scales(run / kGroupRuns));
        }
      });
    });
  }

  // After the last step. The first consumer gets the total, by way of `scratch`.
  JK_DEVICE const auto& sums(void* scratch, auto sync) {
    auto* slots = static_cast<float4*>(scratch) + threadIdx.x % kWarpgroupSize;
    const auto for_each_vector = [&](auto visit) {
      repeat<kSlabs * kTokens / 8>([&](int i) {
        visit(sums_.slabs[i % kSlabs].values + i / kSlabs * 4, slots[i * kWarpgroupSize]);
      });
    };
    sync();
    if (threadIdx.x >= kWarpgroupSize) {
      for_each_vector([](float* x, float4& slot) { slot = {x[0], x[1], x[2], x[3]}; });
    }
    sync();
    for_each_vector([](float* x, float4 other) {
      x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
    });
    return sums_;
  }

 private:
  static JK_DEVICE void multiply(Fragment<kTokens>& sums, const PackedFragment<T, kRunRows>& slab,
                                 const uint4 (&x)[kTokens / kTokensAtOnce]) {
    const uint32_t* a = slab.pairs;
    repeat<kTokens / kTokensAtOnce>([&](int i) {
      sm80::Native<T>::mma(sums.values + 4 * i, {a[0], a[1], a[2], a[3]}, {x[i].x, x[i].y});
      sm80::Native<T>::mma(sums.values + 4 * i, {a[4], a[5], a[6], a[7]}, {x[i].z, x[i].w});
    });
  }

  Accumulators<kTokens, kSlabs> sums_;
};

// In a cluster an address's high bits number the block, and a descriptor has no room for them.
JK_DEVICE uint32_t own_address(const void* data) { return shared_address(data) & 0x3ffff; }

// wgmma's right operand, from a run on.
template <class Stage>
JK_DEVICE auto tokens(const Stage& stage, int run) {
  using T = typename Stage::Element;
  return sm90::SharedOperand<T, /*kSumsRows=*/false, Stage::kTokens * kPanelRowBytes>(
      own_address(&stage.x) + run / 2 * stage.x.kPanelBytes + run % 2 * kRunRows * sizeof(T));
}

// Each consumer has half of the columns. It widens a run in its registers while wgmma multiplies
// the last, and reads the tokens from shared memory by itself.
template <class Stage>
class WarpgroupMma {
  using T = typename Stage::Element;
  static constexpr int kTokens = Stage::kTokens;

 public:
  static constexpr int kTurns = 1;

  template <int kGroupRuns, bool kHasSmallScales = false>
  JK_DEVICE void add_step(const Stage& stage, const WeightShape& shape) {
    SlabReader<Stage> reader(stage, shape, sums_.column(0));
    PackedFragment<T, kRunRows> slabs[2];
    Fragment<kTokens> of_group;
    float2 scales;
    repeat<Stage::kRuns>([&](int run) {
      auto& slab = slabs[run % 2];
      if (run >= 2 && kGroupRuns > 2) sm90::finish<1>(slab);
      slab = reader.template widen<kGroupRuns>(run);
      if (run % kGroupRuns == 0) {
        scales = reader.scales(run / kGroupRuns);
        sm90::start_gemm<kRunRows>(of_group, slab, tokens(stage, run));
      } else {
        sm90::start_accumulating_gemm<kRunRows>(of_group, slab, tokens(stage, run));
      }
      if ((run + 1) % kGroupRuns != 0) return;
      sm90::finish<0>(of_group);
      sums_.add(0, 0, of_group, scales);
    });
  }

  // The widest tile has no registers for a group's sums, and so rounds as a dense layer does.
  template <int kGroupRuns, bool kHasSmallScales = false>
  JK_DEVICE void add_step(const Stage& stage, const WeightShape& shape)
    requires(kTokens > 128 || kScalesExactly<Stage::kFormat, T>)
  {
    SlabReader<Stage> reader(stage, shape, sums_.column(0));
    PackedFragment<T, kRunRows> slabs[2];
    repeat<Stage::kRuns>([&](int run) {
      auto& slab = slabs[run % 2];
      if (run >= 2) sm90::finish<1>(slab);
      slab = reader.template dequantize<kGroupRuns, kHasSmallScales>(run);
      sm90::start_accumulating_gemm<kRunRows>(sums_.slabs[0], slab, tokens(stage, run));
    });
    sm90::finish<0>(sums_.slabs[0]);
  }

  JK_DEVICE const auto& sums(void*, auto) const { return sums_; }

 private:
  Accumulators<kTokens, /*kSlabs=*/1> sums_;
};

// A plain weight needs no registers: wgmma reads a consumer's half of the columns where they lie.
template <class Stage>
class PlainMma {
 public:
  static constexpr int kTurns = 1;

  template <int kGroupRuns>
  JK_DEVICE void add_step(const Stage& stage, const WeightShape&) {
    const sm90::SharedOperand<typename Stage::Element, /*kSumsRows=*/true,
                              Stage::kRows * kPanelRowBytes>
        weight(own_address(stage.values.panels[warp_index() / sm90::kWarpsPerGroup]));
    sm90::start_accumulating_gemm<Stage::kRows>(sums_.slabs[0], weight, tokens(stage, 0));
    sm90::finish<0>(sums_.slabs[0]);
  }

  // wgmma left quad q the columns q and q + 8, where the epilogue expects 2q and 2q + 1.
  JK_DEVICE const auto& sums(void*, auto) {
    repeat<Stage::kTokens / 4>([&](int i) {
      float* own = sums_.slabs[0].values + i / 2 * 4 + i % 2;
      const float upper = own[0], lower = own[2];
      repeat<2>([&](int odd) {
        const int holder = (2 * quad_index() + odd) % 8 * 4 + lane_index() % 4;
        const float first = __shfl_sync(kAllLanes, upper, holder);
        const float second = __shfl_sync(kAllLanes, lower, holder);
        own[2 * odd] = quad_index() < 4 ? first : second;
      });
    });
    return sums_;
  }

 private:
  Accumulators<Stage::kTokens, /*kSlabs=*/1> sums_;
};

}  // namespace jaxkern::gemm::weight_only::hopper

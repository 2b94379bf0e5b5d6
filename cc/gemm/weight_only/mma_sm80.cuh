// Multiplies one step after another with mma.sync, for any type and any size of group.
#pragma once

#include <array>

#include "gemm/weight_only/accumulators.cuh"
#include "sm80/mma.cuh"

namespace jaxkern::gemm::weight_only {

template <class T, int kTileTokens, bool kRegular>
class WarpMma {
 public:
  using Element = T;
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kIsRegular = kRegular;

  JK_DEVICE WarpMma(const Sources<T>& sources, const WeightShape& shape, int first_row)
      : tokens_(sources.tokens), columns_(sources.columns), group_(sources, shape, first_row) {}

  static JK_DEVICE void publish_copies() {}

  JK_DEVICE void add_step(Accumulators<kTokens>& accumulators, Stage<T, kTokens>& stage,
                          const WeightShape& shape, int row) {
    if constexpr (kIsRegular) {
      repeat<kStepRows / kHeldRows>([&](int part) {
        const Range k_range = {part * kHeldRows, (part + 1) * kHeldRows};
        add_k_range</*kIsPart=*/false>(accumulators, load_slabs(stage, k_range.begin), stage,
                                       k_range.begin, k_range, stage.scales[0]);
      });
    } else {
      add_groups(accumulators, stage, shape, row);
    }
  }

 private:
  // These rows are converted once for all tokens and groups, as many as the registers allow.
  static constexpr int kHeldRows = kTokens * sizeof(T) <= 32 ? kStepRows : kStepRows / 2;
  using Slabs = std::array<PackedFragment<Narrow<T>, kHeldRows>, kWarpSlabs>;

  static JK_DEVICE Slabs load_slabs(const Stage<T, kTokens>& stage, int first) {
    Slabs slabs;
    repeat<kWarpSlabs>(
        [&](int i) { slabs[i] = load_slab<Narrow<T>, kHeldRows>(stage.values, first, i); });
    return slabs;
  }

  JK_DEVICE void add_groups(Accumulators<kTokens>& accumulators, Stage<T, kTokens>& stage,
                            const WeightShape& shape, int row) {
    if (group_.end_row() == row) group_.advance(shape);
    const int rows = min(shape.rows - row, kStepRows);
    int group_in_step = 0;
    JK_NO_UNROLL
    for (int first = 0; first < rows; first += kHeldRows) {
      const Slabs slabs = load_slabs(stage, first);
      const int end = min(first + kHeldRows, rows);
      Range k_range = {first, first};
      do {
        if (group_.end_row() == row + k_range.end) enter_group(stage, shape, ++group_in_step);
        k_range = {k_range.end, min(group_.end_row() - row, end)};
        const float* scales = stage.scales[group_in_step % kStagedGroups];
        if (k_range.size() == kHeldRows) {
          add_k_range</*kIsPart=*/false>(accumulators, slabs, stage, first, k_range, scales);
        } else {
          add_k_range</*kIsPart=*/true>(accumulators, slabs, stage, first, k_range, scales);
        }
      } while (k_range.end < end);
    }
  }

  JK_DEVICE void enter_group(Stage<T, kTokens>& stage, const WeightShape& shape, int index) {
    group_.advance(shape);
    if (index >= kStagedGroups) group_.copy_now(stage.scales[index % kStagedGroups], columns_);
  }

  // `k_range` lies in one group, among the rows from `first` on that `slabs` hold.
  template <bool kIsPart>
  JK_DEVICE void add_k_range(Accumulators<kTokens>& accumulators, const Slabs& slabs,
                             const Stage<T, kTokens>& stage, int first, Range k_range,
                             const float* scale_row) const {
    float2 scales[kWarpSlabs];
    repeat<kWarpSlabs>([&](int slab) { scales[slab] = load_scales(scale_row, slab); });
    repeat<kTokens / kTokensAtOnce>([&](int octet) {
      const int token = octet * kTokensAtOnce;
      if (kIsPart && token >= tokens_) return;
      KSlice<T, kHeldRows> x(stage.x, token, first);
      if constexpr (kIsPart) x.keep(k_range.relative_to(first));
      repeat<kWarpSlabs>(
          [&](int slab) { accumulators.add(slab, token, problem(slabs[slab], x), scales[slab]); });
    });
  }

  static JK_DEVICE Fragment<kTokensAtOnce> problem(const PackedFragment<Narrow<T>, kHeldRows>& slab,
                                                   const KSlice<T, kHeldRows>& x) {
    Fragment<kTokensAtOnce> sums;
    sums.clear();
    repeat<KSlice<T, kHeldRows>::kParts>([&](int part) {
      repeat<kHeldRows / sm80::kMmaK<Narrow<T>>>([&](int i) {
        const uint32_t *a = slab.pairs + 4 * i, *b = x.pairs[part] + 2 * i;
        sm80::Native<Narrow<T>>::mma(sums.values, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
      });
    });
    return sums;
  }

  int tokens_, columns_;
  ScaleReader group_;
};

}  // namespace jaxkern::gemm::weight_only

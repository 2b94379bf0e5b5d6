// Multiplies one step after another with mma.sync, for any format, type and size of group.
#pragma once

#include <array>

#include "gemm/weight_only/operands_sm80.cuh"
#include "sm80/mma.cuh"

namespace jaxkern::gemm::weight_only::portable {

template <Format kWeights, class T, int kTileTokens, bool kRegular>
class WarpMma {
 public:
  using Element = T;
  static constexpr Format kFormat = kWeights;
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kIsRegular = kRegular;
  using OwnStage = Stage<kFormat, T, kTokens>;

  JK_DEVICE WarpMma(const Sources<T>& sources, const WeightShape& shape, int first_row)
      : tokens_(sources.tokens), columns_(sources.columns), group_(sources, shape, first_row) {}

  JK_DEVICE void add_step(WarpSums<kTokens>& accumulators, OwnStage& stage,
                          const WeightShape& shape, int row) {
    if constexpr (kIsRegular) {
      repeat<kStepRows / kHeldRows>([&](int part) {
        const Range k_range = {part * kHeldRows, (part + 1) * kHeldRows};
        const auto& group = stage.groups[k_range.begin / regular_rows(kFormat)];
        add_k_range</*kIsPart=*/false>(accumulators, load_slabs(stage, group, shape, k_range.begin),
                                       stage, k_range.begin, k_range);
      });
    } else {
      add_groups(accumulators, stage, shape, row);
    }
  }

 private:
  // These rows are converted once for all tokens, as many as the registers allow. Small groups of
  // 4-bit codes are runs as a rule.
  static constexpr bool kHoldsRuns =
      kIsRegular ? regular_rows(kFormat) == kRunRows : is_packed(kFormat);
  static constexpr int kHeldRows =
      kTokens * sizeof(T) <= 32 && !kHoldsRuns ? kStepRows : kStepRows / 2;

  struct Slab {
    PackedFragment<Narrow<T>, kHeldRows> rows;
    float2 scales;
  };
  using Slabs = std::array<Slab, kWarpSlabs>;

  static JK_DEVICE Slabs load_slabs(const OwnStage& stage, const GroupRow<kFormat>& group,
                                    const WeightShape& shape, int first) {
    Slabs slabs;
    repeat<kWarpSlabs>([&](int i) {
      slabs[i] = {load_slab<Narrow<T>, kHeldRows>(stage.values, group, first, i),
                  load_scales<kFormat>(group.scales, shape, thread_column(i))};
    });
    return slabs;
  }

  JK_DEVICE void add_groups(WarpSums<kTokens>& accumulators, OwnStage& stage,
                            const WeightShape& shape, int row) {
    if (group_.end_row() == row) group_.advance(shape);
    const int rows = min(shape.rows - row, kStepRows);
    int group_in_step = 0;
    JK_NO_UNROLL
    for (int first = 0; first < rows; first += kHeldRows) {
      Slabs slabs;
      const int end = min(first + kHeldRows, rows);
      Range k_range = {first, first};
      do {
        if (group_.end_row() == row + k_range.end) enter_group(stage, shape, ++group_in_step);
        k_range = {k_range.end, min(group_.end_row() - row, end)};
        const auto& group = stage.groups[group_in_step % kStagedGroups];
        if (k_range.begin == first || kFormat == Format::kInt4) {  // Zero points are in the rows.
          slabs = load_slabs(stage, group, shape, first);
        } else {
          repeat<kWarpSlabs>([&](int i) {
            slabs[i].scales = load_scales<kFormat>(group.scales, shape, thread_column(i));
          });
        }
        if (k_range.size() == kHeldRows) {
          add_k_range</*kIsPart=*/false>(accumulators, slabs, stage, first, k_range);
        } else {
          add_k_range</*kIsPart=*/true>(accumulators, slabs, stage, first, k_range);
        }
      } while (k_range.end < end);
    }
  }

  JK_DEVICE void enter_group(OwnStage& stage, const WeightShape& shape, int index) {
    group_.advance(shape);
    if (index >= kStagedGroups)
      group_.copy_now(stage.groups[index % kStagedGroups], shape, columns_);
  }

  // `k_range` lies in one group, among the rows from `first` on that `slabs` hold.
  template <bool kIsPart>
  JK_DEVICE void add_k_range(WarpSums<kTokens>& accumulators, const Slabs& slabs,
                             const OwnStage& stage, int first, Range k_range) const {
    repeat<kTokens / kTokensAtOnce>([&](int octet) {
      const int token = octet * kTokensAtOnce;
      if (kIsPart && token >= tokens_) return;
      KSlice<T, kHeldRows> x(stage.x, token, first);
      if constexpr (kIsPart) x.keep(k_range.relative_to(first));
      repeat<kWarpSlabs>(
          [&](int i) { accumulators.add(i, token, product(slabs[i].rows, x), slabs[i].scales); });
    });
  }

  static JK_DEVICE Fragment<kTokensAtOnce> product(const PackedFragment<Narrow<T>, kHeldRows>& slab,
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
  GroupReader<kFormat> group_;
};

}  // namespace jaxkern::gemm::weight_only::portable

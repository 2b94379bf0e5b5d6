// Attention's backward pass with mma.sync, as two kernels that mirror each other. One owns a tile
// of queries and streams keys past it, and the other the reverse. Each gradient is then summed by
// one warp in a fixed order, at the price of finding the scores twice.
//
//                    rows are queries               rows are keys
//   products         queries @ keys.T               keys @ queries.T
//   weight grads     out_grads @ values.T           values @ out_grads.T
//   sums             score_grads @ keys             score_grads @ queries, weights @ out_grads
#pragma once

#include "attention/backward/query_grad_epilogue.cuh"
#include "attention/backward/score_grads.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention::portable_backward {

using namespace sm80;

struct Params {
  Problem problem;
  Gradients gradients;
  MaskBits mask_bits;
  Statistics statistics;
  Excess excess;
  BlockLists lists;
  TileScheduler scheduler;
};

// Some tokens of one side: queries with out_grads, or keys with values.
template <class T, int kTokens, int kHeadSize>
struct Side {
  Tile<T, kTokens, kHeadSize> scored, weighted;
};

template <Rows kRows, class Math, int kHeadSize>
struct Shared {
  using T = typename Math::Element;
  static constexpr bool kOwnsKeys = kRows == Rows::kKeys;
  static constexpr PortableShape kShape =
      fit_to<Math>(portable_backward_shape(kRows, sizeof(T), kHeadSize));
  static constexpr int kThreads = kShape.warps * kWarpSize;
  // Two gradients of wide heads do not fit the registers, so two blocks take half of each.
  static constexpr int kParts = kOwnsKeys && kHeadSize > 128 ? 2 : 1;

  Side<T, kShape.tile_rows(), kHeadSize> own;
  Side<T, kShape.block_columns, kHeadSize> streamed[kShape.stages];
  SlabStatistics statistics[kOwnsKeys ? kShape.stages : 1]
                           [(kOwnsKeys ? kShape.block_columns : kShape.tile_rows()) / kSlabRows];
};

template <Rows kRows, class Math, int kHeadSize>
__global__ void __launch_bounds__(Shared<kRows, Math, kHeadSize>::kThreads, 1)
    kernel(const __grid_constant__ Params params) {
  using S = Shared<kRows, Math, kHeadSize>;
  using T = typename Math::Element;
  constexpr Tiling tiling = S::kShape.tiling();
  constexpr int kSlabs = S::kShape.slabs, kColumns = tiling.block_columns;
  S& shared = dynamic_shared<S>();
  const Problem& problem = params.problem;
  const Gradients& gradients = params.gradients;

  const TileIndex at = locate(params.scheduler[blockIdx.x / S::kParts], tiling, problem.sizes,
                              takes_batch_first(problem));
  const Band band = Band::of(problem, at.batch, kRows);
  const Walk walk = tiling.walk(band, params.lists, at.batch, at.head, at.tile);
  const int first_row = at.tile * tiling.tile_rows, warp_row = warp_index() * kSlabs * kSlabRows;
  // Found anew each time, or the addresses of all its columns would take registers.
  const auto first_feature = [] {
    return fresh(blockIdx.x) % unsigned{S::kParts} * (kHeadSize / S::kParts);
  };
  const float scale = problem.scale[at.batch];
  const bool is_shifted = has_shifts(params.statistics);

  const auto load_queries = [&](auto& side, auto& statistics, int length, int head, int first) {
    copy_tile<S::kThreads>(side.scored,
                           view_up_to<T>(length, problem.query, at.batch, head, first));
    copy_tile<S::kThreads>(side.weighted,
                           view_up_to<T>(length, gradients.out, at.batch, head, first));
    copy_statistics<S::kThreads>(statistics,
                                 params.statistics.at(problem.sequence(at.batch, head), first));
  };
  const auto load_keys = [&](auto& side, int length, int head, int first) {
    copy_tile<S::kThreads>(side.scored, view_up_to<T>(length, problem.key, at.batch, head, first));
    copy_tile<S::kThreads>(side.weighted,
                           view_up_to<T>(length, problem.value, at.batch, head, first));
  };

  // Keys meet each block of queries once for every head in their group.
  const int gqa_group_size = problem.sizes.gqa_group_size(),
            heads = S::kOwnsKeys ? gqa_group_size : 1;
  const int key_head = S::kOwnsKeys ? at.head : at.head / gqa_group_size;
  const auto block_at = [&](int step) { return walk[walk.steps.begin + step / heads]; };
  const auto head_at = [&](int step) { return at.head * heads + step % heads; };

  Fragment<kHeadSize / S::kParts> scored_grad[kSlabs], weighted_grad[kSlabs];
  Fragment<8> row_sums[kSlabs];
  clear(row_sums);
  clear(scored_grad);
  clear(weighted_grad);

  const auto load = [&](int step, int stage) {
    const int first = block_at(step).index * kColumns;
    if constexpr (S::kOwnsKeys) {
      load_queries(shared.streamed[stage], shared.statistics[stage], band.columns, head_at(step),
                   first);
    } else {
      load_keys(shared.streamed[stage], band.columns, key_head, first);
    }
  };

  const auto compute = [&](int step, int stage) {
    const auto& streamed = shared.streamed[stage];
    Fragment<kColumns> weights[kSlabs], grads[kSlabs];
    clear(weights);
    clear(grads);
    // Huge scores must come out as in the forward pass, to the last bit.
    using ScoreMath = std::conditional_t<S::kOwnsKeys, Mirrored<Math>, Math>;
    gemm_nt(ScoreMath(), weights, shared.own.scored, warp_row, streamed.scored);
    gemm_nt(Math(), grads, shared.own.weighted, warp_row, streamed.weighted);

    const Block block = block_at(step);
    constexpr Cap kCap = S::kOwnsKeys ? Cap::kApplies : Cap::kSumsExcess;
    const Differentiation<kCap> differentiation = {problem, params.mask_bits, band,
                                                   scale,   is_shifted,       params.excess};
    repeat<kSlabs>([&](int slab) {
      const int row = warp_row + slab * kSlabRows;
      const Patch<kRows> patch = {fresh(at.batch), head_at(step), fresh(first_row) + row,
                                  block.index * kColumns};
      const SlabStatistics* statistics =
          S::kOwnsKeys ? shared.statistics[stage] : shared.statistics[0] + row / kSlabRows;
      differentiation.template run<T>(patch, block.is_mixed, statistics, weights[slab],
                                      grads[slab]);
      if constexpr (S::kOwnsKeys) drop(problem, patch, weights[slab]);
    });

    if constexpr (!S::kOwnsKeys) {
      repeat<kSlabs>([&](int slab) { add_row_sums(Math(), row_sums[slab], grads[slab]); });
    }
    add_weighted_rows(Math(), scored_grad, grads, streamed.scored, first_feature());
    if constexpr (S::kOwnsKeys) {
      add_weighted_rows(Math(), weighted_grad, weights, streamed.weighted, first_feature());
    }
  };

  if constexpr (S::kOwnsKeys) {
    load_keys(shared.own, band.rows, key_head, first_row);
  } else {
    load_queries(shared.own, shared.statistics[0], band.rows, at.head, first_row);
  }
  for_each_step<S::kShape.stages>(heads * walk.steps.size(), load, compute);

  repeat<kSlabs>([&](int slab) {
    const int row = first_row + warp_row + slab * kSlabRows;
    if constexpr (S::kOwnsKeys) {
      const auto write = [&](const auto& grad, float factor, const HeadArray& target) {
        store(grad, {factor, factor}, view<T>(target, at.batch, at.head, row, first_feature()));
      };
      write(scored_grad[slab], scale, gradients.key);
      write(weighted_grad[slab], problem.dropout.gain, gradients.value);
    } else {
      QueryGradWriter<T> writer(problem, gradients, params.statistics, params.excess, at.batch,
                                at.head, row, row_sums[slab].first_column());
      // In parts, or the loads for all columns at once would spill.
      repeat<kHeadSize / 32>([&](int part) {
        auto sums = scored_grad[slab].template part<32>(32 * part);
        writer.write(sums, 32 * part);
      });
      writer.finish();
    }
  });
}

template <Rows kRows>
void launch_kernel(const Pass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  with_math_and_head_size(problem, [&]<class Math, int kHeadSize>() {
    using T = typename Math::Element;
    using S = Shared<kRows, Math, kHeadSize>;
    const Tiling tiling = S::kShape.tiling();
    const TileScheduler scheduler = make_scheduler(problem, tiling, 2 * sizeof(T) * kHeadSize);
    launch(kernel<kRows, Math, kHeadSize>,
           {unsigned(scheduler.size()) * S::kParts, S::kThreads, sizeof(S)}, pass.stream,
           {problem, gradients, pass.workspace.mask_bits, pass.workspace.statistics,
            pass.workspace.excess, list_blocks(pass, tiling), scheduler});
  });
}

}  // namespace jaxkern::attention::portable_backward

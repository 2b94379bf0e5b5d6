// Attention's backward pass with mma.sync, as two kernels that mirror each other. One owns a tile
// of queries and streams keys past it, and the other the reverse. Each gradient is then summed by
// one warp in a fixed order, at the price of finding the scores twice. In a single pass, the kernel
// that owns keys adds to the query gradient too: see query_sums_sm80.cuh.
//
//                    rows are queries               rows are keys
//   products         queries @ keys.T               keys @ queries.T
//   weight grads     out_grads @ values.T           values @ out_grads.T
//   sums             score_grads @ keys             score_grads @ queries, weights @ out_grads
#pragma once

#include "attention/backward/gradient_square_sm80.cuh"
#include "attention/backward/plain_score_grads_sm80.cuh"
#include "attention/backward/query_grad_epilogue.cuh"
#include "attention/backward/query_sums_sm80.cuh"
#include "attention/backward/score_grads.cuh"
#include "attention/portable_sm80.cuh"
#include "common/divisor.h"

namespace jaxkern::attention::portable_backward {

using namespace sm80;

struct Params {
  Problem problem;
  Gradients gradients;
  Workspace workspace;
  BlockLists lists;
  TileScheduler scheduler;
  Divisor gqa_group;
};

// Some tokens of one side: queries with out_grads, or keys with values.
template <class T, int kTokens, int kHeadSize>
struct Side {
  Tile<T, kTokens, kHeadSize> scored, weighted;
};

template <class Config>
struct Shared {
  using T = typename Config::Math::Element;
  static constexpr PortableShape kShape = Config::kShape;
  static constexpr int kHeadSize = Config::kHeadSize, kColumns = kShape.step_columns();
  static constexpr int kThreads = kShape.warps * kWarpSize;
  static constexpr bool kOwnsKeys = kShape.rows == Rows::kKeys;
  // Warps that share their keys cannot sum the gradients from their own scores.
  static constexpr bool kSumsInSquares = kShape.warps_per_row > 1;
  // Two gradients of wide heads do not fit the registers, so two blocks take half of each.
  static constexpr int kParts = kOwnsKeys && kHeadSize > 128 ? 2 : 1;

  Side<T, kShape.tile_rows(), kHeadSize> own;
  Side<T, kColumns, kHeadSize> streamed[kShape.stages];
  struct Nothing {};
  std::conditional_t<Config::kIsSinglePass, ScoreBuffers<T, kShape.tile_rows(), kColumns>, Nothing>
      scores;
  SlabStatistics statistics[kOwnsKeys ? kShape.stages : 1]
                           [(kOwnsKeys ? kColumns : kShape.tile_rows()) / kSlabRows];
};

template <class Config>
__global__ void __launch_bounds__(Shared<Config>::kThreads, 1)
    kernel(const __grid_constant__ Params params) {
  using S = Shared<Config>;
  using Math = typename Config::Math;
  using T = typename Math::Element;
  constexpr Tiling tiling = S::kShape.tiling();
  constexpr Rows kRows = tiling.rows;
  constexpr int kHeadSize = S::kHeadSize, kSlabs = S::kShape.slabs, kColumns = S::kColumns;
  constexpr int kWarpColumns = kColumns / S::kShape.warps_per_row;
  S& shared = dynamic_shared<S, Config::kSharedBytes>();
  const Workspace& workspace = params.workspace;
  const Problem& problem = params.problem;
  const Gradients& gradients = params.gradients;

  const int splits = Config::kIsSinglePass ? workspace.query_splits : 1;
  const TileIndex at = locate(params.scheduler[blockIdx.x / S::kParts / splits], tiling,
                              problem.sizes, takes_batch_first(problem));
  const Band band = Band::of(problem, at.batch, kRows);
  const Walk walk =
      tiling.walk(band, Config::kIsPlain ? BlockLists{} : params.lists, at.batch, at.head, at.tile);
  const unsigned warp = warp_index();
  const int first_row = at.tile * tiling.tile_rows;
  const int warp_row = warp / S::kShape.warps_per_row * kSlabs * kSlabRows;
  const int warp_column = warp % S::kShape.warps_per_row * kWarpColumns;
  // Found anew each time, or the addresses of all its columns would take registers.
  const auto first_feature = [] {
    return fresh(blockIdx.x) % unsigned{S::kParts} * (kHeadSize / S::kParts);
  };
  const float scale = problem.scale[at.batch];
  const bool is_shifted = has_shifts(workspace.statistics);

  const auto load_queries = [&](auto& side, auto& statistics, int length, int head, int first) {
    copy_tile<S::kThreads>(side.scored,
                           view_up_to<T>(length, problem.query, at.batch, head, first));
    copy_tile<S::kThreads>(side.weighted,
                           view_up_to<T>(length, gradients.out, at.batch, head, first));
    copy_statistics<S::kThreads>(statistics,
                                 workspace.statistics.at(problem.sequence(at.batch, head), first));
  };
  const auto load_keys = [&](auto& side, int length, int head, int first) {
    copy_tile<S::kThreads>(side.scored, view_up_to<T>(length, problem.key, at.batch, head, first));
    copy_tile<S::kThreads>(side.weighted,
                           view_up_to<T>(length, problem.value, at.batch, head, first));
  };

  // Keys meet each block of queries once for every head in their group.
  const Divisor& group = params.gqa_group;
  const int heads = S::kOwnsKeys ? group.value() : 1;
  const int key_head = S::kOwnsKeys ? at.head : group.divide(at.head).quotient;
  constexpr int kStepsPerBlock = S::kShape.steps_per_block;
  const int all_steps = walk.steps.size() * kStepsPerBlock * heads;
  const int share = ceil_div(all_steps, splits), first_step = blockIdx.x % splits * share;
  const int steps = min(share, all_steps - first_step);
  if (splits > 1 && steps <= 0) return;  // A short tile has fewer steps than splits.

  struct Step {
    int head, first_column;
    bool is_mixed;
  };
  const auto step_at = [&](int index) {
    const int step = first_step + index;
    const unsigned part = S::kOwnsKeys ? group.divide(step).quotient : step;
    const Block block = walk[walk.steps.begin + part / kStepsPerBlock];
    return Step{at.head * heads + int(step - part * heads),
                block.index * tiling.block_columns + int(part % kStepsPerBlock) * kColumns,
                block.is_mixed};
  };

  Fragment<kHeadSize / S::kParts> scored_grad[kSlabs], weighted_grad[kSlabs];
  Fragment<8> row_sums[kSlabs];
  clear(row_sums);
  clear(scored_grad);
  clear(weighted_grad);
  GradientSquare square(warp);

  const auto load = [&](int index, int stage, bool exists = true) {
    const Step step = step_at(index);
    const int length = exists ? band.columns : 0;
    if constexpr (S::kOwnsKeys) {
      load_queries(shared.streamed[stage], shared.statistics[stage], length, step.head,
                   step.first_column);
    } else {
      load_keys(shared.streamed[stage], length, key_head, step.first_column);
    }
  };

  // These sum over all warps' keys, and so must follow a barrier.
  const auto find_query_sums = [&](int index, auto buffer) {
    const Step step = step_at(index);
    return QuerySums<S::kShape.warps, kColumns, kHeadSize>(shared.scores, buffer, shared.own.scored,
                                                           problem.sequence(at.batch, step.head),
                                                           step.first_column);
  };
  // Without squares, that is the one which starts the next step. Steps take turns with the buffers,
  // so that a warp may store one's while others read the last's.
  const auto add_query_sums = [&](int index) {
    if constexpr (Config::kIsSinglePass && !S::kSumsInSquares) {
      const auto sums = find_query_sums(index, index & 1);
      if (!sums.is_padding(problem.sizes.head_size)) sums.add_to(workspace.query_sums);
      sums.add_to(workspace.excess);
    }
  };
  const auto store_scores = [&](unsigned buffer, const auto& scores) {
    if constexpr (Config::kIsSinglePass) {
      repeat<kSlabs>([&](int slab) {
        shared.scores.store(buffer, warp_row + slab * kSlabRows, warp_column, scores[slab]);
      });
    }
  };

  // Leaves the weights, less the dropped ones, and the score gradients. For squares, it also stores
  // both.
  const auto differentiate = [&](int index, int stage, auto load_next, auto& weights, auto& grads) {
    const auto& streamed = shared.streamed[stage];
    // Over one of kShares shares of the features.
    const auto add_weight_grads = [&]<int kShares>(int share) {
      constexpr int kWidth = kHeadSize / kShares;
      gemm_nt(Math(), grads,
              part_of<tiling.tile_rows, kWidth>(shared.own.weighted, 0, share * kWidth), warp_row,
              part_of<kWarpColumns, kWidth>(streamed.weighted, warp_column, share * kWidth));
    };
    clear(weights);
    clear(grads);
    // Huge scores must come out as in the forward pass, to the last bit.
    using ScoreMath = std::conditional_t<S::kOwnsKeys, Mirrored<Math>, Math>;
    gemm_nt(ScoreMath(), weights, shared.own.scored, warp_row,
            part_of<kWarpColumns, kHeadSize>(streamed.scored, warp_column, 0));
    load_next();

    if constexpr (Config::kIsPlain) {
      const Step step = step_at(index);
      const PlainDifferentiation<kSlabs, kWarpColumns> plain(
          band, {at.batch, step.head, first_row + warp_row, step.first_column + warp_column},
          shared.statistics[stage] + warp_column / kSlabRows);
      if constexpr (S::kSumsInSquares) {
        // ptxas would leave the exponentials until after the GEMM, but moves no load past a store.
        plain.find_powers(scale, is_shifted, weights);
        add_weight_grads.template operator()<2>(0);
        plain.exponentiate(weights);
        store_scores(kWeightBuffer, weights);
        add_weight_grads.template operator()<2>(1);
        plain.subtract_deltas(grads);
      } else {
        add_weight_grads.template operator()<1>(0);
        plain.subtract_deltas(grads);
        plain.find_powers(scale, is_shifted, weights);
        plain.exponentiate(weights);
      }
      plain.weigh(grads, weights);
    } else {
      add_weight_grads.template operator()<1>(0);
      const Step step = step_at(index);
      constexpr Cap kCap =
          S::kOwnsKeys && !Config::kIsSinglePass ? Cap::kApplies : Cap::kSumsExcess;
      const Differentiation<kCap> differentiation = {problem,    workspace.mask_bits, band, scale,
                                                     is_shifted, workspace.excess};
      repeat<kSlabs>([&](int slab) {
        const int row = warp_row + slab * kSlabRows;
        const Patch<kRows> patch = {fresh(at.batch), step.head, fresh(first_row) + row,
                                    step.first_column + warp_column};
        const SlabStatistics* statistics = S::kOwnsKeys
                                               ? shared.statistics[stage] + warp_column / kSlabRows
                                               : shared.statistics[0] + row / kSlabRows;
        // The widest that does not spill.
        constexpr int kPart = Config::kIsSinglePass ? 32 : kColumns;
        differentiation.template run_in_parts<T, kPart>(
            patch, step.is_mixed, statistics, weights[slab], grads[slab], GlobalBias(),
            [&](int column, auto part, auto& own_weights, auto& score_grads) {
              if constexpr (S::kOwnsKeys) drop(problem, part, own_weights);
              weights[slab].set_part(column, own_weights);
              grads[slab].set_part(column, score_grads);
            });
      });
      if constexpr (S::kSumsInSquares) store_scores(kWeightBuffer, weights);
    }
    if constexpr (S::kSumsInSquares) store_scores(kScoreGradBuffer, grads);
  };

  const auto compute = [&](int index, int stage, auto load_next) {
    if (index > 0) add_query_sums(index - 1);
    const auto& streamed = shared.streamed[stage];
    Fragment<kWarpColumns> weights[kSlabs], grads[kSlabs];
    differentiate(index, stage, load_next, weights, grads);

    if constexpr (S::kSumsInSquares) {
      __syncthreads();
      const auto sums = find_query_sums(index, kScoreGradBuffer);
      square.add(shared.scores, streamed.scored, streamed.weighted, [&](int part) {
        __syncwarp();  // Or ptxas gathers the atomics in a burst, behind which loads would queue.
        sums.template add_to<kColumns / 16>(workspace.query_sums, part);
      });
      sums.add_to(workspace.excess);
    } else {
      if constexpr (S::kOwnsKeys) {
        add_weighted_rows(Math(), weighted_grad, weights, streamed.weighted, first_feature());
      } else {
        repeat<kSlabs>([&](int slab) { add_row_sums(Math(), row_sums[slab], grads[slab]); });
      }
      store_scores(index & 1, grads);
      add_weighted_rows(Math(), scored_grad, grads, streamed.scored, first_feature());
    }
  };

  if constexpr (S::kOwnsKeys) {
    load_keys(shared.own, band.rows, key_head, first_row);
  } else {
    load_queries(shared.own, shared.statistics[0], band.rows, at.head, first_row);
  }
  if constexpr (Config::kIsPlain) {
    for_each_step_loading_within(steps, load, compute);
  } else {
    for_each_step<S::kShape.stages>(steps, load,
                                    [&](int index, int stage) { compute(index, stage, [] {}); });
  }

  if constexpr (S::kSumsInSquares) {
    const bool is_of_values = square.is_of_values();
    const float factor = is_of_values ? problem.dropout.gain : scale;
    return repeat<square.kSlabs>([&](int slab) {
      const int row = first_row + square.first_key() + slab * kSlabRows;
      if (splits > 1) {
        const Sums& sums = is_of_values ? workspace.value_sums : workspace.key_sums;
        const int sequence = at.batch * problem.sizes.key_heads + at.head;
        add_atomically(sums.at(sequence, row, square.first_feature()), square.sums[slab]);
      } else {
        store(square.sums[slab], {factor, factor},
              view<T>(is_of_values ? gradients.value : gradients.key, at.batch, at.head, row,
                      square.first_feature()));
      }
    });
  }
  if constexpr (Config::kIsSinglePass) {
    __syncthreads();
    add_query_sums(steps - 1);
  }

  repeat<kSlabs>([&](int slab) {
    const int row = first_row + warp_row + slab * kSlabRows;
    if (splits > 1) {
      const int sequence = at.batch * problem.sizes.key_heads + at.head;
      add_atomically(workspace.key_sums.at(sequence, row), scored_grad[slab]);
      add_atomically(workspace.value_sums.at(sequence, row), weighted_grad[slab]);
    } else if constexpr (S::kOwnsKeys) {
      const auto write = [&](const auto& grad, float factor, const HeadArray& target) {
        store(grad, {factor, factor}, view<T>(target, at.batch, at.head, row, first_feature()));
      };
      write(scored_grad[slab], scale, gradients.key);
      write(weighted_grad[slab], problem.dropout.gain, gradients.value);
    } else {
      QueryGradWriter<T> writer(problem, gradients, workspace.statistics, workspace.excess,
                                at.batch, at.head, row, row_sums[slab].first_column());
      // In parts, or the loads for all columns at once would spill.
      repeat<kHeadSize / 32>([&](int part) {
        auto sums = scored_grad[slab].template part<32>(32 * part);
        writer.write(sums, 32 * part);
      });
      writer.finish();
    }
  });
}

template <class Config>
void launch_kernel(const Pass& pass, const Gradients& gradients) {
  using S = Shared<Config>;
  const auto& [problem, workspace, stream] = pass;
  const Tiling tiling = S::kShape.tiling();
  const int bytes_per_feature = 2 * sizeof(typename S::T) + Config::kIsSinglePass * sizeof(float);
  const TileScheduler scheduler = make_scheduler(problem, tiling, bytes_per_feature * S::kHeadSize);
  const int splits = Config::kIsSinglePass ? workspace.query_splits : 1;
  launch(kernel<Config>, {unsigned(scheduler.size()) * S::kParts * splits, S::kThreads, sizeof(S)},
         stream,
         {problem, gradients, workspace, list_blocks(pass, tiling), scheduler,
          Divisor(problem.sizes.gqa_group_size())});
}

template <Rows kRows, class Arithmetic, int kHead>
struct OneOfTwoPasses {
  using Math = Arithmetic;
  static constexpr int kHeadSize = kHead, kSharedBytes = kLeastSharedBytes;
  static constexpr PortableShape kShape =
      fit_to<Math>(portable_backward_shape(kRows, sizeof(typename Math::Element), kHead));
  static constexpr bool kIsSinglePass = false, kIsPlain = false;
};

template <Rows kRows>
void launch_one_of_two_passes(const Pass& pass, const Gradients& gradients) {
  with_math_and_head_size(pass.problem, [&]<class Math, int kHeadSize>() {
    launch_kernel<OneOfTwoPasses<kRows, Math, kHeadSize>>(pass, gradients);
  });
}

}  // namespace jaxkern::attention::portable_backward

// The GEMMs of the backward pass for wide heads, on Hopper.
#include "attention/wide/pipeline_sm90.cuh"
#include "attention/wide/strip_grads.cuh"

namespace jaxkern::attention {
namespace {

using namespace wide;
using sm90::kPanelColumns;
using sm90::kWarpgroupRows;

struct ScoreParams : Params {
  CUtensorMap query, key, out_grad, value;
};

template <class T>
struct ScoreBuffers {
  static constexpr int kStages = 7;

  struct {
    Panel<T> rows, columns;
  } stages[kStages];
  SlabStatistics statistics[Roles::kConsumerWarps];
  sm90::Ring<kStages> ring;
  sm90::Mailbox<StripTile> tiles;  // A hidden one ends the kernel.
  sm90::Trimmer trimmer;

  JK_DEVICE void init() {
    ring.init(1, Roles::kConsumerWarps);
    tiles.init(Roles::kConsumerWarps);
  }
};

// Tokens past a length may hold anything: each reaches only its own scores, which are hidden.
template <class T>
JK_DEVICE void load_factors(const ScoreParams& params, ScoreBuffers<T>& shared) {
  const Sizes& sizes = params.problem.sizes;
  sm90::Mailbox<StripTile>::Position tile_at;
  sm90::Cursor<ScoreBuffers<T>::kStages> stage_at;

  const unsigned count = StripTile::count(sizes, params.strip);
  for_each_claim(params.workspace.tile_counter, count, [&](unsigned work_index) {
    const StripTile tile = StripTile::of(params, work_index);
    if (tile.coverage == kNone) return;
    shared.tiles.send(tile_at, tile);
    const TileIndex at = tile.at;
    const int key_head = at.head / sizes.gqa_group_size();
    const auto stream = [&](const CUtensorMap& rows, const CUtensorMap& columns, int features) {
#pragma unroll 1
      for (int feature = 0; feature < features; feature += kPanelColumns, stage_at.advance()) {
        auto& stage = shared.stages[stage_at.stage];
        sm90::Barrier& filled = shared.ring.acquire(stage_at);
        filled.arrive_expecting(sizeof stage);
        load_tile(stage.rows, rows, {at.tile * kSide, at.head, at.batch, feature}, filled);
        load_tile(stage.columns, columns, {tile.block * kSide, key_head, at.batch, feature},
                  filled);
      }
    };
    stream(params.query, params.key, sizes.head_size);
    stream(params.out_grad, params.value, sizes.value_size);
  });
  shared.tiles.send(tile_at, {.coverage = kNone});
}

template <class T>
JK_DEVICE void multiply_factors(const ScoreParams& params, ScoreBuffers<T>& shared, int consumer) {
  const Problem& problem = params.problem;
  const int row = own_row(consumer);
  SlabStatistics& statistics = shared.statistics[row / kSlabRows];
  sm90::Mailbox<StripTile>::Position tile_at;
  RingReader<ScoreBuffers<T>::kStages> reader(shared.ring);

  const auto multiply = [&](Fragment<kSide>& products, int features) {
    products.clear();
    reader.run(count_panels(features), products, [&](int, int stage) {
      sm90::start_accumulating_gemm<kPanelColumns>(
          products, shared.stages[stage].rows.rows(consumer * kWarpgroupRows),
          shared.stages[stage].columns.rows());
    });
  };

  while (true) {
    const StripTile tile = shared.tiles.receive(tile_at);
    if (warp_uniform(tile.coverage) == kNone) return;
    const auto [batch, head, query_tile] = tile.at;
    const auto* source = reinterpret_cast<const float4*>(
        params.workspace.statistics.at(problem.sequence(batch, head), query_tile * kSide + row));
    if (const int lane = lane_index(); lane < sizeof statistics / sizeof(float4)) {
      sm80::copy_async<sizeof(float4)>(reinterpret_cast<float4*>(&statistics) + lane,
                                       source + lane);
    }
    __syncwarp();

    Fragment<kSide> products, weight_grads;
    multiply(products, problem.sizes.head_size);
    multiply(weight_grads, problem.sizes.value_size);
    sm80::wait_for_copies();
    __syncwarp();

    // Both patches pass through the same registers, so that the options' code is there once.
    static_assert(kSide == 2 * kPatchColumns);
    auto weights = products.part<kPatchColumns>(0), grads = weight_grads.part<kPatchColumns>(0);
#pragma unroll 1
    for (int column = 0; column < kSide; column += kPatchColumns) {
      write_patch<sm80::Native<T>>(params, tile, row, column, statistics, weights, grads);
      weights = products.part<kPatchColumns>(kPatchColumns);
      grads = weight_grads.part<kPatchColumns>(kPatchColumns);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    find_score_grads(const __grid_constant__ ScoreParams params) {
  Roles::run<ScoreBuffers<T>>(
      /*trims=*/false, [&](auto& shared) { load_factors(params, shared); },
      [&](auto& shared, int consumer) { multiply_factors(params, shared, consumer); });
}

// The features of one sum, and the tokens of one of its steps.
constexpr int kWidth = 256, kDepth = 64;

struct SumParams : GradParams {
  CUtensorMap scores, query, key, out_grad;
};

template <class T>
struct SumBuffers {
  static constexpr int kStages = 4;

  struct {
    sm90::Tile<T, kDepth, kDepth> scores[kConsumers];
    sm90::Tile<T, kDepth, kWidth> tokens;
  } stages[kStages];
  sm90::Ring<kStages> ring;
  sm90::Mailbox<int> work_indices;  // A negative one ends the kernel.
  sm90::Trimmer trimmer;

  JK_DEVICE void init() {
    ring.init(1, Roles::kConsumerWarps);
    work_indices.init(Roles::kConsumerWarps);
  }
};

template <class T>
JK_DEVICE void load_terms(const SumParams& params, SumBuffers<T>& shared) {
  const Problem& problem = params.problem;
  sm90::Mailbox<int>::Position work_at;
  sm90::Cursor<SumBuffers<T>::kStages> stage_at;

  const auto load = [&]<class Sum>(const Sum& sum, Term term, int offset) {
    const CUtensorMap& tokens = !Sum::kTransposes   ? params.key
                                : sum.of == kOfKeys ? params.query
                                                    : params.out_grad;
    TileSource source =
        TileSource::of(Sum::kTransposes ? problem.query_lengths : problem.key_lengths, sum.length,
                       sum.batch(), term.head, term.first_token + offset);
    source.origin.column = sum.feature;
    auto& stage = shared.stages[stage_at.stage];
    sm90::Barrier& filled = shared.trimmer.expect(shared.ring.acquire(stage_at), sizeof stage,
                                                  source.kept_rows, stage.tokens, stage.tokens);
    stage_at.advance();
    load_tile(stage.tokens, tokens, source.origin, filled);
    repeat<kConsumers>([&](int consumer) {
      const int own = consumer * kWarpgroupRows;
      const int query = Sum::kTransposes ? offset : own, key = Sum::kTransposes ? own : offset;
      load_tile(stage.scores[consumer], params.scores, {query, sum.of, int(term.index), key},
                filled);
    });
  };

  for_each_claim(params.workspace.tile_counter, count_sums<kWidth>(params), [&](int work_index) {
    with_sum<kWidth>(params, work_index, [&](const auto& sum) {
      shared.work_indices.send(work_at, work_index);
#pragma unroll 1
      for (int term = 0; term < sum.terms(); ++term) {
        if (sum.is_hidden(term)) continue;
        const Term visible = sum[term];
#pragma unroll 1
        for (int offset = 0; offset < kSide; offset += kDepth) load(sum, visible, offset);
      }
    });
  });
  shared.work_indices.send(work_at, -1);
}

template <class Sum>
JK_DEVICE int count_visible_terms(const Sum& sum) {
  int count = 0;
  for (int first = 0; first < sum.terms(); first += kWarpSize) {
    const int term = first + lane_index();
    count += __popc(__ballot_sync(kAllLanes, term < sum.terms() && !sum.is_hidden(term)));
  }
  return count;
}

template <class T>
JK_DEVICE void add_terms(const SumParams& params, SumBuffers<T>& shared, int consumer) {
  const int row = own_row(consumer);
  sm90::Mailbox<int>::Position work_at;
  RingReader<SumBuffers<T>::kStages> reader(shared.ring);

  const auto add = [&]<int kColumns, class Sum>(const Sum& sum, int steps) {
    Fragment<kColumns> sums;
    sum.start(row, sums);
    if (steps > 0) {
      reader.run(steps, sums, [&](int, int stage) {
        const auto& [scores, tokens] = shared.stages[stage];
        if constexpr (Sum::kTransposes) {
          sm90::start_accumulating_gemm<kDepth>(sums, scores[consumer].columns(), tokens.columns());
        } else {
          sm90::start_accumulating_gemm<kDepth>(sums, scores[consumer].rows(), tokens.columns());
        }
      });
    }
    sum.template finish<T>(row, sums);
  };

  while (true) {
    const int work_index = warp_uniform(shared.work_indices.receive(work_at));
    if (work_index < 0) return;
    with_sum<kWidth>(params, work_index, [&]<class Sum>(const Sum& sum) {
      if constexpr (!Sum::kTransposes) {
        if (consumer == 0) sum.gather_excess(threadIdx.x % kSide);
      }
      const int steps = count_visible_terms(sum) * (kSide / kDepth);
      // Float32 sums end at a multiple of kSide.
      if (sum.tokens().features - sum.feature <= kSide) {
        add.template operator()<kSide>(sum, steps);
      } else {
        add.template operator()<kWidth>(sum, steps);
      }
    });
  }
}

template <class T>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    sum_gradients(const __grid_constant__ SumParams params) {
  Roles::run<SumBuffers<T>>(
      params.problem.has_lengths(), [&](auto& shared) { load_terms(params, shared); },
      [&](auto& shared, int consumer) { add_terms(params, shared, consumer); });
}

}  // namespace

void wide_backward_sm90(const Pass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  const Strips strips(problem.sizes);
  const Params common = {problem, pass.workspace, map_blocks(pass, tiling())};
  ScoreParams of_scores = {common, tensor_map(problem.query, kSide), tensor_map(problem.key, kSide),
                           tensor_map(gradients.out, kSide), tensor_map(problem.value, kSide)};
  SumParams of_sums = {
      {common, gradients},
      sm90::make_tensor_map(pass.workspace.strip, {kSide, kSide, 2, int64_t(strips.tiles_each())},
                            {kSide, kTileScores, 2 * kTileScores}, sm90::Box::panel(kDepth)),
      tensor_map(problem.query, kDepth),
      tensor_map(problem.key, kDepth),
      tensor_map(gradients.out, kDepth)};

  clear_tile_counter(pass);
  with_floating_type<2>(problem.type, [&]<class T>() {
    strips.for_each([&](Strip strip) {
      of_scores.strip = of_sums.strip = strip;
      launch(find_score_grads<T>,
             persistent_shape<ScoreBuffers<T>>(StripTile::count(problem.sizes, strip)), pass.stream,
             of_scores);
      launch(sum_gradients<T>, persistent_shape<SumBuffers<T>>(count_sums<kWidth>(of_sums)),
             pass.stream, of_sums);
    });
  });
}

}  // namespace jaxkern::attention

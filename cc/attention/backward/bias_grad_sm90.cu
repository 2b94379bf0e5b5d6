// The gradient of a staged bias on Hopper. A block keeps one tile of the bias in shared memory and
// its gradient in registers, and finds the scores of every sequence that shares it again.
#include "attention/backward/bias_share.cuh"
#include "attention/backward/score_grads.cuh"
#include "attention/options/staged_bias_sm90.cuh"
#include "attention/stages.h"
#include "attention/tile_scheduler.h"
#include "attention/tiles_sm90.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm90;
using Team = Roles<2>;

inline constexpr int kQueries = 2 * kWarpgroupRows;
inline constexpr int kPartKeys = 64;  // That a consumer scores at a time.
inline constexpr int kStages = 2;

template <class T, int kHead>
struct Shape {
  using Element = T;
  static constexpr int kHeadSize = kHead;
  static constexpr int kKeys = kHead <= 64 ? 128 : 64;
  using Share = BiasShare<kQueries, kKeys>;
};

struct Params {
  CUtensorMap query, key, value, out_grad, bias;
  Problem problem;
  MaskBits mask_bits;
  BlockMap blocks;
  Statistics statistics;
  PartialSums sums;
  WorkQueue queue;
};

// One sequence's scores. Hidden ones are sent only if they end a tile. Step{} ends the kernel.
struct Step {
  Coverage coverage;
  bool ends_tile;
  int batch, head, matrix, first_query, first_key;
  float scale;
  Band band;

  JK_DEVICE bool is_visible() const { return coverage != kNone; }
};

template <class Config>
struct Shared {
  using T = typename Config::Element;

  sm90::Tile<T, kQueries, Config::kHeadSize> queries[kStages], out_grads[kStages];
  sm90::Tile<T, Config::kKeys, Config::kHeadSize> keys[kStages], values[kStages];
  BiasRing<T, kQueries, Config::kKeys, Config::kHeadSize <= 64 ? 2 : 1> bias_ring;
  SlabStatistics statistics[kStages][kQueries / kSlabRows];
  Ring<kStages, ReadBy::kLanes> ring;
  Mailbox<Step> steps;
  Trimmer trimmer;

  JK_DEVICE void init() {
    bias_ring.init(Team::kConsumerWarps);
    ring.init(2, Team::kConsumerWarps);  // The queries' side and the keys' arrive apart.
    steps.init(Team::kConsumerWarps);
  }
};

template <class Config>
JK_DEVICE void load(const Params& params, Shared<Config>& shared, const Step& step,
                    Cursor<kStages> at) {
  const Problem& problem = params.problem;
  const TileSource query_side = TileSource::of(problem.query_lengths, step.band.rows, step.batch,
                                               step.head, step.first_query);
  const TileSource key_side =
      TileSource::of(problem.key_lengths, step.band.columns, step.batch,
                     step.head / problem.sizes.gqa_group_size(), step.first_key);
  auto &queries = shared.queries[at.stage], &out_grads = shared.out_grads[at.stage];
  auto &keys = shared.keys[at.stage], &values = shared.values[at.stage];
  Barrier& filled = shared.ring.acquire(at);

  Barrier& of_queries =
      shared.trimmer.expect(filled, 2 * sizeof queries + sizeof shared.statistics[0],
                            query_side.kept_rows, queries, out_grads);
  load_tile(queries, params.query, query_side.origin, of_queries);
  load_tile(out_grads, params.out_grad, query_side.origin, of_queries);
  load_bytes(shared.statistics[at.stage],
             params.statistics.at(problem.sequence(step.batch, step.head), step.first_query),
             of_queries);

  Barrier& of_keys =
      shared.trimmer.expect(filled, 2 * sizeof keys, key_side.kept_rows, keys, values);
  load_tile(keys, params.key, key_side.origin, of_keys);
  load_tile(values, params.value, key_side.origin, of_keys);
}

template <class Config>
JK_DEVICE void produce(const Params& params, Shared<Config>& shared) {
  using Share = typename Config::Share;
  const Problem& problem = params.problem;
  Mailbox<Step>::Position step_at;
  Cursor<kStages> at;
  typename decltype(shared.bias_ring)::Position bias_at;

  for (int tile = params.queue.first(); tile < Share::count(params.sums);
       tile = params.queue.next(tile)) {
    const Share share(problem.sizes, params.sums, tile);
    bool has_bias = false;
#pragma unroll 1
    for (int index = 0; index < max(share.terms, 1); ++index) {
      const auto term = share[index];
      const Band band = Band::of(problem, term.batch);
      const Step step = {
          .coverage = index < share.terms ? term.coverage(params.blocks, band) : kNone,
          .ends_tile = index + 1 >= share.terms,
          .batch = term.batch,
          .head = term.head,
          .matrix = share.matrix,
          .first_query = term.first_query,
          .first_key = term.first_key,
          .scale = problem.scale[term.batch],
          .band = band};
      if (step.is_visible() || step.ends_tile) shared.steps.send(step_at, step);
      if (!step.is_visible()) continue;
      load(params, shared, step, at);
      at.advance();
      if (has_bias) continue;
      shared.bias_ring.load(bias_at, params.bias, problem.bias_matrix(step.batch, step.head),
                            step.first_query, step.first_key);
      bias_at.advance();
      has_bias = true;
    }
  }
  shared.steps.send(step_at, Step{});
}

template <class Config>
JK_DEVICE void consume(const Params& params, Shared<Config>& shared, int index) {
  using T = typename Config::Element;
  constexpr int kParts = Config::kKeys / kPartKeys;
  const Problem& problem = params.problem;
  const int group_row = index * kWarpgroupRows, row = group_row + warp_in_group() * kSlabRows;
  Mailbox<Step>::Position step_at;
  Cursor<kStages> at;
  typename decltype(shared.bias_ring)::Position bias_at;
  bool has_bias = false;
  Fragment<kPartKeys> sums[kParts];
  repeat<kParts>([&](int part) { sums[part].clear(); });

  const auto add = [&](const Step& step) {
    shared.ring.wait(at);
    repeat<kParts>([&](int part) {
      const int column = part * kPartKeys;
      Fragment<kPartKeys> products, grads;
      start_gemm<Config::kHeadSize>(products, shared.queries[at.stage].rows(group_row),
                                    shared.keys[at.stage].rows(column));
      start_gemm<Config::kHeadSize>(grads, shared.out_grads[at.stage].rows(group_row),
                                    shared.values[at.stage].rows(column));
      const auto bias = shared.bias_ring.wait(bias_at);
      finish<0>(products, grads);
      const Patch<Rows::kQueries> patch = {step.batch, step.head, step.first_query + row,
                                           step.first_key + column};
      Differentiation<Cap::kApplies>{problem, params.mask_bits, step.band, step.scale,
                                     /*is_shifted=*/true}
          .run<T, Upstream::kBias>(patch, step.coverage == kSome,
                                   shared.statistics[at.stage] + row / kSlabRows, products, grads,
                                   bias);
      sums[part].combine(grads, std::plus());
    });
    shared.ring.release(at);
    at.advance();
  };

  for (Step step; step = shared.steps.receive(step_at), step.is_visible() || step.ends_tile;) {
    if (step.is_visible()) add(step);
    has_bias |= step.is_visible();
    if (!step.ends_tile) continue;
    if (has_bias) {
      shared.bias_ring.release(bias_at);
      bias_at.advance();
      has_bias = false;
    }
    repeat<kParts>([&](int part) {
      write_sums<T>(params.sums, sums[part], step.matrix, step.first_query + row,
                    step.first_key + part * kPartKeys);
      sums[part].clear();
    });
  }
}

template <class Config>
__global__ void __launch_bounds__(Team::kThreads, 1)
    bias_grad(const __grid_constant__ Params params) {
  Team::run<Shared<Config>>(
      params.problem.has_lengths(), [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) { consume(params, shared, index); });
}

}  // namespace

void bias_grad_sm90(const Pass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  const PartialSums& sums = gradients.bias;
  const auto run = [&]<class Config>(Config) {
    const int tiles = Config::Share::count(sums);
    const unsigned blocks = std::min(tiles, multiprocessor_count());
    const WorkQueue queue = WorkQueue::start(tiles, problem.has_uneven_tiles(),
                                             pass.workspace.tile_counter, pass.stream);
    launch(
        bias_grad<Config>, {blocks, Team::kThreads, sizeof(Shared<Config>)}, pass.stream,
        Params{tensor_map(problem.query, kQueries), tensor_map(problem.key, Config::kKeys),
               tensor_map(problem.value, Config::kKeys), tensor_map(gradients.out, kQueries),
               tensor_map(problem.bias, kQueries), problem, pass.workspace.mask_bits,
               map_blocks(pass, Config::Share::tiling()), pass.workspace.statistics, sums, queue});
  };
  with_floating_type<2>(problem.type, [&]<class T>() {
    problem.sizes.widest_head() <= 64 ? run(Shape<T, 64>()) : run(Shape<T, 128>());
  });
}

}  // namespace jaxkern::attention

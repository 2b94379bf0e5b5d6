// The main kernel of attention's backward pass on Hopper.
//
// A block owns one tile of keys after another. It keeps their gradients in registers and steps
// through the blocks of queries, of all heads in the group, that see them. Scores are transposed,
// a row for each key, so that weights and score gradients leave one product in the layout that
// the next one takes:
//
//   weights     = exp(scale * keys @ queries.T - log_sum)     value_grad += weights @ out_grads
//   score_grads = weights * (values @ out_grads.T - delta)    key_grad += score_grads @ queries
//   query_sums += score_grads.T @ keys
//
// The last product sums over both consumers' keys. It runs one step late, so that neither consumer
// waits for the other and one's arithmetic can hide behind the other's products.
#pragma once

#include <functional>

#include "attention/backward_passes.cuh"
#include "attention/schedule.h"
#include "attention/visibility.h"
#include "sm90/roles.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::attention::backward {

using namespace sm90;
using Team = Roles<2>;

// How two consumers divide a block's products.
template <class Config>
struct Division {
  static constexpr BlockShape kShape = block_shape(Config::kHeadSize);
  static constexpr int kKeys = kShape.keys;
  static constexpr int kQueries = kShape.queries;

  // Wide heads leave registers for 64 keys in all. Each consumer then scores half of the queries,
  // the weights meet in shared memory, and each consumer sums half of the gradients' columns.
  static constexpr bool kSharesKeys = kKeys == kWarpgroupRows;
  static constexpr int kScoreColumns = kSharesKeys ? kQueries / 2 : kQueries;
  static constexpr int kKeyGradColumns = kSharesKeys ? Config::kHeadSize / 2 : Config::kHeadSize;

  // The query gradient is halved by rows where there are enough, or else by columns.
  static constexpr bool kHalvesQueryRows = kQueries > kWarpgroupRows;
  static constexpr int kQueryGradColumns = kHalvesQueryRows ? kShape.columns : kShape.columns / 2;
};

struct Params {
  CUtensorMap query, key, value, out_grad;
  Problem problem;
  Gradients gradients;
  Workspace workspace;
  Schedule schedule;
};

// One tile of keys, or a split of its steps. A job without steps ends the kernel.
struct Job {
  int batch, key_head, first_key;
  Range query_blocks;
  int head, query_block, steps;  // The next step, and how many remain.
  Visibility visibility;
  float scale;

  JK_DEVICE void advance() {
    --steps;
    if (++query_block == query_blocks.end) {
      query_block = query_blocks.begin;
      ++head;
    }
  }
};

template <class Config>
struct Shared : Division<Config> {
  using T = typename Config::Element;
  using D = Division<Config>;
  using KeyTile = Tile<T, D::kKeys, Config::kHeadSize>;
  using QueryTile = Tile<T, D::kQueries, Config::kHeadSize>;
  using ScoreTile = Tile<T, D::kKeys, D::kQueries>;
  using StepStatistics = SlabStatistics[D::kQueries / kSlabRows];

  KeyTile keys, values;
  QueryTile queries[Config::kStages], out_grads[Config::kStages];
  ScoreTile scores[2][D::kSharesKeys ? 2 : 1];  // The gradients, then any weights.
  StepStatistics statistics[Config::kStages];
  Ring<1> key_ring;
  Ring<Config::kStages> query_ring;
  Ring<2> score_ring;
  Mailbox<Job> jobs;

  JK_DEVICE void init() {
    key_ring.init(1, Team::kConsumerWarps);
    query_ring.init(1, Team::kConsumerWarps);
    score_ring.init(Team::kConsumerWarps, Team::kConsumerWarps);
    jobs.init(Team::kConsumerWarps);
  }
};

template <class Config>
JK_DEVICE Job make_job(const Params& params, int ticket) {
  using D = Division<Config>;
  const Problem& problem = params.problem;
  const int splits = params.workspace.splits;
  const auto [sequence, rank] = params.schedule[ticket];
  Job job;
  job.batch = sequence / problem.sizes.key_heads;
  job.key_head = sequence % problem.sizes.key_heads;
  job.first_key = rank / splits * D::kKeys;
  job.visibility = Visibility::of(problem, job.batch);
  job.query_blocks =
      job.visibility.query_blocks({job.first_key, job.first_key + D::kKeys}, D::kQueries);
  job.scale = problem.scale[job.batch];

  const int all_steps = problem.sizes.group_size() * job.query_blocks.size();
  const int share = ceil_div(all_steps, splits);
  const int first_step = rank % splits * share;
  job.head = job.key_head * problem.sizes.group_size() + first_step / job.query_blocks.size();
  job.query_block = job.query_blocks.begin + first_step % job.query_blocks.size();
  job.steps = min(share, all_steps - first_step);
  return job;
}

template <class Config>
JK_DEVICE void produce(const Params& params, Shared<Config>& shared) {
  using S = Shared<Config>;
  const Workspace& workspace = params.workspace;
  Mailbox<Job>::Position job_at;
  Cursor<1> key_at;
  Cursor<Config::kStages> query_at;

  const auto load_step = [&](Job& job) {
    const TileOrigin origin = {job.query_block * S::kQueries, job.head, job.batch};
    const int sequence = job.batch * params.problem.sizes.heads + job.head;
    Barrier& filled = shared.query_ring.acquire_for_copy(
        query_at, 2 * sizeof(typename S::QueryTile) + sizeof(typename S::StepStatistics));
    load_tile(shared.queries[query_at.stage], params.query, origin, filled);
    load_tile(shared.out_grads[query_at.stage], params.out_grad, origin, filled);
    load_bytes(shared.statistics[query_at.stage], workspace.statistics.at(sequence, origin.row),
               filled);
    query_at.advance();
    job.advance();
  };

  for (int ticket = blockIdx.x; ticket < params.schedule.size();
       ticket = next_ticket(ticket, workspace.ticket_counter)) {
    Job job = make_job<Config>(params, ticket);
    if (job.steps <= 0) continue;  // A short tile has fewer steps than splits.
    shared.jobs.send(job_at, job);

    // The previous keys stay in use until their job's very end.
    const TileOrigin origin = {job.first_key, job.key_head, job.batch};
    prefetch_tile<typename S::KeyTile>(params.key, origin);
    prefetch_tile<typename S::KeyTile>(params.value, origin);
    load_step(job);
    Barrier& filled = shared.key_ring.acquire_for_copy(key_at, 2 * sizeof(typename S::KeyTile));
    load_tile(shared.keys, params.key, origin, filled);
    load_tile(shared.values, params.value, origin, filled);
    key_at.advance();
#pragma unroll 1
    while (job.steps > 0) load_step(job);
  }
  shared.jobs.send(job_at, Job{});
}

template <class Config>
class Consumer {
 public:
  JK_DEVICE Consumer(const Params& params, Shared<Config>& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  JK_DEVICE void run() {
    Mailbox<Job>::Position job_at;
    Cursor<1> key_at;
    while ((job_ = shared_.jobs.receive(job_at)).steps > 0) {
      key_grad_.clear();
      value_grad_.clear();
      shared_.key_ring.wait(key_at);
      step</*kHasPrevious=*/false>();
#pragma unroll 1
      while (job_.steps > 0) step();

      QueryGrad query_grad;
      start_query_grad(query_grad);
      finish<0>(query_grad);
      shared_.key_ring.release(key_at);
      key_at.advance();
      send_query_grad(query_grad);
      write_key_grads();
    }
  }

 private:
  using T = typename Config::Element;
  using D = Division<Config>;
  using Scores = Fragment<D::kScoreColumns>;
  using PackedScores = PackedFragment<T, D::kScoreColumns>;
  using KeyGrad = Fragment<D::kKeyGradColumns>;
  using QueryGrad = Fragment<D::kQueryGradColumns>;

  // Where this consumer's parts start within the block's tiles.
  JK_DEVICE int key_row() const { return D::kSharesKeys ? 0 : index_ * kWarpgroupRows; }
  JK_DEVICE int score_column() const { return D::kSharesKeys ? index_ * D::kScoreColumns : 0; }
  JK_DEVICE int key_column() const { return D::kSharesKeys ? index_ * D::kKeyGradColumns : 0; }
  JK_DEVICE int query_row() const { return D::kHalvesQueryRows ? index_ * kWarpgroupRows : 0; }
  JK_DEVICE int query_column() const {
    return D::kHalvesQueryRows ? 0 : index_ * D::kQueryGradColumns;
  }

  template <bool kHasPrevious = true>
  JK_DEVICE void step() {
    const auto& queries = shared_.queries[query_at_.stage];
    const auto& out_grads = shared_.out_grads[query_at_.stage];
    shared_.query_ring.wait(query_at_);

    // Loads from shared memory queue up behind running products. Where registers allow, the
    // statistics come first, and the product then starts from -delta.
    constexpr bool kPreloads = D::kScoreColumns <= 64;
    Scores weights, score_grads, log2_sums;
    if constexpr (kPreloads) {
      log2_sums = spread(&SlabStatistics::log2_sum);
      score_grads = spread(&SlabStatistics::minus_delta);
    }
    start_product<Config::kHeadSize>(weights, shared_.keys.rows(key_row()),
                                     queries.rows(score_column()));
    start_adding_product<Config::kHeadSize>(score_grads, shared_.values.rows(key_row()),
                                            out_grads.rows(score_column()), /*adds=*/kPreloads);

    finish<1>(weights);
    if constexpr (!kPreloads) log2_sums = spread(&SlabStatistics::log2_sum);
    const float exponent_scale = job_.scale * kLog2E;
    weights.combine(log2_sums, [=](float score, float log2_sum) {
      return fast_exp2(fmaf(score, exponent_scale, -log2_sum));
    });
    hide(weights);

    finish<0>(score_grads);
    if constexpr (!kPreloads)
      score_grads.combine(spread(&SlabStatistics::minus_delta), std::plus());
    score_grads.combine(weights, std::multiplies());
    PackedScores packed_weights = weights.template pack<T>();
    PackedScores packed_grads = score_grads.template pack<T>();
    share(packed_grads, packed_weights);

    QueryGrad query_grad;
    if constexpr (kHasPrevious) start_query_grad(query_grad);
    if constexpr (D::kSharesKeys) {
      shared_.score_ring.wait(write_at_);
      const auto& [all_grads, all_weights] = shared_.scores[write_at_.stage];
      start_adding_product<D::kQueries>(value_grad_, all_weights.rows(),
                                        out_grads.columns(key_column()));
      start_adding_product<D::kQueries>(key_grad_, all_grads.rows(), queries.columns(key_column()));
    } else {
      start_adding_product<D::kQueries>(value_grad_, packed_weights, out_grads.columns());
      start_adding_product<D::kQueries>(key_grad_, packed_grads, queries.columns());
    }
    write_at_.advance();

    if constexpr (kHasPrevious) {
      finish<2>(query_grad);
      send_query_grad(query_grad);
    }
    query_sums_ = params_.workspace.query_sums.at(
        job_.batch * params_.problem.sizes.heads + job_.head,
        job_.query_block * D::kQueries + query_row() + warp_row_, query_column());
    job_.advance();
    finish<0>(value_grad_, key_grad_);
    shared_.query_ring.release(query_at_);
    query_at_.advance();
  }

  // One statistic of each query, repeated down the query's column.
  JK_DEVICE Scores spread(float4 (SlabStatistics::*statistic)[4]) const {
    const SlabStatistics* slabs = shared_.statistics[query_at_.stage] + score_column() / kSlabRows;
    Scores columns;
#pragma unroll
    for (int slab = 0; slab < D::kScoreColumns / kSlabRows; ++slab) {
      const auto [a, b, c, d] = (slabs[slab].*statistic)[lane_in_quad()];
      columns.set_vector(2 * slab, {a, b, a, b});
      columns.set_vector(2 * slab + 1, {c, d, c, d});
    }
    return columns;
  }

  JK_DEVICE void hide(Scores& weights) const {
    const int first_key = job_.first_key + key_row() + warp_row_;
    const int first_query = job_.query_block * D::kQueries + score_column();
    if (job_.visibility.shows_all({first_query, first_query + D::kScoreColumns},
                                  {first_key, first_key + kFragmentRows})) {
      return;
    }
    weights.for_each([&](float& weight, int half, int column) {
      const Range seeing = job_.visibility.queries_of(first_key + fragment_row(half));
      if (column < seeing.relative_to(first_query + fragment_first_column()).begin) weight = 0;
    });
  }

  JK_DEVICE void share(const PackedScores& score_grads, const PackedScores& weights) {
    Barrier& filled = shared_.score_ring.acquire(write_at_);
    auto& tiles = shared_.scores[write_at_.stage];
    tiles[0].store(score_grads, key_row() + warp_row_, score_column());
    if constexpr (D::kSharesKeys) tiles[1].store(weights, warp_row_, score_column());
    publish_to_async_units();
    __syncwarp();
    filled.arrive_for_warp();
  }

  JK_DEVICE void start_query_grad(QueryGrad& query_grad) {
    shared_.score_ring.wait(read_at_);
    start_product<D::kKeys>(query_grad, shared_.scores[read_at_.stage][0].columns(query_row()),
                            shared_.keys.columns(query_column()));
  }

  JK_DEVICE void send_query_grad(const QueryGrad& query_grad) {
    shared_.score_ring.release(read_at_);
    read_at_.advance();
    add_atomically(query_sums_, query_grad);
  }

  template <int kColumns>
  static JK_DEVICE void add_atomically(float4* sums, const Fragment<kColumns>& fragment) {
    if (!sums) return;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float4 v = fragment.vector(i);
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + i * kWarpSize +
                                                                         lane_index()),
                   "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
    }
  }

  JK_DEVICE void write_key_grads() {
    const Sizes& sizes = params_.problem.sizes;
    const Workspace& workspace = params_.workspace;
    const int first_key = job_.first_key + key_row() + warp_row_;
    if (workspace.splits > 1) {
      const int sequence = job_.batch * sizes.key_heads + job_.key_head;
      add_atomically(workspace.key_sums.at(sequence, first_key, key_column()), key_grad_);
      add_atomically(workspace.value_sums.at(sequence, first_key, key_column()), value_grad_);
      return;
    }
    const auto view = [&](Heads heads) {
      return heads.view<T>(job_.batch, job_.key_head, first_key, key_column());
    };
    store(key_grad_, {job_.scale, job_.scale}, view(like_key(params_.gradients.key, sizes)));
    store(value_grad_, {1, 1}, view(like_value(params_.gradients.value, sizes)));
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int index_;
  const int warp_row_ = warp_in_group() * kFragmentRows;

  Cursor<Config::kStages> query_at_;
  Cursor<2> write_at_, read_at_;  // In the ring of scores.

  Job job_;
  float4* query_sums_;  // Where this warp's part of the previous step's query gradient goes.
  KeyGrad key_grad_, value_grad_;
};

template <class Config>
__global__ void __launch_bounds__(Team::kThreads, 1) kernel(const __grid_constant__ Params params) {
  Team::run<Shared<Config>>(
      [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) { Consumer<Config>(params, shared, index).run(); });
}

template <class Config>
void launch_kernel(const Problem& problem, const Gradients& gradients, const Workspace& workspace,
                   cudaStream_t stream) {
  using D = Division<Config>;
  const Sizes& sizes = problem.sizes;
  // Queries, output gradients and float32 sums.
  const int64_t bytes_per_head = int64_t{8} * sizes.queries * D::kShape.columns;
  const Schedule schedule(sizes.batch * sizes.key_heads,
                          workspace.splits * ceil_div(sizes.keys, D::kKeys),
                          problem.is_causal ? Schedule::section_for(bytes_per_head) : 1);
  const unsigned blocks = std::min(schedule.size(), multiprocessor_count());
  launch(kernel<Config>, {blocks, Team::kThreads, sizeof(Shared<Config>)}, stream,
         Params{like_query(problem.query, sizes).tensor_map(D::kQueries),
                like_key(problem.key, sizes).tensor_map(D::kKeys),
                like_value(problem.value, sizes).tensor_map(D::kKeys),
                like_out(gradients.out, sizes).tensor_map(D::kQueries), problem, gradients,
                workspace, schedule});
}

}  // namespace jaxkern::attention::backward

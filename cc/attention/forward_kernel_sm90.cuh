// Attention's forward pass on Hopper.
//
// A block takes one tile of queries after another, 64 rows to each consumer, and streams blocks
// of keys and values past it. A consumer's step starts two products, this block's scores and the
// previous block's weighted values, and runs the softmax while the second is under way. Steps run
// on across tiles, so a tile's start and end leave the tensor cores no gap.
#pragma once

#include "attention/arrays.cuh"
#include "attention/online_softmax.cuh"
#include "attention/schedule.h"
#include "attention/visibility.h"
#include "sm90/roles.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::attention::forward {

using namespace sm90;

struct Params {
  CUtensorMap query, key, value;
  Problem problem;
  Schedule schedule;
  int* ticket_counter;
};

// One tile of queries. A job without blocks ends the kernel.
struct Job {
  int batch, head, first_query;
  Range key_blocks;
  Visibility visibility;
  float scale;
};

template <class Config>
struct Shared {
  using T = typename Config::Element;
  using QueryTile = Tile<T, kWarpgroupRows, Config::kHeadSize>;
  using KeyTile = Tile<T, Config::kBlockKeys, Config::kHeadSize>;

  QueryTile queries[Config::kConsumers];
  KeyTile keys[Config::kStages];
  KeyTile values[Config::kStages];
  Ring<1> query_rings[Config::kConsumers];
  Ring<Config::kStages> key_ring, value_ring;
  Mailbox<Job> jobs;

  JK_DEVICE void init() {
    constexpr int kReaders = Roles<Config::kConsumers>::kConsumerWarps;
    for (auto& ring : query_rings) ring.init(1, kWarpsPerGroup);
    key_ring.init(1, kReaders);
    value_ring.init(1, kReaders);
    jobs.init(kReaders);
  }
};

template <class Config>
JK_DEVICE Job make_job(const Params& params, int ticket) {
  constexpr int kTileQueries = Config::kConsumers * kWarpgroupRows;
  const Problem& problem = params.problem;
  const auto [sequence, rank] = params.schedule[ticket];
  Job job;
  job.batch = sequence / problem.sizes.heads;
  job.head = sequence % problem.sizes.heads;
  job.first_query = (params.schedule.tiles_per_sequence() - 1 - rank) * kTileQueries;
  job.visibility = Visibility::of(problem, job.batch);
  job.key_blocks = job.visibility.key_blocks({job.first_query, job.first_query + kTileQueries},
                                             Config::kBlockKeys);
  job.scale = problem.scale[job.batch];
  return job;
}

template <class Config>
JK_DEVICE void produce(const Params& params, Shared<Config>& shared) {
  using QueryTile = typename Shared<Config>::QueryTile;
  Mailbox<Job>::Position job_at;
  Cursor<1> query_at;
  Cursor<Config::kStages> block_at;

  for (int ticket = blockIdx.x; ticket < params.schedule.size();
       ticket = next_ticket(ticket, params.ticket_counter)) {
    const Job job = make_job<Config>(params, ticket);
    const int key_head = job.head / params.problem.sizes.group_size();
    const auto query_origin = [&](int consumer) {
      return TileOrigin{job.first_query + consumer * kWarpgroupRows, job.head, job.batch};
    };
    const auto load_block = [&](auto& tiles, auto& ring, const CUtensorMap& source, int block) {
      load_tile(tiles[block_at.stage], source, {block * Config::kBlockKeys, key_head, job.batch},
                ring.acquire_for_copy(block_at, sizeof tiles[0]));
    };

    shared.jobs.send(job_at, job);
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      prefetch_tile<QueryTile>(params.query, query_origin(consumer));
    }
#pragma unroll 1
    for (int block = job.key_blocks.begin; block < job.key_blocks.end; ++block) {
      load_block(shared.keys, shared.key_ring, params.key, block);
      // After the first keys, since the previous queries may be in use for longer.
      if (block == job.key_blocks.begin) {
        for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
          load_tile(shared.queries[consumer], params.query, query_origin(consumer),
                    shared.query_rings[consumer].acquire_for_copy(query_at, sizeof(QueryTile)));
        }
        query_at.advance();
      }
      load_block(shared.values, shared.value_ring, params.value, block);
      block_at.advance();
    }
  }
  shared.jobs.send(job_at, Job{});
}

template <class Config>
class Consumer {
 public:
  JK_DEVICE Consumer(const Params& params, Shared<Config>& shared, int index)
      : problem_(params.problem), shared_(shared), index_(index), turns_(index) {}

  JK_DEVICE void run() {
    job_ = shared_.jobs.receive(job_at_);
    fetch_queries();
    step</*kHasPrevious=*/false>(true);

    // One loop for all tiles: with a nested one, ptxas keeps two copies of `out_` and spills.
    while (true) {
      const bool starts_tile = job_.key_blocks.size() == 0;
      if (starts_tile) {
        previous_rows_ = rows();
        job_ = shared_.jobs.receive(job_at_);
        if (job_.key_blocks.size() == 0) break;
        fetch_queries();
      }
      step(starts_tile);
    }
    start_values();
    finish_values();
    write_results(softmax_.totals());
  }

 private:
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  using Scores = Fragment<kBlockKeys>;

  // The 16 queries of this warp.
  struct Rows {
    int batch, head, first;
  };

  JK_DEVICE Rows rows() const {
    return {job_.batch, job_.head, job_.first_query + index_ * kWarpgroupRows + warp_row_};
  }

  JK_DEVICE void fetch_queries() {
    shared_.query_rings[index_].wait(query_at_);
    query_at_.advance();
    if constexpr (Config::kQueriesInRegisters) queries_ = shared_.queries[index_].load(warp_row_);
  }

  // If this block starts a tile, the previous block's values end the previous tile.
  template <bool kHasPrevious = true>
  JK_DEVICE void step(bool starts_tile) {
    Scores scores;
    shared_.key_ring.wait(key_at_);
    turns_.wait();
    start_scores(scores);
    if constexpr (kHasPrevious) start_values();
    turns_.pass();

    OnlineSoftmax::Totals previous_totals;
    if (starts_tile) {
      previous_totals = softmax_.totals();
      softmax_ = {};
      first_edge_block_ =
          job_.scale < 0 ? 0 : job_.visibility.keys_of(rows().first).end / kBlockKeys;
    }

    finish<kHasPrevious>(scores);
    shared_.key_ring.release(key_at_);
    key_at_.advance();
    const int block = job_.key_blocks.begin++;
    if (Config::kQueriesInRegisters ? starts_tile : job_.key_blocks.size() == 0) {
      shared_.query_rings[index_].release(query_at_);
    }

    if (block >= first_edge_block_) adjust(scores, block * kBlockKeys);
    // The sign has gone to the scores, and a zero would turn hidden ones into NaN.
    const float exponent_scale = fmaf(fabsf(job_.scale), kLog2E, FLT_MIN);
    correction_ = softmax_.raise_maximum(scores, exponent_scale);

    // This wait is long over. Its loop keeps ptxas from hoisting the next one above the maximum.
    if constexpr (kHasPrevious) shared_.value_ring.wait(value_at_);
    softmax_.shift(scores, exponent_scale);
    if constexpr (kHasPrevious) finish_values();
    softmax_.exponentiate(scores);
    weights_ = scores.template pack<T>();
    weights_start_tile_ = starts_tile;

    if (kHasPrevious && starts_tile) write_results(previous_totals);
  }

  JK_DEVICE void start_scores(Scores& scores) {
    const auto keys = shared_.keys[key_at_.stage].rows();
    if constexpr (Config::kQueriesInRegisters) {
      start_product<kHeadSize>(scores, queries_, keys);
    } else {
      start_product<kHeadSize>(scores, shared_.queries[index_].rows(), keys);
    }
  }

  // Applies the scale's sign and hides keys.
  JK_DEVICE void adjust(Scores& scores, int first_key) const {
    const int first_query = rows().first;
    if (job_.scale < 0) scores.for_each([](float& score, int, int) { score = -score; });
    scores.for_each([&](float& score, int half, int column) {
      const Range visible = job_.visibility.keys_of(first_query + fragment_row(half));
      if (column >= visible.relative_to(first_key + fragment_first_column()).end) {
        score = -kInfinity;
      }
    });
  }

  JK_DEVICE void start_values() {
    out_.scale_rows(correction_);
    pin(out_);
    shared_.value_ring.wait(value_at_);
    start_adding_product<kBlockKeys>(out_, weights_, shared_.values[value_at_.stage].columns(),
                                     /*adds=*/!weights_start_tile_);
  }

  JK_DEVICE void finish_values() {
    finish<0>(out_);
    shared_.value_ring.release(value_at_);
    value_at_.advance();
  }

  JK_DEVICE void write_results(const OnlineSoftmax::Totals& totals) const {
    const auto [batch, head, first] = previous_rows_;
    const Sizes& sizes = problem_.sizes;
    store(totals.log_sum, problem_.residual + problem_.row_index(batch, first, head), sizes.heads,
          sizes.queries - first);
    store(out_, totals.normalizer, like_out(problem_.out, sizes).view<T>(batch, head, first));
  }

  const Problem& problem_;
  Shared<Config>& shared_;
  const int index_;
  const int warp_row_ = warp_in_group() * kFragmentRows;
  const Turns<Config::kConsumers, Config::kTakesTurns> turns_;

  Mailbox<Job>::Position job_at_;
  Cursor<1> query_at_;
  Cursor<Config::kStages> key_at_, value_at_;

  Job job_;               // Its key blocks are those that remain.
  int first_edge_block_;  // Blocks before it need no adjust().
  Rows previous_rows_;
  PackedFragment<T, kHeadSize> queries_;
  OnlineSoftmax softmax_;
  Fragment<kHeadSize> out_;

  // Of the block whose values come next.
  PackedFragment<T, kBlockKeys> weights_;
  RowValues correction_;
  bool weights_start_tile_;
};

template <class Config>
__global__ void __launch_bounds__(Roles<Config::kConsumers>::kThreads, 1)
    kernel(const __grid_constant__ Params params) {
  Roles<Config::kConsumers>::template run<Shared<Config>>(
      [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) { Consumer<Config>(params, shared, index).run(); });
}

template <class Config>
void launch_kernel(const Problem& problem, int* ticket_counter, cudaStream_t stream) {
  const Sizes& sizes = problem.sizes;
  const int64_t bytes_per_key_head = int64_t{2} * sizes.keys * (sizes.head_size + sizes.value_size);
  const int key_heads_at_once = problem.is_causal ? Schedule::section_for(bytes_per_key_head) : 1;
  const Schedule schedule(sizes.batch * sizes.heads,
                          ceil_div(sizes.queries, Config::kConsumers * kWarpgroupRows),
                          int64_t{key_heads_at_once} * sizes.group_size());
  const unsigned blocks = std::min(schedule.size(), multiprocessor_count());

  // Tiles of equal length are dealt round the grid, which saves clearing a counter.
  const bool needs_counter = problem.is_causal && schedule.size() > blocks;
  if (needs_counter) check(cudaMemsetAsync(ticket_counter, 0, sizeof(int), stream), "clear memory");

  launch(kernel<Config>, {blocks, Roles<Config::kConsumers>::kThreads, sizeof(Shared<Config>)},
         stream,
         Params{like_query(problem.query, sizes).tensor_map(kWarpgroupRows),
                like_key(problem.key, sizes).tensor_map(Config::kBlockKeys),
                like_value(problem.value, sizes).tensor_map(Config::kBlockKeys), problem, schedule,
                needs_counter ? ticket_counter : nullptr});
}

}  // namespace jaxkern::attention::forward

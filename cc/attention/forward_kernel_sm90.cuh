// Attention's forward pass on Hopper.
//
// A block takes one tile of queries after another, 64 rows to each consumer, and streams blocks
// of keys and values past it. A consumer's step starts two products, this block's scores and the
// previous block's weighted values, and runs the softmax while the second is under way. Steps run
// on across tiles, so a tile's start and end leave the tensor cores no gap.
#pragma once

#include "attention/dropout.cuh"
#include "attention/hiding.cuh"
#include "attention/online_softmax.cuh"
#include "attention/schedule.h"
#include "attention/stages.h"
#include "attention/tensor_maps_sm90.h"
#include "sm90/roles.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::attention::forward {

using namespace sm90;

struct Params {
  TensorMap query, key, value;
  Problem problem;
  MaskBits mask_bits;
  BlockLists lists;
  Schedule schedule;
  int* ticket_counter;
};

// One tile of queries. A job without steps ends the kernel.
struct Job {
  int batch, head, first_query;
  float scale;
  Band band;
  Walk walk;
};

template <class Config>
inline constexpr Tiling kTiling = {Rows::kQueries, Config::kConsumers * kWarpgroupRows,
                                   Config::kBlockKeys};

template <class Config>
struct Shared {
  using T = typename Config::Element;
  using QueryTile = sm90::Tile<T, kWarpgroupRows, Config::kHeadSize>;
  using KeyTile = sm90::Tile<T, Config::kBlockKeys, Config::kHeadSize>;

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
  constexpr Tiling tiling = kTiling<Config>;
  const Problem& problem = params.problem;
  const auto [batch, head, tile] = locate(params.schedule[ticket], tiling, problem.sizes,
                                          Config::kIsGeneral && takes_batch_first(problem));
  const Band band = Band::of(problem, batch);
  const Walk walk =
      tiling.walk(band, Config::kIsGeneral ? params.lists : BlockLists{}, batch, head, tile);
  return {batch, head, tile * tiling.tile_rows, problem.scale[batch], band, walk};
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
      return TileOrigin{job.first_query + consumer * kWarpgroupRows, job.band.rows, job.head,
                        job.batch};
    };
    const auto load_block = [&](auto& tiles, auto& ring, const TensorMap& source, int block) {
      load_tile(tiles[block_at.stage], source,
                {block * Config::kBlockKeys, job.band.columns, key_head, job.batch},
                ring.acquire_for_copy(block_at, sizeof tiles[0]));
    };

    shared.jobs.send(job_at, job);
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      prefetch_tile<QueryTile>(params.query, query_origin(consumer));
    }
#pragma unroll 1
    for (int step = job.walk.steps.begin; step < job.walk.steps.end; ++step) {
      const int block = job.walk[step].index;
      load_block(shared.keys, shared.key_ring, params.key, block);
      // After the first keys, since the previous queries may be in use for longer.
      if (step == job.walk.steps.begin) {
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
      : params_(params), problem_(params.problem), shared_(shared), index_(index), turns_(index) {}

  JK_DEVICE void run() {
    receive_job();
    fetch_queries();
    step</*kHasPrevious=*/false>(true);

    // One loop for all tiles: with a nested one, ptxas keeps two copies of `out_` and spills.
    while (true) {
      const bool starts_tile = is_done();
      if (starts_tile) {
        previous_rows_ = rows();
        receive_job();
        if (is_done()) break;
        fetch_queries();
      }
      step(starts_tile);
    }
    start_values();
    finish_values();
    write_results(denominators());
  }

 private:
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  using Scores = Fragment<kBlockKeys>;

  // The 16 queries of this warp.
  struct Queries {
    int batch, head, first;
  };

  JK_DEVICE Queries rows() const {
    return {job_.batch, job_.head, job_.first_query + index_ * kWarpgroupRows + warp_row_};
  }

  JK_DEVICE void receive_job() {
    job_ = shared_.jobs.receive(job_at_);
    if constexpr (!Config::kIsGeneral) job_.walk.list = nullptr;
    // Nobody reads the rows past the array's end, so they need not slow a tile down with hiding.
    if (job_.band.rows == problem_.sizes.queries) job_.band.rows = 2 * kMaxLength;
  }

  JK_DEVICE bool is_done() const { return job_.walk.steps.size() == 0; }

  JK_DEVICE Exponents signed_exponents() const {
    return Config::kIsGeneral ? Exponents::of(problem_, job_.scale)
                              : Exponents::of_plain(job_.scale);
  }

  JK_DEVICE Denominators denominators() const { return softmax_.denominators(signed_exponents()); }

  JK_DEVICE void fetch_queries() {
    shared_.query_rings[index_].wait(query_at_);
    query_at_.advance();
    if constexpr (Config::kQueriesInRegisters) queries_ = shared_.queries[index_].load(warp_row_);
  }

  // If this block starts a tile, the previous block's values end the previous tile.
  template <bool kHasPrevious = true>
  JK_DEVICE void step(bool starts_tile) {
    const Block block = job_.walk[job_.walk.steps.begin++];
    Scores scores;
    shared_.key_ring.wait(key_at_);
    turns_.wait();
    start_scores(scores);
    if constexpr (kHasPrevious) start_values();
    turns_.pass();

    const Patch<Rows::kQueries> patch = {job_.batch, job_.head, rows().first,
                                         block.index * kBlockKeys};
    if constexpr (Config::kIsGeneral) prefetch_bias<T, kBlockKeys>(problem_, patch);
    Denominators previous;
    if (starts_tile) {
      previous = denominators();
      softmax_ = {};
      ready_blocks_ =
          job_.band.full_blocks({patch.first_row, patch.first_row + kSlabRows}, kBlockKeys);
      if (signed_exponents().factor < 0) ready_blocks_.end = 0;
    }

    finish<kHasPrevious>(scores);
    shared_.key_ring.release(key_at_);
    key_at_.advance();
    if (Config::kQueriesInRegisters ? starts_tile : is_done()) {
      shared_.query_rings[index_].release(query_at_);
    }

    if constexpr (Config::kIsGeneral) make_scores<T>(problem_, job_.scale, patch, scores);
    if (!ready_blocks_.contains(block.index) || block.is_mixed) adjust(patch, block, scores);
    const Exponents exponents = OnlineSoftmax::positive(signed_exponents());
    correction_ = softmax_.raise_maximum(scores, exponents);

    // This wait is long over. Its loop keeps ptxas from hoisting the next one above the maximum.
    if constexpr (kHasPrevious) shared_.value_ring.wait(value_at_);
    softmax_.shift(scores, exponents);
    if constexpr (kHasPrevious) finish_values();
    softmax_.exponentiate(scores);
    if constexpr (Config::kIsGeneral) drop(problem_, patch, scores);
    weights_ = scores.template pack<T>();
    weights_start_tile_ = starts_tile;

    if (kHasPrevious && starts_tile) write_results(previous);
  }

  JK_DEVICE void start_scores(Scores& scores) {
    const auto keys = shared_.keys[key_at_.stage].rows();
    if constexpr (Config::kQueriesInRegisters) {
      start_product<kHeadSize>(scores, queries_, keys);
    } else {
      start_product<kHeadSize>(scores, shared_.queries[index_].rows(), keys);
    }
  }

  JK_DEVICE void adjust(Patch<Rows::kQueries> patch, Block block, Scores& scores) const {
    OnlineSoftmax::take_sign(signed_exponents(), scores);
    hide_outside(job_.band, patch, scores, -kInfinity);
    if (block.is_mixed) hide_sparse(problem_, params_.mask_bits, patch, scores, -kInfinity);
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

  JK_DEVICE void write_results(const Denominators& denominators) const {
    const auto [batch, head, first] = previous_rows_;
    write_rows<T>(problem_, out_, denominators, batch, head, first);
  }

  const Params& params_;
  const Problem& problem_;
  Shared<Config>& shared_;
  const int index_;
  const int warp_row_ = warp_in_group() * kFragmentRows;
  const Turns<Config::kConsumers, Config::kTakesTurns> turns_;

  Mailbox<Job>::Position job_at_;
  Cursor<1> query_at_;
  Cursor<Config::kStages> key_at_, value_at_;

  Job job_;             // Its steps are those that remain.
  Range ready_blocks_;  // These need no adjust(), unless they are mixed.
  Queries previous_rows_;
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
void launch_kernel(const Pass& pass) {
  const auto& [problem, workspace, stream] = pass;
  const Schedule schedule = make_schedule(problem, kTiling<Config>,
                                          2 * (problem.sizes.head_size + problem.sizes.value_size));
  const unsigned blocks = std::min(schedule.size(), multiprocessor_count());

  // Tiles of equal length are dealt round the grid, which saves clearing a counter.
  int* counter =
      problem.has_uneven_tiles() && schedule.size() > blocks ? workspace.ticket_counter : nullptr;
  if (counter) check(cudaMemsetAsync(counter, 0, sizeof(int), stream), "clear memory");

  launch(
      kernel<Config>, {blocks, Roles<Config::kConsumers>::kThreads, sizeof(Shared<Config>)}, stream,
      Params{tensor_map(problem.query, kWarpgroupRows), tensor_map(problem.key, Config::kBlockKeys),
             tensor_map(problem.value, Config::kBlockKeys), problem, workspace.mask_bits,
             list_blocks(pass, kTiling<Config>), schedule, counter});
}

}  // namespace jaxkern::attention::forward

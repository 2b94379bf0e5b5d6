// The GEMM on Hopper: persistent and warp-specialized.
//
// Two consumers share a tile of 128 x 256, and each runs its last tile's epilogue between the MMAs
// of the next. Of the producer's warps, one claims tiles and drives TMA, two gather rows, and one
// hands those rows to the tensor cores.
#pragma once

#include "common/runtime.h"
#include "gemm/epilogue/deferred.cuh"
#include "gemm/kernels.h"
#include "gemm/operand/loaders_sm90.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::gemm::hopper {

using namespace sm90;
using Team = Roles<2>;

inline constexpr int kStages = 4;

template <class Options>
struct Params {
  TensorMaps maps;
  Problem problem;
  TileScheduler scheduler;
  Options options;
};

template <Layout kLayout, class T>
struct Pipeline {
  Stage<kLayout, T> stages[kStages];
  Ring<kStages> ring;
  Barrier gathered[kStages];
  Mailbox<WorkTile> work_tiles;

  JK_DEVICE void init(bool gathers) {
    ring.init(1 + gathers, Team::kConsumerWarps);
    for (Barrier& barrier : gathered) barrier.init(kGatheringWarps * kWarpSize);
    work_tiles.init(Team::kConsumerWarps + (gathers ? kGatheringWarps + 1 : 0));
  }

  // For a whole warp of the producer, which has few registers but for the uniform ones.
  template <class Visit>
  JK_DEVICE void for_each_tile(Visit visit) {
    for (Mailbox<WorkTile>::Position at;;) {
      WorkTile tile = work_tiles.receive(at);
      for (int* field :
           {&tile.steps, &tile.first_m, &tile.rows, &tile.first_n, &tile.first_k, &tile.depth}) {
        *field = warp_uniform(*field);
      }
      if (tile.steps == 0) return;
      visit(tile);
    }
  }
};

// Tiles are claimed one at a time, so that a collective's multiprocessors delay none.
template <Layout kLayout, class T, class Options>
JK_DEVICE void produce(const Params<Options>& params, Pipeline<kLayout, T>& pipeline) {
  Mailbox<WorkTile>::Position tile_at;
  Cursor<kStages> at;
  WorkTile tile = {};
  const auto load = [&](int step) {
    load_by_tma<kLayout, T>(pipeline.stages[at.stage], params.problem, params.maps, tile, step,
                            pipeline.ring.acquire(at));
    at.advance();
  };
  do {
#pragma unroll 1
    for (int step = 0; step < tile.steps - 1; ++step) load(step);
    // While the last step waits for its stage.
    const WorkTile next = params.scheduler.locate(atomicAdd(params.scheduler.counter, 1));
    if (tile.steps > 0) load(tile.steps - 1);
    pipeline.work_tiles.send(tile_at, next);
    tile = next;
  } while (tile.steps > 0);
}

template <Layout kLayout, class T>
JK_DEVICE void gather(const Problem& problem, Pipeline<kLayout, T>& pipeline, int warp) {
  Cursor<kStages> at;
  const auto acquire = [&]() -> auto& {
    pipeline.ring.acquire(at);
    return pipeline.stages[at.stage];
  };
  pipeline.for_each_tile([&](const WorkTile& tile) {
    Gatherer<kLayout, T> gatherer(problem, tile, warp);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      gatherer.load(step, acquire);
      pipeline.gathered[at.stage].arrive_after_copies();
    }
  });
  sm80::wait_for_copies();
}

// What cp.async wrote needs a fence on its way to wgmma. In a consumer, that fence would wait for
// the epilogue's loads and stores, and in a gathering warp for the copies of later steps.
template <Layout kLayout, class T>
JK_DEVICE void relay(Pipeline<kLayout, T>& pipeline) {
  Cursor<kStages> at;
  pipeline.for_each_tile([&](const WorkTile& tile) {
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      pipeline.gathered[at.stage].wait(at.lap_parity);
      publish_to_async_units();
      pipeline.ring.filled(at).arrive_for_warp();
    }
  });
}

template <class Options, class T>
using TileEpilogue = Deferred<Epilogue<Options, T, kTileColumns>, kTileColumns>;

template <Layout kLayout, class T, class Options>
struct Shared : Pipeline<kLayout, T> {
  typename TileEpilogue<Options, T>::Inbox inboxes[Team::kConsumerWarps];
};

template <Layout kLayout, class T, class Options>
class Consumer {
 public:
  JK_DEVICE Consumer(const Params<Options>& params, Shared<kLayout, T, Options>& shared, int index)
      : problem_(params.problem),
        pipeline_(shared),
        first_row_(index * kWarpgroupRows),
        warp_row_(first_row_ + warp_in_group() * kFragmentRows),
        epilogue_(params.options, params.problem, shared.inboxes[warp_row_ / kFragmentRows]) {}

  JK_DEVICE void run() {
    for (;; finish_tile()) {
      const WorkTile& tile = pipeline_.work_tiles.peek(position<2>(tiles_done_));
      const int steps = warp_uniform(tile.steps);
      if (steps == 0) return epilogue_.drain();
      if (warp_uniform(tile.rows) <= first_row_) {
        skip(steps);
        continue;
      }
      epilogue_.expect(Patch::of(problem_, tile, warp_row_));
      Fragment<kTileColumns> sums;
      multiply(sums, steps);
      epilogue_.take(sums, tile.content, Patch::of(problem_, tile, warp_row_).uniform());
    }
  }

 private:
  // From a count, which takes one register where a cursor takes two.
  template <int kCount>
  static JK_DEVICE Cursor<kCount> position(uint32_t count) {
    return {count % kCount, count / kCount % 2};
  }

  JK_DEVICE Cursor<kStages> at(int offset = 0) const {
    return position<kStages>(steps_done_ + offset);
  }

  JK_DEVICE void finish_tile() {
    Cursor<2> slot = position<2>(tiles_done_++);
    pipeline_.work_tiles.discard(slot);
  }

  JK_DEVICE void multiply(Fragment<kTileColumns>& sums, int steps) {
    // The epilogue's pieces are spread over the steps, and the two consumers' alternate.
    const int span = max(steps - 1, 1);
    int step = 0, credit = first_row_ == 0 ? span / 2 : 0;
#pragma unroll 1
    do {
      pipeline_.ring.wait(at());
      start_step(sums, /*adds=*/step > 0);
      finish<1>();
      if (step > 0) pipeline_.ring.release(at(-1));
      ++steps_done_;
#pragma unroll 1
      for (credit += epilogue_.kPieces; credit >= span && epilogue_.is_pending(); credit -= span) {
        epilogue_.advance();
      }
    } while (++step < steps);
    finish<0>(sums);
    pipeline_.ring.release(at(-1));
  }

  JK_DEVICE void start_step(Fragment<kTileColumns>& sums, bool adds) {
    const auto& a = pipeline_.stages[at().stage].a;
    const auto& b = pipeline_.stages[at().stage].both_sides();
    const auto start = [&](auto left, auto right) {
      start_accumulating_gemm<kTileDepth>(sums, left, right, adds);
    };
    if constexpr (kLayout == Layout::kNN) start(a.rows(first_row_), b.columns());
    if constexpr (kLayout == Layout::kNT) start(a.rows(first_row_), b.rows());
    if constexpr (kLayout == Layout::kTN) start(a.columns(first_row_), b.columns());
  }

  // Without rows of its own, a consumer leaves the tensor cores to the other.
  JK_DEVICE void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++steps_done_) {
      pipeline_.ring.wait(at());
      pipeline_.ring.release(at());
    }
  }

  const Problem& problem_;
  Pipeline<kLayout, T>& pipeline_;
  const int first_row_, warp_row_;
  TileEpilogue<Options, T> epilogue_;
  uint32_t tiles_done_ = 0, steps_done_ = 0;
};

template <Layout kLayout, class T, class Options>
__global__ void __launch_bounds__(Team::kThreads, 1)
    kernel(const __grid_constant__ Params<Options> params) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<kLayout, T, Options>*>(shared_bytes);
  static_assert(sizeof shared <= sm90::kMaxSharedBytes);
  const bool gathers = Gathered<kLayout>::ever(params.problem);
  if (threadIdx.x == 0) {
    shared.init(gathers);
    publish_to_async_units();
  }
  __syncthreads();

  // Rows that change with every step take more.
  constexpr int kProducerRegisters = kLayout == Layout::kTN ? 56 : 40;
  const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    Team::become_producer<kProducerRegisters>();
    if (const int warp = warp_index(); warp == 0) {
      if (elect_one()) produce(params, shared);
    } else if (gathers) {
      warp == 1 ? relay(shared) : gather(params.problem, shared, warp - 2);
    }
  } else {
    Team::become_consumer<kProducerRegisters>();
    Consumer<kLayout, T, Options>(params, shared, warpgroup - 1).run();
  }
}

template <Layout kLayout, class Options>
void launch_kernel(const Problem& problem, const Options& options, Launch where) {
  const TileScheduler scheduler(problem, {kTileRows, kTileColumns, kTileDepth}, where.workspace);
  const int tiles = plan_tiles(problem.groups, scheduler, where.stream);
  const unsigned blocks = std::min(tiles, multiprocessor_count());
  with_floating_type<2>(problem.type, [&]<class T>() {
    launch(kernel<kLayout, T, Options>,
           {blocks, Team::kThreads, sizeof(Shared<kLayout, T, Options>)}, where.stream,
           Params<Options>{TensorMaps(problem), problem, scheduler, options});
  });
}

}  // namespace jaxkern::gemm::hopper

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
#include "sm90/wgmma.cuh"

namespace jaxkern::gemm::hopper {

inline constexpr int kStages = 4;

template <class Options>
struct Params {
  TensorMaps maps;
  Problem problem;
  TileScheduler scheduler;
  Options options;
};

template <Layout kLayout, class T>
struct Operands {
  Stage<kLayout, T> stages[kStages];
  Pipeline<kStages> pipeline;
  Barrier gathered[kStages];

  JK_DEVICE void init(bool gathers) {
    pipeline.ring.init(1 + gathers, Team::kConsumerWarps);
    pipeline.work_tiles.init(Team::kConsumerWarps + (gathers ? kGatheringWarps + 1 : 0));
    for (Barrier& barrier : gathered) barrier.init(kGatheringWarps * kWarpSize);
  }
};

template <Layout kLayout, class T>
JK_DEVICE void gather(const Problem& problem, Operands<kLayout, T>& shared, int warp) {
  Cursor<kStages> at;
  const auto acquire = [&]() -> auto& {
    shared.pipeline.ring.acquire(at);
    return shared.stages[at.stage];
  };
  shared.pipeline.for_each_tile([&](const WorkTile& tile) {
    Gatherer<kLayout, T> gatherer(problem, tile, warp);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      gatherer.load(step, acquire);
      shared.gathered[at.stage].arrive_after_copies();
    }
  });
  sm80::wait_for_copies();
}

// What cp.async wrote needs a fence on its way to wgmma. In a consumer, that fence would wait for
// the epilogue's loads and stores, and in a gathering warp for the copies of later steps.
template <Layout kLayout, class T>
JK_DEVICE void relay(Operands<kLayout, T>& shared) {
  Cursor<kStages> at;
  shared.pipeline.for_each_tile([&](const WorkTile& tile) {
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      shared.gathered[at.stage].wait(at.lap_parity);
      publish_to_async_units();
      shared.pipeline.ring.filled(at).arrive_for_warp();
    }
  });
}

template <class Options, class T>
using TileEpilogue = Deferred<Epilogue<Options, T, kTileColumns>, kTileColumns>;

template <Layout kLayout, class T, class Options>
struct Shared : Operands<kLayout, T> {
  typename TileEpilogue<Options, T>::Inbox inboxes[Team::kConsumerWarps];
};

template <Layout kLayout, class T, class Options>
class Consumer {
 public:
  JK_DEVICE Consumer(const Params<Options>& params, Shared<kLayout, T, Options>& shared, int index)
      : problem_(params.problem),
        shared_(shared),
        reader_(shared.pipeline),
        first_row_(index * kWarpgroupRows),
        warp_row_(first_row_ + warp_in_group() * kFragmentRows),
        epilogue_(params.options, params.problem, shared.inboxes[warp_row_ / kFragmentRows]) {}

  JK_DEVICE void run() {
    for (;; reader_.finish_tile()) {
      const WorkTile& tile = reader_.tile();
      const int steps = warp_uniform(tile.steps);
      if (steps == 0) return epilogue_.drain();
      if (warp_uniform(tile.rows) <= first_row_) {
        reader_.skip(steps);
        continue;
      }
      epilogue_.expect(Patch::of(problem_, tile, warp_row_));
      Fragment<kTileColumns> sums;
      // Never summed, but nvcc 12 serializes GEMMs into undefined registers.
      if constexpr (__CUDACC_VER_MAJOR__ < 13) sums.clear();
      multiply(sums, steps);
      epilogue_.take(sums, tile.content, Patch::of(problem_, tile, warp_row_).uniform());
    }
  }

 private:
  JK_DEVICE void multiply(Fragment<kTileColumns>& sums, int steps) {
    // The epilogue's pieces are spread over the steps, and the two consumers' alternate.
    const int span = max(steps - 1, 1);
    int step = 0, credit = first_row_ == 0 ? span / 2 : 0;
#pragma unroll 1
    do {
      start_step(sums, shared_.stages[reader_.take()], /*adds=*/step > 0);
      finish<1>();
      if (step > 0) reader_.release(/*age=*/1);
#pragma unroll 1
      for (credit += epilogue_.kPieces; credit >= span && epilogue_.is_pending(); credit -= span) {
        epilogue_.advance();
      }
    } while (++step < steps);
    finish<0>(sums);
    reader_.release();
  }

  JK_DEVICE void start_step(Fragment<kTileColumns>& sums, const Stage<kLayout, T>& stage,
                            bool adds) {
    const auto& a = stage.a;
    const auto& b = stage.both_sides();
    const auto start = [&](auto left, auto right) {
      start_accumulating_gemm<kTileDepth>(sums, left, right, adds);
    };
    if constexpr (kLayout == Layout::kNN) start(a.rows(first_row_), b.columns());
    if constexpr (kLayout == Layout::kNT) start(a.rows(first_row_), b.rows());
    if constexpr (kLayout == Layout::kTN) start(a.columns(first_row_), b.columns());
  }

  const Problem& problem_;
  Operands<kLayout, T>& shared_;
  Reader<kStages> reader_;
  const int first_row_, warp_row_;
  TileEpilogue<Options, T> epilogue_;
};

template <Layout kLayout, class T, class Options>
__global__ void __launch_bounds__(Team::kThreads, 1)
    kernel(const __grid_constant__ Params<Options> params) {
  auto& shared = sm90::dynamic_shared<Shared<kLayout, T, Options>>();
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
    give_registers<kProducerRegisters>();
    if (const int warp = warp_index(); warp == 0) {
      if (!elect_one()) return;
      shared.pipeline.produce(params.scheduler,
                              [&](const WorkTile& tile, int step, int stage, Barrier& filled) {
                                load_by_tma<kLayout, T>(shared.stages[stage], params.problem,
                                                        params.maps, tile, step, filled);
                              });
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

// What Hopper's kernels for wide heads share. They are persistent: a producer claims work and
// streams its operands through a ring, and two consumers each take half of a tile's rows.
#pragma once

#include "attention/stages.h"
#include "attention/tiles_sm90.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::attention::wide {

inline constexpr int kConsumers = kSide / sm90::kWarpgroupRows;
using Roles = sm90::Roles<kConsumers>;

// Some features of a tile's tokens.
template <class T>
using Panel = sm90::Tile<T, kSide, sm90::kPanelColumns>;

JK_HOST_DEVICE int count_panels(int features) { return ceil_div(features, sm90::kPanelColumns); }

// The first of this warp's rows in a tile.
JK_DEVICE int own_row(int consumer) {
  return consumer * sm90::kWarpgroupRows + sm90::warp_in_group() * kSlabRows;
}

inline void clear_tile_counter(const Pass& pass) {
  check(cudaMemsetAsync(pass.workspace.tile_counter, 0, sizeof(int), pass.stream),
        "clear the tile counter");
}

// Calls visit(work index) for those that this block claims. Each block makes one claim too many,
// and the last of all wraps the counter to zero for the next launch.
template <class Visit>
JK_DEVICE void for_each_claim(int* counter, unsigned count, Visit visit) {
  while (true) {
    const unsigned index = atomicInc(reinterpret_cast<unsigned*>(counter), count + gridDim.x - 1);
    if (index >= count) return;
    visit(index);
  }
}

template <class Shared>
LaunchShape persistent_shape(unsigned count) {
  return {std::min<unsigned>(count, multiprocessor_count()), Roles::kThreads, sizeof(Shared)};
}

// A consumer's side of a ring. In a series of GEMMs, each starts before the last one has finished.
template <int kStages>
class RingReader {
 public:
  JK_DEVICE explicit RingReader(sm90::Ring<kStages>& ring) : ring_(ring) {}

  // start(stage) starts one GEMM.
  template <class Start>
  JK_DEVICE void step(bool is_first, Start start) {
    ring_.wait(at_);
    start(at_.stage);
    sm90::finish<1>();
    if (!is_first) release_previous();
    at_.advance();
  }

  // Ends a series of at least one step.
  template <class... Fragments>
  JK_DEVICE void finish(Fragments&... results) {
    sm90::finish<0>(results...);
    release_previous();
  }

  // A whole series, of start(step, stage).
  template <class Result, class Start>
  JK_DEVICE void run(int steps, Result& result, Start start) {
    int index = 0;
#pragma unroll 1
    do {
      step(index == 0, [&](int stage) { start(index, stage); });
    } while (++index < steps);
    finish(result);
  }

 private:
  JK_DEVICE void release_previous() { ring_.release({(at_.stage ? at_.stage : kStages) - 1}); }

  sm90::Ring<kStages>& ring_;
  sm90::Cursor<kStages> at_;
};

}  // namespace jaxkern::attention::wide

// Split-KV. With too few tiles of queries to load the GPU, a 16-bit forward pass divides each
// tile's steps among several work tiles. Each leaves a partial result, and a second kernel combines
// those in order.
#pragma once

#include <vector_types.h>

#include "attention/options/visibility.h"

namespace jaxkern::attention {

// The partial results are in the order of their registers: [sequence, slab, split, vector, lane].
// A lane's first vector has its two rows' maxima and sums. Each further one has 8 columns of
// values, not yet divided by the sum.
struct SplitKv {
  float4* partials = nullptr;
  int count = 1;
  int slabs = 0, vectors = 0;

  // As many splits as could pay for these sizes on an H100. The caller finds the memory.
  static SplitKv largest(const Sizes& sizes);

  // In the same memory, as many as this problem is fastest with, where `resident` work tiles run at
  // once.
  SplitKv fitted_to(const Problem& problem, const Tiling& tiling, int resident) const;

  JK_HOST_DEVICE int64_t index(int sequence, int row, int split) const {
    return ((int64_t{sequence} * slabs + row / kSlabRows) * count + split) * vectors * kWarpSize;
  }

  // Empty where there are fewer steps than splits.
  JK_HOST_DEVICE Range share(Range steps, int split) const {
    return {steps.begin + steps.size() * split / count,
            steps.begin + steps.size() * (split + 1) / count};
  }

  // Narrows a tile's walk to one split. One without steps takes a wholly hidden step.
  JK_HOST_DEVICE void narrow(Walk& walk, Band& band, int split) const {
    walk.steps = share(walk.steps, split);
    if (walk.steps.size() == 0) ++walk.steps.end, band.columns = 0;
  }
};

}  // namespace jaxkern::attention

// Split-KV's combine kernel. A warp takes 32 columns of 16
// queries.
#include "attention/forward/split_kv_partials.cuh"
#include "attention/stages.h"

namespace jaxkern::attention {
namespace {

constexpr int kWarps = 2, kColumns = 32, kReadsAtOnce = 8;

struct Params {
  Problem problem;
  SplitKv split;
  int warps_per_slab;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    combine(const __grid_constant__ Params params) {
  const auto& [problem, split, warps_per_slab] = params;
  const int warp = blockIdx.x * kWarps + warp_index(), slab = warp / warps_per_slab;
  const int sequence = slab / split.slabs, first_query = slab % split.slabs * kSlabRows;
  const int batch = sequence / problem.sizes.heads, head = sequence % problem.sizes.heads;
  const int first_column = warp % warps_per_slab * kColumns;
  if (batch >= problem.sizes.batch) return;

  PartialRows<kColumns> total;
#pragma unroll 1
  for (int first = 0; first < split.count; first += kReadsAtOnce) {
    PartialRows<kColumns> partials[kReadsAtOnce];
    repeat<kReadsAtOnce>([&](int i) {
      if (first + i >= split.count) return;
      partials[i].read(split, first + i, sequence, first_query, first_column);
    });
    repeat<kReadsAtOnce>([&](int i) { total.combine(partials[i]); });
  }
  run_epilogue<T>(problem, total.weighted_values, total.denominators, batch, head, first_query,
                  first_column);
}

}  // namespace

void combine_sm90(const Pass& pass, const SplitKv& split) {
  const Sizes& sizes = pass.problem.sizes;
  const int warps_per_slab = ceil_div(sizes.value_size, kColumns);
  const unsigned warps = sizes.batch * sizes.heads * split.slabs * warps_per_slab;
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    launch(combine<T>, {ceil_div(warps, kWarps), kWarps * kWarpSize}, pass.stream,
           {pass.problem, split, warps_per_slab});
  });
}

}  // namespace jaxkern::attention

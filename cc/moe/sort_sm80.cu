// A counting sort. Each block has a chunk of the assignments, and each warp a stretch of that.
// With several chunks, a first launch counts each one's for the others.
#include <algorithm>

#include "common/runtime.h"
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "moe/moe.h"

namespace jaxkern::moe {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kBatch = 4;  // Loads that a lane has in flight.
// Every block adds up all chunks' counts, so there must not be many.
constexpr int kSmallestChunk = kThreads * kBatch, kMostChunks = 64;

int chunks_of(int64_t assignments) {
  return std::min<int64_t>(ceil_div(assignments, kSmallestChunk), kMostChunks);
}

struct Params {
  Sort sort;
  int chunks, stretch;
  int* counts;  // [entries, chunks, bins]
  bool only_counts;
};

// Calls visit(assignment in the entry, bin) for the warp's stretch, with a bin of -1 past its end.
template <class Visit>
JK_DEVICE void for_each_assignment(const Params& params, int entry, int chunk, Visit visit) {
  const Sort& sort = params.sort;
  const int* experts = sort.experts + entry * sort.assignments;
  const int begin = (chunk * kWarps + warp_index()) * params.stretch;
  const int end = min(begin + params.stretch, sort.assignments);
  for (int first = begin; first < end; first += kBatch * kWarpSize) {
    const auto own = [&](int i) { return first + i * kWarpSize + lane_index(); };
    int bins[kBatch];
    repeat<kBatch>([&](int i) {
      const unsigned none = sort.expert_count;
      bins[i] = own(i) < end ? int(min(unsigned(__ldg(experts + own(i))), none)) : -1;
    });
    repeat<kBatch>([&](int i) { visit(own(i), bins[i]); });
  }
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Params params) {
  const Sort& sort = params.sort;
  const int bins = sort.expert_count + 1;
  const int entry = blockIdx.x / params.chunks, chunk = blockIdx.x % params.chunks;
  int* const counts = params.counts + int64_t{entry} * params.chunks * bins;
  // For each warp and bin, first a count, and then the next place after the bin's start.
  extern __shared__ int cursors[];
  int *const own = cursors + warp_index() * bins, *const starts = cursors + kWarps * bins;

  for (int bin = lane_index(); bin < bins; bin += kWarpSize) own[bin] = 0;
  __syncwarp();
  for_each_assignment(params, entry, chunk, [&](int, int bin) {
    if (bin >= 0) atomicAdd(own + bin, 1);
  });
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += kThreads) {
    int before = 0, total = 0;
    if (params.chunks > 1 && !params.only_counts) {
#pragma unroll 16
      for (int other = 0; other < params.chunks; ++other) {
        const int count = counts[other * bins + bin];
        total += count;
        before += other < chunk ? count : 0;
      }
    }
    repeat<kWarps>([&](int warp) {
      const int count = cursors[warp * bins + bin];
      cursors[warp * bins + bin] = before;
      before += count;
    });
    if (params.only_counts) counts[chunk * bins + bin] = before;
    starts[bin] = params.chunks > 1 ? total : before;
  }
  if (params.only_counts) return;
  __syncthreads();

  if (warp_index() == 0) {
    RunningSum places;
    for (int first = 0; first < bins; first += kWarpSize) {
      const int bin = first + lane_index(), size = bin < bins ? starts[bin] : 0;
      const int start = places.add(size);
      if (bin < bins) starts[bin] = start;
      if (chunk == 0 && bin < sort.expert_count) sort.sizes[entry * sort.expert_count + bin] = size;
    }
  }
  __syncthreads();

  const int first_of_entry = entry * sort.assignments;
  for_each_assignment(params, entry, chunk, [&](int assignment, int bin) {
    const unsigned alike = __match_any_sync(kAllLanes, bin);
    const int rank = __popc(alike & (1u << lane_index()) - 1);
    if (bin >= 0) {
      const int place = first_of_entry + starts[bin] + own[bin] + rank;
      sort.order[place] = first_of_entry + assignment;
      sort.tokens[place] = (first_of_entry + assignment) / sort.choices;
    }
    __syncwarp();
    if (bin >= 0 && rank == 0) own[bin] += __popc(alike);
    __syncwarp();
  });
}

}  // namespace

size_t sort_workspace_bytes(int64_t entries, int64_t assignments, int64_t experts) {
  return entries * chunks_of(assignments) * (experts + 1) * sizeof(int);
}

void launch_sort(const Sort& sort, void* workspace, cudaStream_t stream) {
  const int chunks = chunks_of(sort.assignments);
  const int stretch = round_up(ceil_div(sort.assignments, chunks * kWarps), kWarpSize);
  const LaunchShape shape = {unsigned(sort.entries * chunks), kThreads,
                             unsigned((kWarps + 1) * (sort.expert_count + 1) * sizeof(int))};
  int* counts = static_cast<int*>(workspace);
  if (chunks > 1) launch(sort_kernel, shape, stream, {sort, chunks, stretch, counts, true});
  launch(sort_kernel, shape, stream, {sort, chunks, stretch, counts, false});
}

}  // namespace jaxkern::moe

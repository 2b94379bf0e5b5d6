// How a GEMM is divided among blocks, and the kernels of each architecture.
#pragma once

#include <span>

#include "gemm/weight_only/gemm.h"

namespace jaxkern::gemm::weight_only {

// A strip is one cache line of each row of bytes. Wider ones would be too few to fill the GPU at a
// width of 4,096.
inline constexpr int kBlockColumns = 128;
inline constexpr int kMaxSplits = 8;  // The largest cluster that every GPU with clusters has.
// Up to here a team may have any size. Else a few multiprocessors would often have twice the work.
inline constexpr int kMostTokensOfAnyTeam = 64;

struct Params {
  Gemm problem;
  int token_tiles, strips, splits;  // With groups, as many tiles as any sizes could make.
  float* partial_sums;  // [splits, entries, tokens, columns], or null if a cluster adds them.
  bool streams;         // Whether the weight is read only once.

  // The blocks whose sums meet.
  JK_HOST_DEVICE int team_size() const { return splits << problem.is_gated; }
  int64_t tiles() const { return int64_t{problem.entries} * token_tiles * strips; }
};

struct Kernel {
  const void* function;
  int tile_tokens, step_rows;
  unsigned threads, shared_bytes;

  LaunchShape shape_for(const Params& params) const;
};

// How many tokens a tile should have room for.
int typical_tokens(const Gemm& problem);

Params plan(const Gemm& problem, const Kernel& kernel, std::span<float> workspace);

namespace hopper {
bool suits(const Gemm& problem);
void launch_kernel(const Gemm& problem, cudaStream_t stream);
}  // namespace hopper

namespace portable {
void launch_kernel(const Gemm& problem, std::span<float> workspace, cudaStream_t stream);
}

}  // namespace jaxkern::gemm::weight_only

// Chooses the kernel for a GEMM, and how many blocks split each sum.
#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

#include "common/require.h"
#include "gemm/weight_only/kernels.h"

namespace jaxkern::gemm::weight_only {
namespace {

constexpr int kFewestSteps = 2;
// With 8-bit codes these fill the memory's queues. More would only add sums to exchange.
constexpr double kEnoughBlocksPerMultiprocessor = 1.65;

int token_tiles(const Gemm& problem, int tile_tokens) {
  const int64_t ragged_ends = problem.groups.sizes ? problem.groups.count + 1 : 1;
  return std::min<int64_t>((problem.tokens + ragged_ends * (tile_tokens - 1)) / tile_tokens,
                           problem.tokens);
}

}  // namespace

LaunchShape Kernel::shape_for(const Params& params) const {
  return {unsigned(params.tiles() * params.team_size()), threads, shared_bytes,
          unsigned(has_clusters() ? params.team_size() : 1)};
}

// Groups differ in size, and a second tile reads the weight again, so this is twice their mean.
int typical_tokens(const Gemm& problem) {
  if (!problem.groups.sizes) return problem.tokens;
  return std::min(2 * ceil_div(problem.tokens, problem.groups.count), problem.tokens);
}

Params plan(const Gemm& problem, const Kernel& kernel, std::span<float> workspace) {
  Params params = {problem,
                   token_tiles(problem, kernel.tile_tokens),
                   ceil_div(problem.columns, kBlockColumns),
                   /*splits=*/1,
                   nullptr,
                   false};
  params.streams = typical_tokens(problem) <= kernel.tile_tokens;
  require(params.tiles() * params.team_size() <= INT_MAX, "the GEMM needs more than 2^31 blocks");
  const size_t outputs = size_t(problem.entries) * problem.tokens * problem.columns;

  // All blocks must run at once, since a second wave would start on an idle memory.
  const auto fits = [&] {
    return (kernel.tile_tokens <= kMostTokensOfAnyTeam ||
            std::has_single_bit<unsigned>(params.splits)) &&
           params.splits * kFewestSteps <= ceil_div(problem.shape.rows, kernel.step_rows) &&
           (has_clusters() || params.team_size() * outputs <= workspace.size()) &&
           params.tiles() * params.team_size() <=
               resident_blocks(kernel.function, kernel.shape_for(params));
  };
  const double enough = kEnoughBlocksPerMultiprocessor * multiprocessor_count() *
                        (is_packed(problem.shape.format) ? 2 : 1);
  params.splits = std::min<int>(std::ceil(enough / (params.tiles() * params.team_size())),
                                kMaxSplits >> problem.is_gated);
  while (params.splits > 1 && !fits()) --params.splits;
  if (params.team_size() > 1 && !has_clusters()) {
    require(params.team_size() * outputs <= std::min<size_t>(workspace.size(), INT_MAX),
            "a gate needs 8 bytes of workspace for each of fewer than 2^30 results");
    params.partial_sums = workspace.data();
  }
  return params;
}

void launch_gemm(const Gemm& problem, void* workspace, size_t workspace_bytes,
                 cudaStream_t stream) {
  if (hopper::suits(problem)) return hopper::launch_kernel(problem, stream);
  require(problem.shape.format != Format::kPlain, "a plain weight needs Hopper's kernel");
  portable::launch_kernel(
      problem, {static_cast<float*>(workspace), workspace_bytes / sizeof(float)}, stream);
}

}  // namespace jaxkern::gemm::weight_only

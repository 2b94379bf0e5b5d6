// Chooses the kernel for a GEMM, and how many blocks split each sum.
#include <climits>

#include "common/require.h"
#include "gemm/weight_only/gemm_kernel.cuh"
#include "gemm/weight_only/mma_sm80.cuh"

namespace jaxkern::gemm::weight_only {
namespace {

constexpr int kMaxSplits = 8;  // The largest cluster that every GPU with clusters has.
constexpr int kFewestSteps = 2;
// With 8-bit codes these fill the memory's queues. More would only add sums to exchange.
constexpr double kEnoughBlocksPerMultiprocessor = 1.4;

// A thread finishes one element from the workspace.
__global__ void __launch_bounds__(kThreads) add_partial_sums(Params params) {
  const Gemm& problem = params.problem;
  const int columns = problem.shape.columns, outputs = problem.entries * problem.tokens * columns;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= outputs) return;
  float parts[kMaxSplits];
  repeat<kMaxSplits>([&](int split) {
    parts[split] = split < params.splits ? __ldg(params.partial_sums + split * outputs + index) : 0;
  });
  const float bias = load_bias<1>(problem, index / columns / problem.tokens, index % columns)[0];
  float sum = 0;
  repeat<kMaxSplits>([&](int split) { sum += parts[split]; });
  const float result = activated(problem.activation, sum + bias);
  with_floating_type<4>(problem.out.type,
                        [&]<class T>() { static_cast<T*>(problem.out.data)[index] = T(result); });
}

template <Format kFormat, class T, bool kIsRegular>
Kernel warp_kernel(int tokens) {
  return tokens <= 16 ? kernel_for<WarpMma<kFormat, T, 16, kIsRegular>>()
                      : kernel_for<WarpMma<kFormat, T, 32, kIsRegular>>();
}

// Groups differ in size, and a second tile reads the weight again, so this is twice their mean.
int typical_tokens(const Gemm& problem) {
  if (!problem.groups.sizes) return problem.tokens;
  return std::min(2 * ceil_div(problem.tokens, problem.groups.count), problem.tokens);
}

int token_tiles(const Gemm& problem, int tile_tokens) {
  const int64_t ragged_ends = problem.groups.sizes ? problem.groups.count + 1 : 1;
  return std::min<int64_t>((problem.tokens + ragged_ends * (tile_tokens - 1)) / tile_tokens,
                           problem.tokens);
}

template <Format kFormat>
Kernel choose_kernel(const Gemm& problem) {
  const ElementType type = problem.x.type;
  const int tokens = typical_tokens(problem);
  Kernel kernel;
  if (size_of(type) == 2 && is_regular(problem.shape)) {
    if (tokens > 32 && is_hopper()) return warpgroup_kernel(kFormat, type);
    with_floating_type<2>(type, [&]<class T>() { kernel = warp_kernel<kFormat, T, true>(tokens); });
  } else {
    with_floating_type<4>(type,
                          [&]<class T>() { kernel = warp_kernel<kFormat, T, false>(tokens); });
  }
  return kernel;
}

}  // namespace

void launch_gemm(const Gemm& problem, void* workspace, size_t workspace_bytes,
                 cudaStream_t stream) {
  const Kernel kernel = quantization::with_format(
      problem.shape.format, [&]<Format kFormat>() { return choose_kernel<kFormat>(problem); });
  Params params = {problem, token_tiles(problem, kernel.tile_tokens),
                   ceil_div(problem.shape.columns, kBlockColumns), /*splits=*/1};
  const int64_t tiles = int64_t{problem.entries} * params.token_tiles * params.strips;
  require(tiles <= INT_MAX, "the GEMM needs more than 2^31 blocks");
  const int64_t outputs = int64_t{problem.entries} * problem.tokens * problem.shape.columns;

  const bool in_clusters = has_clusters();
  const auto shape_for = [&](int splits) {
    return LaunchShape{unsigned(tiles * splits), kThreads, kernel.shared_bytes,
                       unsigned(in_clusters ? splits : 1)};
  };
  // All blocks must run at once, since a second wave would start on an idle memory.
  const auto fits = [&](int splits) {
    return splits * kFewestSteps <= ceil_div(problem.shape.rows, kStepRows) &&
           (in_clusters || splits * outputs * sizeof(float) <= workspace_bytes) &&
           tiles * splits <=
               resident_blocks(reinterpret_cast<const void*>(kernel.function), shape_for(splits));
  };
  const double enough = kEnoughBlocksPerMultiprocessor * multiprocessor_count() *
                        (is_packed(problem.shape.format) ? 2 : 1);
  while (params.splits < kMaxSplits && tiles * params.splits < enough && fits(2 * params.splits)) {
    params.splits *= 2;
  }

  if (params.splits > 1 && !in_clusters) params.partial_sums = static_cast<float*>(workspace);
  launch(kernel.function, shape_for(params.splits), stream, params);
  if (params.partial_sums) {
    launch(add_partial_sums, {unsigned(ceil_div(outputs, kThreads)), kThreads}, stream, params);
  }
}

}  // namespace jaxkern::gemm::weight_only

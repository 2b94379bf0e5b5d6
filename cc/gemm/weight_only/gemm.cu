// The kernel with mma.sync, for other GPUs, float32, and any size and alignment. A block streams a
// strip of the weight through a ring of stages, for one tile of tokens.
#include "gemm/weight_only/epilogue.cuh"
#include "gemm/weight_only/mma_sm80.cuh"
#include "sm80/pipeline.cuh"

namespace jaxkern::gemm::weight_only::portable {
namespace {

// A stage of 4-bit codes has half the bytes, so it takes more blocks to keep as many in flight.
template <class Mma>
constexpr int kResidentBlocks =
    Mma::kTokens * sizeof(typename Mma::Element) > 64                  ? 2
    : is_packed(Mma::kFormat) && Mma::kIsRegular && Mma::kTokens == 16 ? 4
                                                                       : 3;
// With more loads in flight than this, the memory delivers less.
constexpr int kStages = 4;

template <Format kFormat, class T, int kTokens>
struct Shared {
  union {
    Stage<kFormat, T, kTokens> ring[kStages];
    Sums<kTokens> sums;
  };
  sm90::Barrier sums_arrived;
};

template <Format kFormat, class T>
JK_DEVICE Sources<T> sources_of(const Gemm& problem, const Place& place) {
  const int first_column = place.weight_column;
  const WeightShape& shape = problem.shape;
  const auto& [values, scales, zero_points] = problem.leaves;
  return {static_cast<const T*>(problem.x.data) + place.first_row * shape.rows,
          values.of<int8_t>(place.matrix) + code_offset(kFormat, shape.columns, 0, first_column),
          scales.of(place.matrix) + int64_t{first_column} * scale_bytes<kFormat>(shape),
          kFormat == Format::kInt4 ? zero_points.of(place.matrix) + first_column : nullptr,
          place.tokens,
          place.columns};
}

template <class Mma>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Mma>)
    weight_only_gemm(const __grid_constant__ Params params) {
  using T = typename Mma::Element;
  constexpr Format kFormat = Mma::kFormat;
  constexpr int kTokens = Mma::kTokens;
  auto& shared = sm80::dynamic_shared<Shared<kFormat, T, kTokens>>();
  constexpr int kAhead = kStages - 1;
  const WeightShape& shape = params.problem.shape;
  const Place place(params, kTokens, kStepRows);
  if (place.tokens == 0) return;
  const Sources<T> sources = sources_of<kFormat, T>(params.problem, place);
  const Range steps = place.steps;
  StageReader<kFormat, T, kTokens, Mma::kIsRegular> reader(sources, shape, steps.begin * kStepRows);
  Mma mma(sources, shape, steps.begin * kStepRows);
  WarpSums<kTokens> accumulators;

  // The first iterations only fill the ring. Each later one refills the stage that the last one
  // read.
  int free_stage = 0;
  JK_NO_UNROLL
  for (int step = steps.begin - kAhead; step < steps.end; ++step) {
    sm80::wait_for_groups<kAhead - 1>();
    __syncthreads();
    if (step + kAhead < steps.end) {
      reader.copy_step(shared.ring[free_stage], shape, (step + kAhead) * kStepRows);
    }
    sm80::commit_copies();
    free_stage = free_stage + 1 < kStages ? free_stage + 1 : 0;
    if (step >= steps.begin) {
      mma.add_step(accumulators, shared.ring[free_stage], shape, step * kStepRows);
    }
  }
  Epilogue<T, kTokens, kThreads>(params, place, shared.sums, shared.sums_arrived).run(accumulators);
}

// A thread finishes one element from the workspace.
__global__ void __launch_bounds__(kThreads) add_partial_sums(Params params) {
  const Gemm& problem = params.problem;
  const int columns = problem.columns, outputs = problem.entries * problem.tokens * columns;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= outputs) return;
  const auto preactivation = [&](int part) {
    float terms[kMaxSplits], sum = 0;
    const float* first = params.partial_sums + part * params.splits * outputs + index;
    repeat<kMaxSplits>(
        [&](int i) { terms[i] = i < params.splits ? __ldg(first + i * outputs) : 0; });
    const float bias =
        load_bias<1>(problem, part, index / columns / problem.tokens, index % columns)[0];
    repeat<kMaxSplits>([&](int i) { sum += terms[i]; });
    return sum + bias;
  };
  float result = preactivation(0);
  const float up = problem.is_gated ? preactivation(1) : 1;
  with_gate(problem.activation, [&]<class G>() { result = G::value(result, up); });
  with_floating_type<4>(problem.out.type,
                        [&]<class T>() { static_cast<T*>(problem.out.data)[index] = T(result); });
}

template <class Mma>
void launch_tiles(const Gemm& problem, std::span<float> workspace, cudaStream_t stream) {
  const auto function = weight_only_gemm<Mma>;
  const Kernel kernel = {reinterpret_cast<const void*>(function), Mma::kTokens, kStepRows, kThreads,
                         sizeof(Shared<Mma::kFormat, typename Mma::Element, Mma::kTokens>)};
  const Params params = plan(problem, kernel, workspace);
  launch(function, kernel.shape_for(params), stream, params);
  if (!params.partial_sums) return;
  const int outputs = problem.entries * problem.tokens * problem.columns;
  launch(add_partial_sums, {unsigned(ceil_div(outputs, kThreads)), kThreads}, stream, params);
}

template <Format kFormat, bool kIsRegular>
void launch_for_tokens(const Gemm& problem, std::span<float> workspace, cudaStream_t stream) {
  with_floating_type<kIsRegular ? 2 : 4>(problem.x.type, [&]<class T>() {
    const auto run = typical_tokens(problem) <= 16
                         ? launch_tiles<WarpMma<kFormat, T, 16, kIsRegular>>
                         : launch_tiles<WarpMma<kFormat, T, 32, kIsRegular>>;
    run(problem, workspace, stream);
  });
}

}  // namespace

void launch_kernel(const Gemm& problem, std::span<float> workspace, cudaStream_t stream) {
  quantization::with_format(problem.shape.format, [&]<Format kFormat>() {
    const auto run = size_of(problem.x.type) == 2 && is_regular(problem.shape)
                         ? launch_for_tokens<kFormat, true>
                         : launch_for_tokens<kFormat, false>;
    run(problem, workspace, stream);
  });
}

}  // namespace jaxkern::gemm::weight_only::portable

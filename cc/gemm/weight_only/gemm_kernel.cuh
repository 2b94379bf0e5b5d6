// A block streams a strip of the weight through a ring of stages, for one tile of tokens.
//
// Where strips are too few to fill the GPU, several blocks split the rows of one. Their sums meet
// in a cluster's shared memory, or else in the workspace, and are added in the order of the rows.
#pragma once

#include <algorithm>

#include "common/activation.cuh"
#include "gemm/weight_only/accumulators.cuh"
#include "gemm/weight_only/place.cuh"
#include "sm80/pipeline.cuh"
#include "sm90/pipeline.cuh"

namespace jaxkern::gemm::weight_only {

// A stage of 4-bit codes has half the bytes, so it takes more blocks to keep as many in flight.
template <class Mma>
inline constexpr int kResidentBlocks =
    is_packed(Mma::kFormat) && Mma::kIsRegular && Mma::kTokens == 16 ? 4 : 3;
// With more loads in flight than this, the memory delivers less.
inline constexpr int kStages = 4;

template <Format kFormat, class T, int kTokens>
struct Shared {
  union {
    Stage<kFormat, T, kTokens> ring[kStages];
    float sums[kTokens][kBlockColumns + 4];  // Padded against bank conflicts.
  };
  sm90::Barrier sums_arrived;
};

template <Format kFormat, class T>
JK_DEVICE Sources<T> sources_of(const Gemm& problem, const Place& place) {
  const WeightShape& shape = problem.shape;
  const auto& [values, scales, zero_points] = problem.leaves;
  return {
      static_cast<const T*>(problem.x.data) + place.first_row * shape.rows,
      values.of<int8_t>(place.matrix) + code_offset(kFormat, shape.columns, 0, place.first_column),
      scales.of(place.matrix) + int64_t{place.first_column} * scale_bytes<kFormat>(shape),
      kFormat == Format::kInt4 ? zero_points.of(place.matrix) + place.first_column : nullptr,
      place.tokens,
      place.columns};
}

// From `column` on. Columns past the edge repeat the last.
template <int kLength>
JK_DEVICE Vector<float, kLength> load_bias(const Gemm& problem, int matrix, int column) {
  auto bias = Vector<float, kLength>::all(0);
  if (!problem.bias) return bias;
  with_floating_type<4>(problem.bias.type, [&]<class Bias>() {
    const Bias* row = static_cast<const Bias*>(problem.bias.data) + matrix * problem.bias_stride;
    repeat<kLength>([&](int i) { bias[i] = row[min(column + i, problem.shape.columns - 1)]; });
  });
  return bias;
}

// Writes the first `count` of four numbers to a row of `columns`.
template <class T>
JK_DEVICE void store_four(const Vector<float, 4>& numbers, T* target, int count, int columns) {
  const auto stored = Stored<T, 4>::from(numbers.values);
  if (columns % 4 == 0) return stored.store_global(target);
  stored.store_part(target, {0, count});
}

// The blocks of one cluster, or a block alone. Each finishes a run of the tile's tokens.
struct Team {
  int size, rank;
  int log2_run;

  static JK_DEVICE Team of(int size, int rank, int tile_tokens) {
    return {size, rank, __ffs(tile_tokens) - __ffs(size)};
  }

  JK_DEVICE int run() const { return 1 << log2_run; }
  JK_DEVICE int own_tokens(int tokens) const { return std::clamp(tokens - rank * run(), 0, run()); }
};

// Afterwards a block has every member's sums of its own run, one member after another.
template <Format kFormat, class T, int kTokens>
JK_DEVICE void exchange_sums(const Team& team, int tokens,
                             const Accumulators<kTokens>& accumulators,
                             Shared<kFormat, T, kTokens>& shared) {
  const auto slot = [&](int token, int column) -> float2& {
    const int row = team.rank * team.run() + (token & team.run() - 1);
    return reinterpret_cast<float2&>(shared.sums[row][column]);
  };
  __syncthreads();  // The sums take the ring's place.
#if __CUDA_ARCH__ >= 900
  // Messages spare the fences of a cluster's full barriers.
  if (team.size > 1) {
    if (threadIdx.x == 0) {
      shared.sums_arrived.init(1);
      shared.sums_arrived.arrive_expecting(team.size * team.own_tokens(tokens) * kBlockColumns *
                                           sizeof(float));
    }
    sm90::release_shared_to_cluster();
    sm90::publish_barriers_to_cluster();
    sm90::wait_for_cluster();
    accumulators.for_each_pair(tokens, [&](int token, int column, float2 pair) {
      sm90::send_to_block(token >> team.log2_run, pair, slot(token, column), shared.sums_arrived);
    });
    __syncwarp();
    return shared.sums_arrived.wait_for_other_blocks(0);
  }
#endif
  accumulators.for_each_pair(
      tokens, [&](int token, int column, float2 pair) { slot(token, column) = pair; });
  __syncthreads();
}

template <Format kFormat, class T, int kTokens>
JK_DEVICE void finish(const Params& params, const Place& place,
                      const Accumulators<kTokens>& accumulators,
                      Shared<kFormat, T, kTokens>& shared) {
  constexpr int kThreadsPerToken = kBlockColumns / 4;
  const Gemm& problem = params.problem;
  const Team team =
      params.partial_sums ? Team::of(1, 0, kTokens) : Team::of(params.splits, place.split, kTokens);
  const int run = team.run();
  const int column = threadIdx.x % kThreadsPerToken * 4;
  const auto bias = place.content == Content::kProduct
                        ? load_bias<4>(problem, place.matrix, place.first_column + column)
                        : Vector<float, 4>::all(place.content == Content::kZeros ? 0 : NAN);
  exchange_sums(team, place.tokens, accumulators, shared);

  if (column >= place.columns) return;
  const int columns = problem.shape.columns, count = place.columns - column;
  const int own_tokens = team.own_tokens(place.tokens);
  JK_NO_UNROLL
  for (int token = threadIdx.x / kThreadsPerToken; token < own_tokens;
       token += kThreads / kThreadsPerToken) {
    auto sums = Vector<float, 4>::all(0);
    JK_NO_UNROLL
    for (int rank = 0; rank < team.size; ++rank) {
      const auto part = Stored<float, 4>::load_shared(&shared.sums[rank * run + token][column]);
      repeat<4>([&](int i) { sums[i] += part.words[i]; });
    }
    int64_t row = place.first_row + team.rank * run + token;
    if (problem.out_rows) row = __ldg(problem.out_rows + row);
    const int64_t index = row * columns + place.first_column + column;
    if (params.partial_sums) {
      const int64_t outputs = int64_t{problem.entries} * problem.tokens * columns;
      store_four(sums, params.partial_sums + place.split * outputs + index, count, columns);
    } else {
      repeat<4>([&](int i) { sums[i] += bias[i]; });
      activate(problem.activation, sums.values);
      if (problem.out.type == ElementType::kFloat32) {
        store_four(sums, static_cast<float*>(problem.out.data) + index, count, columns);
      } else {
        store_four(sums, static_cast<T*>(problem.out.data) + index, count, columns);
      }
    }
  }
}

template <class Mma>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Mma>) weight_only_gemm(Params params) {
  using T = typename Mma::Element;
  constexpr Format kFormat = Mma::kFormat;
  constexpr int kTokens = Mma::kTokens;
  auto& shared = sm80::dynamic_shared<Shared<kFormat, T, kTokens>>();
  constexpr int kAhead = kStages - 1;
  const WeightShape& shape = params.problem.shape;
  const Place place(params, kTokens);
  if (place.tokens == 0) return;
  const Sources<T> sources = sources_of<kFormat, T>(params.problem, place);
  const int all_steps = place.content == Content::kProduct ? ceil_div(shape.rows, kStepRows) : 0;
  const Range steps = {all_steps * place.split / params.splits,
                       all_steps * (place.split + 1) / params.splits};
  StageReader<kFormat, T, kTokens, Mma::kIsRegular> reader(sources, shape, steps.begin * kStepRows);
  Mma mma(sources, shape, steps.begin * kStepRows);
  Accumulators<kTokens> accumulators;

  // The first iterations only fill the ring. Each later one refills the stage that the last one
  // read.
  int free_stage = 0;
  JK_NO_UNROLL
  for (int step = steps.begin - kAhead; step < steps.end; ++step) {
    sm80::wait_for_groups<kAhead - 1>();
    Mma::publish_copies();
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
  finish(params, place, accumulators, shared);
}

struct Kernel {
  void (*function)(Params);
  int tile_tokens;
  unsigned shared_bytes;
};

template <class Mma>
Kernel kernel_for() {
  return {weight_only_gemm<Mma>, Mma::kTokens,
          sizeof(Shared<Mma::kFormat, typename Mma::Element, Mma::kTokens>)};
}

// For Hopper, 16-bit tokens, and a regular weight.
Kernel warpgroup_kernel(Format format, ElementType type);

}  // namespace jaxkern::gemm::weight_only

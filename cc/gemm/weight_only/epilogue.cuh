// From a block's sums to the result: split-K, the bias, and an activation or a gate.
//
// Where strips are too few to fill the GPU, several blocks split the rows of one. Their sums meet
// in a cluster's shared memory, or else in the workspace, and are added in the order of the rows.
// A gate's strip and up's meet in the same way.
#pragma once

#include <algorithm>

#include "common/activation.cuh"
#include "gemm/weight_only/place.cuh"
#include "sm90/pipeline.cuh"

namespace jaxkern::gemm::weight_only {

// Seven blocks each send a quarter of the tokens. Rows are padded against bank conflicts.
template <int kTokens>
using Sums = float[kTokens <= kMostTokensOfAnyTeam ? kTokens * 7 / 4 : kTokens][kBlockColumns + 4];

// From `column` on. Columns past the edge repeat the last.
template <int kLength>
JK_DEVICE Vector<float, kLength> load_bias(const Gemm& problem, int part, int matrix, int column) {
  auto bias = Vector<float, kLength>::all(0);
  if (!problem.bias) return bias;
  with_floating_type<4>(problem.bias.type, [&]<class Bias>() {
    const Bias* row = static_cast<const Bias*>(part ? problem.up_bias : problem.bias.data) +
                      matrix * problem.bias_stride;
    repeat<kLength>([&](int i) { bias[i] = row[min(column + i, problem.columns - 1)]; });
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

// The blocks of one cluster, or a block alone. A power of two of them each finish a run of the
// tile's tokens.
struct Team {
  int size, rank;
  int log2_run;

  static JK_DEVICE Team of(int size, int rank, int tile_tokens) {
    return {size, rank, __clz(size) - __clz(tile_tokens)};
  }

  JK_DEVICE int run() const { return 1 << log2_run; }
  JK_DEVICE int own_tokens(int tokens) const { return std::clamp(tokens - rank * run(), 0, run()); }
};

// For the block's first kThreads threads. Any others must leave. Without an inbox of their own, the
// sums overlap what the main loop uses. With one, this must be made before that loop.
template <class T, int kTokens, int kThreads, bool kHasInbox = false>
class Epilogue {
 public:
  JK_DEVICE Epilogue(const Params& params, const Place& place, Sums<kTokens>& sums,
                     sm90::Barrier& arrived)
      : params_(params), problem_(params.problem), place_(place), sums_(sums), arrived_(arrived) {
    if constexpr (kHasInbox) invite();
  }

  static JK_DEVICE void sync() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

  JK_DEVICE void run(const auto& accumulators) const {
    const bool is_gated = problem_.is_gated && !params_.partial_sums;
    const Four bias = bias_of(0), up_bias = is_gated ? bias_of(1) : bias;
    const Team team = this->team();
    exchange(accumulators, team);

    if (own_column() >= place_.columns) return;
    const int columns = problem_.columns, count = place_.columns - own_column();
    const int members = team.size >> is_gated;
    JK_NO_UNROLL
    for (int token = threadIdx.x / kThreadsPerToken; token < team.own_tokens(place_.tokens);
         token += kThreads / kThreadsPerToken) {
      int64_t row = place_.first_row + team.rank * team.run() + token;
      if (problem_.out_rows) row = __ldg(problem_.out_rows + row);
      const int64_t index = row * columns + place_.first_column + own_column();
      Four values = sum_over(team, {0, members}, token);
      if (params_.partial_sums) {
        const int64_t outputs = int64_t{problem_.entries} * problem_.tokens * columns;
        store_four(values, params_.partial_sums + place_.rank * outputs + index, count, columns);
        continue;
      }
      values = preactivation(values, bias);
      const Four ups = is_gated
                           ? preactivation(sum_over(team, {members, team.size}, token), up_bias)
                           : Four::all(1);
      with_gate(problem_.activation, [&]<class G>() {
        repeat<4>([&](int i) { values[i] = G::value(values[i], ups[i]); });
      });
      if (problem_.out.type == ElementType::kFloat32) {
        store_four(values, static_cast<float*>(problem_.out.data) + index, count, columns);
      } else {
        store_four(values, static_cast<T*>(problem_.out.data) + index, count, columns);
      }
    }
  }

 private:
  using Four = Vector<float, 4>;
  static constexpr int kThreadsPerToken = kBlockColumns / 4;

  static JK_DEVICE int own_column() { return threadIdx.x % kThreadsPerToken * 4; }

  JK_DEVICE Team team() const {
    return params_.partial_sums ? Team::of(1, 0, kTokens)
                                : Team::of(params_.team_size(), place_.rank, kTokens);
  }

  JK_DEVICE Four bias_of(int part) const {
    if (place_.content != Content::kProduct) {
      return Four::all(place_.content == Content::kZeros ? 0 : NAN);
    }
    return load_bias<4>(problem_, part, place_.matrix, place_.first_column + own_column());
  }

  static JK_DEVICE Four preactivation(Four sums, const Four& bias) {
    repeat<4>([&](int i) { sums[i] += bias[i]; });
    return sums;
  }

  JK_DEVICE Four sum_over(Team team, Range ranks, int token) const {
    Four total = Four::all(0);
    JK_NO_UNROLL
    for (int rank = ranks.begin; rank < ranks.end; ++rank) {
      const auto part =
          Stored<float, 4>::load_shared(&sums_[rank * team.run() + token][own_column()]);
      repeat<4>([&](int i) { total[i] += part.words[i]; });
    }
    return total;
  }

  // Tells the cluster that `sums` are free. Messages spare the fences of its full barriers.
  JK_DEVICE void invite() const {
#if __CUDA_ARCH__ >= 900
    const Team team = this->team();
    if (team.size == 1) return;
    if (threadIdx.x == 0) {
      arrived_.init(1);
      arrived_.arrive_expecting(team.size * team.own_tokens(place_.tokens) * kBlockColumns *
                                sizeof(float));
    }
    if constexpr (!kHasInbox) sm90::release_shared_to_cluster();
    sm90::publish_barriers_to_cluster();
#endif
  }

  // Afterwards a block has every member's sums of its own run, one member after another.
  JK_DEVICE void exchange(const auto& accumulators, Team team) const {
    const auto slot = [&](int token, int column) -> float2& {
      const int row = team.rank * team.run() + (token & team.run() - 1);
      return reinterpret_cast<float2&>(sums_[row][column]);
    };
    if constexpr (!kHasInbox) sync(), invite();
#if __CUDA_ARCH__ >= 900
    if (team.size > 1) {
      sm90::wait_for_cluster();
      accumulators.for_each_pair(place_.tokens, [&](int token, int column, float2 pair) {
        sm90::send_to_block(token >> team.log2_run, pair, slot(token, column), arrived_);
      });
      __syncwarp();
      return arrived_.wait_for_other_blocks(0);
    }
#endif
    accumulators.for_each_pair(
        place_.tokens, [&](int token, int column, float2 pair) { slot(token, column) = pair; });
    sync();
  }

  const Params& params_;
  const Gemm& problem_;
  const Place& place_;
  Sums<kTokens>& sums_;
  sm90::Barrier& arrived_;
};

}  // namespace jaxkern::gemm::weight_only

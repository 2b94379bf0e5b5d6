// Split-KV's second kernel, in attention and in decoding. A team of threads takes one piece of the
// output: four values, of one query or two. Its members deal the partial results out among
// themselves, and then combine what they have in a tree.
//
// A sequence has rows of pieces. The Job knows how they lie in memory:
//
//   kQueries                            of a piece
//   Range partials_of(sequence)
//   load(partial, sequence, row, piece)
//   write(total, sequence, row, piece)
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>

#include "common/denominator.h"
#include "common/divisor.h"
#include "common/link.cuh"
#include "common/online_softmax.cuh"
#include "common/runtime.h"
#include "common/vector.cuh"

namespace jaxkern::combine {

inline constexpr int kThreads = 256;
inline constexpr int kValues = 4;
// Members lie at least eight threads apart, so that neighbours read whole cache lines.
inline constexpr unsigned kLargestTeam = kThreads / 8;
inline constexpr int kLoadsAtOnce = 5;
inline constexpr int kOneWave = 1 << 17;  // Of threads.

struct Sizes {
  int sequences, rows, pieces;
};

// The kernel's time is all latency, so it has shifts and products in place of divisions.
template <class Job>
struct Params {
  Job job;
  Sizes sizes;
  int log2_teams_per_block, log2_teams_per_row;
  Divisor rows;
  Link link;
};

// What some keys contribute to a piece. The values are not yet divided by the sum.
template <int kQueries>
struct Partial {
  static constexpr int kFeatures = kValues / kQueries;
  Vector<float, kValues> values;
  Vector<Denominator, kQueries> denominators;

  // The maximum is finite, so that combining subtracts no infinity from another.
  static JK_DEVICE Partial none() {
    return {{}, Vector<Denominator, kQueries>::all({-FLT_MAX, 0})};
  }

  template <int kCount>
  JK_DEVICE void combine(const Partial (&others)[kCount]) {
    Partial total = {{}, denominators};
    repeat<kQueries>([&](int query) {
      auto& [maximum, sum] = total.denominators[query];
      repeat<kCount>(
          [&](int j) { maximum = fmaxf(maximum, others[j].denominators[query].maximum); });
      sum = 0;
    });
    total.add(*this);
    repeat<kCount>([&](int j) { total.add(others[j]); });
    *this = total;
  }

  // A query that sees no key has weighed values by zero, which does not stop a NaN. A sink's shows.
  JK_DEVICE Vector<float, kFeatures> of(int query, const Normalization& row) const {
    const float if_empty = isnan(row.lse) ? NAN : 0;
    Vector<float, kFeatures> out;
    repeat<kFeatures>([&](int i) {
      out[i] = denominators[query].sum == 0 ? if_empty : values[query * kFeatures + i] * row.factor;
    });
    return out;
  }

 private:
  JK_DEVICE void add(const Partial& lower) {
    repeat<kQueries>([&](int query) {
      const float weight =
          fast_exp(lower.denominators[query].maximum - denominators[query].maximum);
      repeat<kFeatures>([&](int i) {
        values[query * kFeatures + i] += lower.values[query * kFeatures + i] * weight;
      });
      denominators[query].sum += lower.denominators[query].sum * weight;
    });
  }
};

template <class Job>
__global__ void __launch_bounds__(kThreads, 4) kernel(const __grid_constant__ Params<Job> params) {
  using Piece = Partial<Job::kQueries>;
  const Job& job = params.job;
  const int teams = 1 << params.log2_teams_per_block;
  const int members = kThreads >> params.log2_teams_per_block;
  const int member = threadIdx.x >> params.log2_teams_per_block;
  const int64_t team = int64_t{blockIdx.x} * teams + (threadIdx.x & teams - 1);
  const auto [sequence, row] = params.rows.divide(team >> params.log2_teams_per_row);
  const int piece = team & (1 << params.log2_teams_per_row) - 1;
  const bool exists = sequence < params.sizes.sequences && piece < params.sizes.pieces;

  release_next(params.link);
  wait_for_previous();
  const Range all = exists ? job.partials_of(sequence) : Range{0, 0};
  Piece total = Piece::none();
#pragma unroll 1
  for (int first = all.begin + member; first < all.end; first += kLoadsAtOnce * members) {
    Piece loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int partial = first + i * members;
      loaded[i] = Piece::none();
      if (partial < all.end) loaded[i] = job.load(partial, sequence, row, piece);
    }
    total.combine(loaded);
  }

  __shared__ decltype(Piece::values) values[kThreads];
  __shared__ decltype(Piece::denominators) denominators[kThreads];
#pragma unroll 1
  for (int half = members / 2; half > 0; half /= 2) {
    if (half <= member && member < 2 * half) {
      values[threadIdx.x] = total.values, denominators[threadIdx.x] = total.denominators;
    }
    __syncthreads();
    const int other = threadIdx.x + half * teams;
    if (member < half) total.combine({Piece{values[other], denominators[other]}});
  }
  if (exists && member == 0) job.write(total, sequence, row, piece);
}

// Always in the same order. A sequence has about `usual` partial results.
template <class Job>
void launch_kernel(const Job& job, Sizes sizes, int usual, cudaStream_t stream) {
  const unsigned teams_per_row = std::bit_ceil<unsigned>(sizes.pieces);
  const int64_t teams = int64_t{sizes.sequences} * sizes.rows * teams_per_row;
  // A member should load one round, unless the teams alone fill the GPU.
  const unsigned most =
      std::bit_floor<uint64_t>(std::clamp<int64_t>(kOneWave / teams, 1, kLargestTeam));
  const unsigned teams_per_block =
      kThreads / std::min(std::bit_ceil<unsigned>(ceil_div(usual, kLoadsAtOnce)), most);
  const LaunchShape shape = {.blocks = unsigned(ceil_div(teams, teams_per_block)),
                             .threads = kThreads,
                             .starts_early = true};
  launch(kernel<Job>, shape, stream,
         {job, sizes, std::countr_zero(teams_per_block), std::countr_zero(teams_per_row),
          Divisor(sizes.rows), own_link()});
}

}  // namespace jaxkern::combine

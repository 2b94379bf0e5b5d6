// Decoding's second kernel. A team of threads takes four features of one query. Its members deal
// the partial results out among themselves, and then combine what they have in a tree.
#include <bit>
#include <cfloat>

#include "common/divisor.h"
#include "common/vector.cuh"
#include "kv_cache/split_kv.h"

namespace jaxkern::kv_cache {
namespace {

constexpr int kThreads = 256;
constexpr int kFeatures = 4;
// Members lie at least eight threads apart, so that neighbours read whole cache lines.
constexpr unsigned kLargestTeam = kThreads / 8;
constexpr int kLoadsAtOnce = 5;

// The kernel's time is all latency, so it has shifts and products in place of divisions.
struct Params {
  Decode decode;
  Partials partials;
  int log2_teams_per_block, log2_teams_per_query;
  Divisor rows, group_rows, gqa_group_size;
};

struct Partial {
  Vector<float, kFeatures> values = {};
  Denominator denominator = {-FLT_MAX, 0};

  template <int kCount>
  JK_DEVICE void combine(const Partial (&others)[kCount]) {
    float maximum = denominator.maximum;
    repeat<kCount>([&](int j) { maximum = fmaxf(maximum, others[j].denominator.maximum); });
    Partial total = {.denominator = {maximum, 0}};
    total.add(*this);
    repeat<kCount>([&](int j) { total.add(others[j]); });
    *this = total;
  }

 private:
  JK_DEVICE void add(const Partial& lower) {
    const float weight = fast_exp(lower.denominator.maximum - denominator.maximum);
    repeat<kFeatures>([&](int i) { values[i] += lower.values[i] * weight; });
    denominator.sum += lower.denominator.sum * weight;
  }
};

// Every `stride`th of the partial results in `which`.
JK_DEVICE Partial combine_all(const Partials& partials, Range which, int stride, int row,
                              int feature) {
  Partial total;
#pragma unroll 1
  for (int first = which.begin; first < which.end; first += kLoadsAtOnce * stride) {
    Partial loaded[kLoadsAtOnce];
    repeat<kLoadsAtOnce>([&](int i) {
      if (first + i * stride >= which.end) return;
      const int64_t index = partials.index(first + i * stride, row);
      const float* values = partials.values + index * partials.width + feature;
      loaded[i] = {Stored<float, kFeatures>::load_global(values).words,
                   partials.denominators[index]};
    });
    total.combine(loaded);
  }
  return total;
}

template <class T>
JK_DEVICE void write_result(const Params& params, Partial total, int sequence, int row,
                            int feature) {
  const Decode& decode = params.decode;
  const DecodeSizes& sizes = decode.sizes;
  const auto [key_head, row_in_group] = params.group_rows.divide(row);
  const auto [token, head_in_group] = params.gqa_group_size.divide(row_in_group);
  const int head = key_head * params.gqa_group_size.value() + head_in_group;
  if (decode.first_tokens && token >= decode.new_lengths[sequence]) return;
  const bool sees_nothing = total.denominator.sum == 0;
  if (decode.sinks) total.combine({Partial{.denominator = {decode.sinks[sequence][head], 1}}});

  const auto [maximum, sum] = total.denominator;
  const int64_t query = (decode.first_token(sequence) + token) * sizes.heads + head;
  if (decode.lse && feature == 0) decode.lse[query] = maximum + logf(sum);
  const float scale = decode.caches.values.scale(sequence, key_head);
  float out[kFeatures];
  repeat<kFeatures>(
      [&](int i) { out[i] = sees_nothing ? 0 : rough_quotient(total.values[i], sum) * scale; });
  T* target = static_cast<T*>(decode.out) + query * sizes.value_size + feature;
  Stored<T, kFeatures>::from(out).store_part(target, {0, sizes.value_size - feature});
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    combine_parts(const __grid_constant__ Params params) {
  const Partials& partials = params.partials;
  const int teams = 1 << params.log2_teams_per_block;
  const int members = kThreads >> params.log2_teams_per_block;
  const int member = threadIdx.x >> params.log2_teams_per_block;
  const int64_t team = int64_t{blockIdx.x} * teams + (threadIdx.x & teams - 1);
  const auto [sequence, row] = params.rows.divide(team >> params.log2_teams_per_query);
  const int feature = (team & (1 << params.log2_teams_per_query) - 1) * kFeatures;
  const bool exists = sequence < params.decode.sizes.batch && feature < partials.width;

  const Range all = exists ? partials.of_sequence[sequence] : Range{0, 0};
  Partial total = combine_all(partials, {all.begin + member, all.end}, members, row, feature);

  __shared__ Vector<float, kFeatures> values[kThreads];
  __shared__ Denominator denominators[kThreads];
#pragma unroll 1
  for (int half = members / 2; half > 0; half /= 2) {
    if (half <= member && member < 2 * half) {
      values[threadIdx.x] = total.values, denominators[threadIdx.x] = total.denominator;
    }
    __syncthreads();
    const int other = threadIdx.x + half * teams;
    if (member < half) total.combine({Partial{values[other], denominators[other]}});
  }
  if (exists && member == 0) write_result<T>(params, total, sequence, row, feature);
}

}  // namespace

void launch_combine(const Decode& decode, const SplitKv& split, const Partials& partials,
                    cudaStream_t stream) {
  const DecodeSizes& sizes = decode.sizes;
  // With sequences of equal lengths, a member's loads then take one round.
  const unsigned wanted =
      ceil_div(ceil_div(split.most_partials(sizes.batch), sizes.batch), kLoadsAtOnce);
  const unsigned teams_per_block = kThreads / std::min(std::bit_ceil(wanted), kLargestTeam);
  const unsigned teams_per_query = std::bit_ceil<unsigned>(partials.width / kFeatures);
  const int64_t teams = int64_t{sizes.batch} * partials.rows * teams_per_query;
  const Params params = {decode,
                         partials,
                         std::countr_zero(teams_per_block),
                         std::countr_zero(teams_per_query),
                         Divisor(partials.rows),
                         Divisor(sizes.group_rows()),
                         Divisor(sizes.gqa_group_size())};
  with_floating_type<4>(decode.caches.type, [&]<class T>() {
    launch(combine_parts<T>, {unsigned(ceil_div(teams, teams_per_block)), kThreads}, stream,
           params);
  });
}

}  // namespace jaxkern::kv_cache

// Decoding's second kernel. A team of threads takes four features of one query. Its members deal
// the partial results out among themselves, and then join what they have in a tree.
#include <bit>
#include <cfloat>

#include "cache/split.h"
#include "common/vector.cuh"

namespace jaxkern::cache {
namespace {

constexpr int kThreads = 256;
constexpr int kFeatures = 4;
// Members lie at least eight threads apart, so that neighbours read whole cache lines.
constexpr int kLargestTeam = kThreads / 8;
constexpr int kLoadsAtOnce = 8;

struct Params {
  Decode decode;
  Partials partials;
  int team_size;
};

struct Partial {
  Vector<float, kFeatures> values;
  Denominator denominator;

  static JK_DEVICE Partial of_logit(float logit) { return {{}, {logit, 1}}; }
  static JK_DEVICE Partial empty() { return {{}, {-FLT_MAX, 0}}; }

  JK_DEVICE void join(const Partial& other) {
    const float maximum = fmaxf(denominator.maximum, other.denominator.maximum);
    const float own = fast_exp(denominator.maximum - maximum);
    const float others = fast_exp(other.denominator.maximum - maximum);
    repeat<kFeatures>([&](int i) { values[i] = values[i] * own + other.values[i] * others; });
    denominator = {maximum, denominator.sum * own + other.denominator.sum * others};
  }
};

// Every `stride`th of the partial results in `which`.
JK_DEVICE Partial join_all(const Partials& partials, Range which, int stride, int row,
                           int feature) {
  Partial total = Partial::empty();
#pragma unroll 1
  for (int first = which.begin; first < which.end; first += kLoadsAtOnce * stride) {
    Partial loaded[kLoadsAtOnce];
    repeat<kLoadsAtOnce>([&](int i) {
      loaded[i] = Partial::empty();
      if (first + i * stride >= which.end) return;
      const int64_t index = partials.index(first + i * stride, row);
      const float* values = partials.values + index * partials.width + feature;
      loaded[i] = {Stored<float, kFeatures>::load_global(values).words,
                   partials.denominators[index]};
    });
    repeat<kLoadsAtOnce>([&](int i) { total.join(loaded[i]); });
  }
  return total;
}

JK_DEVICE void write_result(const Decode& decode, Partial total, int sequence, int row,
                            int feature) {
  const DecodeSizes& sizes = decode.sizes;
  const int group = sizes.group_size(), token = row % sizes.group_rows() / group;
  const int head = row / sizes.group_rows() * group + row % group;
  const bool sees_nothing = total.denominator.sum == 0;
  if (decode.sinks) total.join(Partial::of_logit(decode.sinks[sequence][head]));

  const auto [maximum, sum] = total.denominator;
  const int64_t query = (int64_t{sequence} * sizes.tokens + token) * sizes.heads + head;
  if (decode.residual && feature == 0) decode.residual[query] = maximum + logf(sum);
  float out[kFeatures];
  repeat<kFeatures>(
      [&](int i) { out[i] = sees_nothing ? 0 : rough_quotient(total.values[i], sum); });
  with_floating_type<4>(decode.caches.type, [&]<class T>() {
    T* target = static_cast<T*>(decode.out) + query * sizes.head_size + feature;
    Stored<T, kFeatures>::from(out).store_part(target, {0, sizes.head_size - feature});
  });
}

__global__ void __launch_bounds__(kThreads, 3)
    combine_parts(const __grid_constant__ Params params) {
  const Partials& partials = params.partials;
  const int teams = kThreads / params.team_size, member = threadIdx.x / teams;
  const int teams_per_row = partials.width / kFeatures;
  const int64_t team = int64_t{blockIdx.x} * teams + threadIdx.x % teams;
  const int64_t query = team / teams_per_row;
  const int sequence = query / partials.rows, row = query % partials.rows;
  const int feature = team % teams_per_row * kFeatures;
  const bool exists = sequence < params.decode.sizes.batch;

  const Range all = exists ? partials.of_sequence[sequence] : Range{0, 0};
  Partial total = join_all(partials, {all.begin + member, all.end}, params.team_size, row, feature);

  __shared__ Partial handed[kThreads];
  for (int half = params.team_size / 2; half > 0; half /= 2) {
    if (half <= member && member < 2 * half) handed[threadIdx.x] = total;
    __syncthreads();
    if (member < half) total.join(handed[threadIdx.x + half * teams]);
  }
  if (exists && member == 0) write_result(params.decode, total, sequence, row, feature);
}

}  // namespace

void launch_combine(const Decode& decode, const Split& split, const Partials& partials,
                    cudaStream_t stream) {
  // With sequences of equal lengths, a member's loads then fill half of one round.
  const unsigned wanted = ceil_div(ceil_div(split.parts, decode.sizes.batch), kLoadsAtOnce / 2);
  const int team_size = std::min<int>(std::bit_ceil(wanted), kLargestTeam);
  const int64_t teams = int64_t{decode.sizes.batch} * partials.rows * (partials.width / kFeatures);
  launch(combine_parts, {unsigned(ceil_div(teams * team_size, kThreads)), kThreads}, stream,
         {decode, partials, team_size});
}

}  // namespace jaxkern::cache

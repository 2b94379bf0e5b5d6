// Sampling without a sort. A cluster takes a row.
//
// Each token draws an exponential waiting time from a hash of its index, and the one with the most
// weight per time wins the race: that is a sample. Top-p needs no threshold. If the tokens that
// outrank the winner already weigh enough, it was not kept, and the race is run among those again.
// Weights are summed as integers, so no result depends on how many blocks share the row.
#include <bit>
#include <cfloat>

#include "common/hash.cuh"
#include "common/rows/team.cuh"
#include "sampling/radix_select.cuh"
#include "sampling/sample.h"
#include "sm80/pipeline.cuh"

namespace jaxkern::sampling {
namespace {

constexpr int kLargestCluster = 16;

struct Tally {
  uint64_t best = 0;  // A rank.
  uint64_t weight = 0, untempered_weight = 0;

  JK_DEVICE void merge(auto lanes) {
    lanes.maximum(best);
    lanes.sum(weight, untempered_weight);
  }
};

struct Shared {
  static_assert(kThreads / kWarpSize + kLargestCluster <= kWarpSize, "the team needs more room");
  rowwise::Exchange<Tally> exchange;
  RadixSelect select;
};

struct Params : Sample {
  Ranking ranking;
  int blocks_per_row;
  float unit;  // The largest weight as an integer. A row's sum then fits in 63 bits.
};

class WaitingTimes {
 public:
  JK_DEVICE WaitingTimes(const uint32_t* key, int words) {
    for (int i = 0; i < words; ++i) {
      low_ = mix(low_ ^ key[i]) + high_;
      high_ = mix(high_ + low_);
    }
  }

  // The short ones decide a race, so those keep all 32 bits.
  JK_DEVICE float operator[](int index) const {
    const uint32_t bits = mix(mix(low_ + index * kHashStride) + high_);
    const float uniform = fmaf(bits, 0x1p-32f, 0x1p-33f);
    return uniform < 0x1p-6f ? -small_log1p(-uniform) : -__logf(1 - uniform);
  }

 private:
  uint32_t low_ = kHashStride, high_ = kHashStride;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) sample_rows(const __grid_constant__ Params params) {
  Shared& shared = sm80::dynamic_shared<Shared>();
  const int index = blockIdx.x / params.blocks_per_row;
  const Row<T> row = {static_cast<const T*>(params.logits.data) + int64_t{index} * params.classes,
                      params.classes, int(blockIdx.x % params.blocks_per_row),
                      params.blocks_per_row};
  rowwise::Team<Tally> team(shared.exchange.bytes, kThreads, row.blocks);
  const Ranking& ranking = params.ranking;
  const auto finish = [&](int token, float log_prob) {
    if (row.block > 0 || threadIdx.x > 0) return;
    params.tokens[index] = token, params.log_probs[index] = log_prob;
  };

  Tally top;
  row.for_each([&](float logit, int i) {
    top.best = max(top.best, ranking.rank(isnan(logit) ? kInfinity : logit, i));
  });
  team.reduce(top);
  const float maximum = ranking.value_of(top.best), temperature = params.temperature[index];
  const float top_p = params.top_p[index], min_p = params.min_p[index];
  if (!isfinite(maximum) || !(temperature >= 0) || isnan(top_p) || isnan(min_p)) {
    return finish(-1, NAN);
  }

  const bool is_greedy = temperature < FLT_MIN;
  const float coldness = is_greedy ? 0 : fast_reciprocal(temperature);
  const float least_weight = fminf(fmaxf(min_p, FLT_MIN), 1);
  const WaitingTimes times(params.keys + int64_t{index} * params.key_words, params.key_words);
  const auto race = [&](uint64_t lowest_rank, bool sums_untempered) {
    Tally tally;
    row.for_each([&](float logit, int i) {
      const float distance = fmaxf(logit - maximum, -FLT_MAX);
      if (sums_untempered) tally.untempered_weight += uint64_t(fast_exp(distance) * params.unit);
      // Without branches, so that a vector's tokens overlap.
      const bool runs = logit != -kInfinity && ranking.rank(logit, i) >= lowest_rank;
      const float weight = !runs ? 0 : fast_exp(distance * coldness);
      tally.weight += uint64_t(weight * params.unit);
      const uint64_t speed = ranking.rank(weight * fast_reciprocal(times[i]), i);
      tally.best = max(tally.best, weight >= least_weight ? speed : 0);
    });
    team.reduce(tally);
    return tally;
  };

  const int top_k = params.top_k[index];
  const bool cuts = 0 < top_k && top_k < row.classes;
  const Tally all = race(is_greedy ? top.best
                         : cuts    ? shared.select.threshold(row, ranking, top_k)
                                   : 0,
                         /*sums_untempered=*/true);
  int token = ranking.index_of(all.best);
  while (top_p < 1 && token != ranking.index_of(top.best)) {
    const Tally ahead = race(ranking.rank(row.logits[token], token) + 1, false);
    if (double(ahead.weight) < top_p * double(all.weight)) break;
    token = ranking.index_of(ahead.best);
  }
  finish(token, float(row.logits[token]) - maximum - logf(all.untempered_weight / params.unit));
}

}  // namespace

void launch_sample(const Sample& sample, cudaStream_t stream) {
  with_floating_type<4>(sample.logits.type, [&]<class T>() {
    const auto kernel = sample_rows<T>;
    // As many blocks for a row as run at once and have a vector for each thread.
    const unsigned useful = std::min(ceil_div(sample.classes, kThreads * kLength),
                                     has_clusters() ? kLargestCluster : 1);
    LaunchShape shape = {0, kThreads, sizeof(Shared), std::bit_floor(useful)};
    while (shape.cluster_blocks > 1 &&
           resident_blocks(reinterpret_cast<const void*>(kernel), shape) <
               int64_t{sample.rows} * shape.cluster_blocks) {
      shape.cluster_blocks /= 2;
    }
    shape.blocks = sample.rows * shape.cluster_blocks;
    const float unit = uint64_t{1} << (63 - std::bit_width(unsigned(sample.classes)));
    launch(kernel, shape, stream,
           {sample, Ranking(sample.classes), int(shape.cluster_blocks), unit});
  });
}

}  // namespace jaxkern::sampling

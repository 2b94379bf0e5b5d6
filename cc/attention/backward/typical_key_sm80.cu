// Finds a key near those of each head, for the correction in query_grad_epilogue.cuh.
//
// Any key would be unbiased, but a far one adds error. So only keys count whose value has a
// gradient, which leaves out all that is hidden, by whatever option. Each warp averages a few from
// its stretch of the sequence. Stretches that get next to no weight are dropped, and a median of
// the others ignores outliers.
#include "attention/arrays.cuh"
#include "attention/stages.h"
#include "common/vector.cuh"

namespace jaxkern::attention {
namespace {

constexpr int kWarps = 9, kMostKeysPerWarp = 8;

struct Params {
  Problem problem;
  HeadArray value_grad;
  float* typical_keys;
  int keys_per_warp;
};

// Zero only if all of this key's is. As a rule, its first few features tell.
template <class T>
JK_DEVICE float size_of_gradient(MatrixView<T> grads, int key) {
  constexpr int kLength = sizeof(uint4) / sizeof(T);
  float size = 0;
  for (int feature = 0; size == 0 && feature < grads.columns; feature += kLength) {
    const uint4 bits = __ldg(grads.template vector_at<uint4>(key, feature));
    repeat<kLength>([&](int i) { size += fabsf(float(reinterpret_cast<const T*>(&bits)[i])); });
  }
  return size;
}

// Some keys that count: a bit for each from `first` on.
struct Sample {
  int first;
  uint32_t keys = 0;
  float weight = 0;  // The size of the largest gradient.

  template <class T>
  JK_DEVICE Sample(Range stretch, MatrixView<T> value_grads) : first(stretch.begin) {
    const auto probe = [&](int count) {
      const int key = first + lane_index();
      const bool is_probed = key < min(first + count, stretch.end);
      const float size = is_probed ? fmaxf(size_of_gradient(value_grads, key), 0) : 0;
      keys = __ballot_sync(kAllLanes, size > 0);
      weight = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(size)));
    };
    // These scattered reads are most of the kernel's time, and as a rule the first keys all count.
    probe(kMostKeysPerWarp);
    if (__popc(keys) >= min(stretch.size(), kMostKeysPerWarp)) return;
    for (; first < stretch.end; first += kWarpSize) {
      probe(kWarpSize);
      if (keys) return;
    }
  }
};

// Of the first `count` keys of the sample. NaN where that is not finite.
template <class T>
JK_DEVICE void average(MatrixView<T> keys, Sample sample, int count, float* mean) {
  constexpr int kLength = sizeof(uint4) / sizeof(T);
  count = min(__popc(sample.keys), count);
#pragma unroll 1
  for (int feature = lane_index() * kLength; feature < keys.columns;
       feature += kWarpSize * kLength) {
    uint4 rows[kMostKeysPerWarp] = {};
    uint32_t rest = sample.keys;
    repeat<kMostKeysPerWarp>([&](int i) {
      const int key = sample.first + __ffs(rest) - 1;
      if (i < count) rows[i] = __ldg(keys.template vector_at<uint4>(key, feature));
      rest &= rest - 1;
    });
    repeat<kLength>([&](int column) {
      float sum = 0;
      repeat<kMostKeysPerWarp>(
          [&](int i) { sum += float(reinterpret_cast<T*>(rows + i)[column]); });
      mean[feature + column] = count && isfinite(sum) ? rough_quotient(sum, float(count)) : NAN;
    });
  }
}

// Passes over NaN, as fminf and fmaxf do.
JK_DEVICE float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    typical_key(const __grid_constant__ Params params) {
  __shared__ float means[kWarps][kMaxHeadSize], weights[kWarps];
  const auto& [problem, value_grad, typical_keys, keys_per_warp] = params;
  const Sizes& sizes = problem.sizes;
  const int batch = blockIdx.x / sizes.key_heads, head = blockIdx.x % sizes.key_heads;
  const int warp = warp_index();

  const Band band = Band::of(problem, batch);
  const int begin = max(band.columns_of(0).begin, 0), end = band.columns_of(band.rows - 1).end;
  const auto border = [&](int part) { return begin + int(int64_t{end - begin} * part / kWarps); };
  const Sample sample({border(warp), border(warp + 1)}, view<T>(value_grad, batch, head, 0));
  average(view<T>(problem.key, batch, head, 0), sample, keys_per_warp, means[warp]);
  if (lane_index() == 0) weights[warp] = sample.weight;
  __syncthreads();

  // The heaviest stretch is no measure: trained models park most of their weight on one token.
  float heaviest = 0, second = 0;
  repeat<kWarps>([&](int i) {
    second = fmaxf(second, fminf(heaviest, weights[i]));
    heaviest = fmaxf(heaviest, weights[i]);
  });

  // Tukey's ninther.
#pragma unroll 1
  for (int feature = threadIdx.x; feature < sizes.head_size; feature += kWarps * kWarpSize) {
    const auto mean = [&](int i) {
      return weights[i] >= second * 0x1p-8f ? means[i][feature] : NAN;
    };
    const auto of_three = [&](int i) { return median(mean(i), mean(i + 3), mean(i + 6)); };
    const float typical = median(of_three(0), of_three(1), of_three(2));
    typical_keys[int64_t{blockIdx.x} * sizes.head_size + feature] = isnan(typical) ? 0 : typical;
  }
}

}  // namespace

void find_typical_key(const Pass& pass, const Gradients& gradients) {
  const Sizes& sizes = pass.problem.sizes;
  // Short sequences come in large batches, and must not be read in full.
  const int keys_per_warp = std::clamp(sizes.keys / 32, 2, kMostKeysPerWarp);
  with_floating_type<4>(pass.problem.type, [&]<class T>() {
    launch(typical_key<T>, {unsigned(sizes.batch * sizes.key_heads), kWarps * kWarpSize},
           pass.stream,
           {pass.problem, gradients.value, gradients.correction.typical_key, keys_per_warp});
  });
}

}  // namespace jaxkern::attention

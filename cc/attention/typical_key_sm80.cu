// Finds a key near those of each head, for the correction in query_grad.cuh.
//
// Any key would be unbiased, but a far one adds error. So only keys count whose value has a
// gradient, which leaves out all that is hidden, by whatever option. Each warp averages a few from
// its stretch of the sequence, and the median of those averages ignores outliers.
#include "attention/arrays.cuh"
#include "attention/stages.h"
#include "common/vector.cuh"

namespace jaxkern::attention {
namespace {

constexpr int kFewestWarps = 4, kMostWarps = 16, kKeysPerWarp = 4;

struct Params {
  Problem problem;
  HeadArray value_grad;
  float* typical_keys;
};

template <class T>
JK_DEVICE bool has_gradient(MatrixView<T> grads, int key) {
  for (int feature = 0; feature < grads.columns; feature += sizeof(uint4) / sizeof(T)) {
    const uint4 bits = __ldg(grads.template vector_at<uint4>(key, feature));
    if ((bits.x | bits.y | bits.z | bits.w) & 0x7fff7fff) return true;
  }
  return false;
}

// Of the first few keys of a stretch that count. NaN if there is none.
template <class T>
JK_DEVICE void average(MatrixView<T> keys, MatrixView<T> value_grads, Range stretch, float* mean) {
  int first = stretch.begin - kWarpSize;
  uint32_t live = 0;
  while (!live && (first += kWarpSize) < stretch.end) {
    const int key = first + lane_index();
    live = __ballot_sync(kAllLanes, key < stretch.end && has_gradient(value_grads, key));
  }
  const int count = min(__popc(live), kKeysPerWarp);
  constexpr int kPerLane = kMaxHeadSize / kWarpSize;
  float sums[kPerLane] = {};
  repeat<kKeysPerWarp>([&](int) {
    const int key = first + __ffs(live) - 1;
    repeat<kPerLane>([&](int i) {
      const int feature = i * kWarpSize + lane_index();
      if (live && feature < keys.columns)
        sums[i] += float(*keys.template vector_at<T>(key, feature));
    });
    live &= live - 1;
  });
  repeat<kPerLane>([&](int i) { mean[i * kWarpSize + lane_index()] = sums[i] / count; });
}

// Of the finite ones, or zero.
JK_DEVICE float median(const float (&numbers)[kMostWarps]) {
  int finite = 0;
  repeat<kMostWarps>([&](int i) { finite += isfinite(numbers[i]); });
  float middle = 0;
  repeat<kMostWarps>([&](int i) {
    int below = 0, up_to = 0;
    repeat<kMostWarps>([&](int j) {
      below += numbers[j] < numbers[i];
      up_to += numbers[j] <= numbers[i];
    });
    if (below <= finite / 2 && finite / 2 < up_to) middle = numbers[i];
  });
  return middle;
}

template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    typical_key(const __grid_constant__ Params params) {
  __shared__ float means[kMostWarps][kMaxHeadSize];
  const auto& [problem, value_grad, typical_keys] = params;
  const Sizes& sizes = problem.sizes;
  const int batch = blockIdx.x / sizes.key_heads, head = blockIdx.x % sizes.key_heads;
  const int warp = warp_index(), warps = blockDim.x / kWarpSize;

  const Band band = Band::of(problem, batch);
  const int begin = max(band.columns_of(0).begin, 0), end = band.columns_of(band.rows - 1).end;
  const auto border = [&](int part) { return begin + int(int64_t{end - begin} * part / warps); };
  average(view<T>(problem.key, batch, head, 0), view<T>(value_grad, batch, head, 0),
          {border(warp), border(warp + 1)}, means[warp]);
  __syncthreads();

  for (int feature = threadIdx.x; feature < sizes.head_size; feature += blockDim.x) {
    float numbers[kMostWarps];
    repeat<kMostWarps>([&](int i) {
      numbers[i] = i < warps && isfinite(means[i][feature]) ? means[i][feature] : NAN;
    });
    typical_keys[int64_t{blockIdx.x} * sizes.head_size + feature] = median(numbers);
  }
}

}  // namespace

void find_typical_key(const Pass& pass, const Gradients& gradients) {
  const Sizes& sizes = pass.problem.sizes;
  // Short sequences come in large batches, and must not be read in full.
  const unsigned warps = std::clamp(sizes.keys / (4 * kKeysPerWarp), kFewestWarps, kMostWarps);
  with_floating_type<4>(pass.problem.type, [&]<class T>() {
    launch(typical_key<T>, {unsigned(sizes.batch * sizes.key_heads), warps * kWarpSize},
           pass.stream, {pass.problem, gradients.value, gradients.typical_key.data});
  });
}

}  // namespace jaxkern::attention

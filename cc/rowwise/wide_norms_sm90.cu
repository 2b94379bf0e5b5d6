// A wide row's weights outgrow the L1 cache, and so do the sums of their gradients. Here they stay
// in the registers of a cluster, and each of a pass's two halves reads a row from shared memory.
#include <climits>

#include "common/rows/format.cuh"
#include "rowwise/moments.cuh"
#include "rowwise/wide_norms.h"
#include "rowwise/wide_rows.cuh"

namespace jaxkern::rowwise {
namespace {

// Workers have no registers for what they would make of the options.
struct Constants {
  bool centers;
  float epsilon;
  Moments<float>::Width width;

  Constants(NormOptions options, int width)
      : centers(options.centers), epsilon(options.epsilon), width(width) {}
};

struct Forward {
  WidePlan plan;
  WideArrays arrays;
  Constants constants;
  Array scale, bias, mean, variance;
};

struct Backward {
  WidePlan plan;
  WideArrays arrays;  // x and the result's gradient; the mean and the variance.
  Constants constants;
  Array scale;
  float* partial_sums[2];  // For the scale and the bias.
};

// As many workers as the registers hold. Only the last reaches 2^18 columns with three numbers for
// each, but its few warps hide less of each other's latency.
template <bool kIsAligned>
using ForwardLayout =
    WideLayout<Moments<float>, 1, /*kColumns=*/32, /*kWorkers=*/16, /*kStages=*/kIsAligned ? 4 : 6>;
using BackwardLayout = WideLayout<Projections<float>, 2, 32, 14, 4>;
using WidestBackwardLayout = WideLayout<Projections<float>, 2, 64, 8, 3>;

// The mean of a sample of the warp's elements, and exactly their value if they are equal. Lanes
// that share a center can simply add their moments.
template <int kColumns>
JK_DEVICE float common_center(const auto& share) {
  constexpr int kSamples = 4;
  float samples[kSamples];
  repeat<kSamples>([&](int i) { samples[i] = share.read(0, i * kColumns / kSamples)[0]; });
  const float origin = Lanes<true>{}.first(share.has(0) ? samples[0] : 0);
  float distance = 0;
  repeat<kSamples>(
      [&](int i) { distance += share.has(i * kColumns / kSamples) ? samples[i] - origin : 0; });
  Lanes<true>{}.sum(distance);
  return origin + distance / (kSamples * kWarpSize);
}

template <class T, bool kIsAligned>
__global__ void __launch_bounds__(ForwardLayout<kIsAligned>::kMaxThreads, 1)
    wide_norm(const __grid_constant__ Forward p) {
  using Rows = WideRows<ForwardLayout<kIsAligned>, T, kIsAligned>;
  const Rows rows(p.plan);
  const auto write_row = [&](int row, const Moments<float>& moments) {
    moments.write(p.mean, p.variance, row, p.constants.width);
  };
  rows.run(p.arrays, write_row, [&] {
    const auto scale = rows.load(p.scale, 1), bias = rows.load(p.bias, 0);
    const auto summarize = [&](const auto& share) {
      Moments<float> moments = {.count = float(rows.strip_columns())};
      if (p.constants.centers) moments.center = common_center<Rows::kColumns>(share);
      Rows::for_each_run([&](int first) {
        const auto x = share.read(0, first);
        repeat<Rows::kRun>([&](int i) {
          const float distance = x[i] - moments.center;
          if (share.has(first)) moments.first += distance, moments.second += distance * distance;
        });
      });
      if (!p.constants.centers) moments.first = 0;
      Lanes<true>{}.sum(moments.first, moments.second);
      return moments;
    };
    rows.for_each_row(summarize, [&](const auto& share, const Moments<float>& moments) {
      const Normalizer normalize(moments, p.constants.width, p.constants.epsilon);
      Rows::for_each_run([&](int first) {
        auto x = share.read(0, first);
        repeat<Rows::kRun>(
            [&](int i) { x[i] = normalize(x[i]) * scale[first + i] + bias[first + i]; });
        share.write(first, x);
      });
    });
  });
}

template <class Layout, class T, bool kIsAligned>
__global__ void __launch_bounds__(Layout::kMaxThreads, 1)
    wide_norm_grad(const __grid_constant__ Backward p) {
  using Rows = WideRows<Layout, T, kIsAligned>;
  const Rows rows(p.plan);
  const auto mean_of = [&](const auto& share) {
    return p.constants.centers ? share.numbers[0] : 0;
  };
  const auto factor_of = [&](const auto& share) {
    return inverse_deviation(share.numbers[1], p.constants.epsilon);
  };
  const auto write_row = [](int, const Projections<float>&) {};
  rows.run(p.arrays, write_row, [&] {
    const auto scale = rows.load(p.scale, 1);
    typename Rows::Values scale_sums = {}, bias_sums = {};
    const auto summarize = [&](const auto& share) {
      const float mean = mean_of(share), factor = factor_of(share);
      Projections<float> projections;
      Rows::for_each_run([&](int first) {
        const auto x = share.read(0, first), grad = share.read(1, first);
        repeat<Rows::kRun>([&](int i) {
          const float normalized = (x[i] - mean) * factor, scaled = grad[i] * scale[first + i];
          scale_sums[first + i] += grad[i] * normalized, bias_sums[first + i] += grad[i];
          if (!share.has(first)) return;
          projections.on_ones += scaled, projections.on_normalized += scaled * normalized;
        });
      });
      projections.merge(Lanes<true>{});
      return projections;
    };
    rows.for_each_row(summarize, [&](const auto& share, const Projections<float>& projections) {
      const float mean = mean_of(share), factor = factor_of(share);
      const float per_column = p.constants.width.reciprocal;
      const float constant = p.constants.centers ? -projections.on_ones * per_column : 0;
      const float slope = -projections.on_normalized * per_column * factor;
      Rows::for_each_run([&](int first) {
        const auto x = share.read(0, first);
        auto grad = share.read(1, first);
        repeat<Rows::kRun>([&](int i) {
          grad[i] = (grad[i] * scale[first + i] + (slope * (x[i] - mean) + constant)) * factor;
        });
        share.write(first, grad);
      });
    });
    rows.write_sums(scale_sums, p.partial_sums[0]);
    rows.write_sums(bias_sums, p.partial_sums[1]);
  });
}

bool can_take(Shape shape, Arrays streamed) {
  const ElementType type = streamed.begin()->type;
  return shape.groups == 1 && size_of(type) == 2 && all_are(streamed, type) && is_hopper();
}

template <class Layout, class Params>
std::optional<WidePlan> plan_for(void (*kernel)(Params), Shape shape, int max_clusters) {
  const auto count_blocks = [=](LaunchShape blocks) {
    return leaving_room(resident_blocks(reinterpret_cast<const void*>(kernel), blocks));
  };
  return make_wide_plan(shape, Layout::kDemands, max_clusters,
                        {multiprocessor_count(), max_shared_bytes(), has_clusters(), count_blocks});
}

template <class Layout>
std::optional<int> launch_backward(const NormBackward& p, float* partial_sums, Shape shape,
                                   cudaStream_t stream) {
  void (*kernel)(Backward);
  with_floating_type<2>(p.x.type, [&]<class T>() {
    kernel =
        shape.is_aligned() ? wide_norm_grad<Layout, T, true> : wide_norm_grad<Layout, T, false>;
  });
  const auto plan = plan_for<Layout>(kernel, shape, max_summing_blocks_per_group(shape));
  if (!plan) return {};
  const WideArrays arrays = {
      {p.x.data, p.out_grad.data},
      {static_cast<const float*>(p.mean.data), static_cast<const float*>(p.variance.data)},
      p.x_grad.data};
  float* const bias_sums = partial_sums + plan->clusters * shape.width;
  jaxkern::launch(kernel, plan->launch_shape, stream,
                  {*plan,
                   arrays,
                   {p, shape.width},
                   p.scale.array,
                   {p.scale_grad ? partial_sums : nullptr, p.bias_grad ? bias_sums : nullptr}});
  return plan->clusters;
}

}  // namespace

bool launch_wide_norms(const NormForward& p, Shape shape, cudaStream_t stream) {
  if (p.residual || p.input_bias || !can_take(shape, {p.x, p.out})) return false;
  if (has_float64({p.scale.array, p.bias.array, p.mean, p.variance})) return false;
  void (*kernel)(Forward);
  with_floating_type<2>(p.x.type, [&]<class T>() {
    kernel = shape.is_aligned() ? wide_norm<T, true> : wide_norm<T, false>;
  });
  const auto plan = shape.is_aligned() ? plan_for<ForwardLayout<true>>(kernel, shape, INT_MAX)
                                       : plan_for<ForwardLayout<false>>(kernel, shape, INT_MAX);
  if (!plan) return false;
  const WideArrays arrays = {.inputs = {p.x.data}, .out = p.out.data};
  jaxkern::launch(
      kernel, plan->launch_shape, stream,
      {*plan, arrays, {p, shape.width}, p.scale.array, p.bias.array, p.mean, p.variance});
  return true;
}

std::optional<int> launch_wide_norms(const NormBackward& p, void* partial_sums, Shape shape,
                                     cudaStream_t stream) {
  if (p.total_grad || p.mean_grad || p.variance_grad) return {};
  if (p.input_bias_grad || p.residual_grad || has_float64({p.mean, p.variance})) return {};
  if (!can_take(shape, {p.x, p.out_grad, p.x_grad})) return {};
  float* const sums = static_cast<float*>(partial_sums);
  const auto clusters = launch_backward<BackwardLayout>(p, sums, shape, stream);
  return clusters ? clusters : launch_backward<WidestBackwardLayout>(p, sums, shape, stream);
}

}  // namespace jaxkern::rowwise

// Norms whose threads keep their columns' weights, and the sums of their gradients, in registers.
//
// Hopper's memory leaves a forward pass some 30 instructions for a 16-bit element. The row engine
// spends that many on narrow rows and more on odd ones, largely to find its place and its weights.
// It also asks for the weights only after the reduction, which small arrays have to wait for.
#include "common/rows/format.cuh"
#include "rowwise/moments.cuh"
#include "rowwise/resident_norms.h"
#include "rowwise/resident_rows.cuh"

namespace jaxkern::rowwise {
namespace {

struct Forward {
  static constexpr int kStages = 4;

  ResidentPlan plan;
  Streams<2> inputs;  // x and the residual.
  Weight scale, bias;
  NormOptions options;
  void *out, *total;
  Array mean, variance;
};

struct Backward {
  static constexpr int kStages = 3;

  ResidentPlan plan;
  Streams<3> inputs;  // What was normalized, and the gradients of the result and of the total.
  Weight scale;
  NormOptions options;
  const float *mean, *variance;
  void* x_grad;
  float* partial_sums[2];  // For the scale and the bias.
};

// The mean of a sample of the row's elements in this warp, and exactly their value if they are
// equal. Lanes that share a center can simply add their moments.
template <class Rows>
JK_DEVICE float common_center(const Rows& rows, const auto& team, const typename Rows::Values& x) {
  constexpr int kSamples = 4;
  const float origin = __shfl_sync(kAllLanes, rows.strip_columns() > 0 ? x[0] : 0, 0, rows.lanes());
  float distance = 0;
  rows.for_each_element([&](int i) {
    if (i < kSamples) distance += x[i] - origin;
  });
  team.sum_within_warp(distance);
  return origin + distance * fast_reciprocal(kSamples * rows.lanes());
}

// So few registers leave room for 20, 16 or 12 warps, which hide each other's reductions.
constexpr int forward_registers(int columns) {
  return columns <= 20 ? 96 : are_vectors(columns) && columns <= 32 ? 128 : 168;
}

template <class T, int kColumns>
__global__ void __maxnreg__(forward_registers(kColumns))
    resident_norm(const __grid_constant__ Forward p) {
  extern __shared__ __align__(128) char resident_shared[];
  ResidentRows<T, kColumns, Forward::kStages, 2> rows(p.plan, p.inputs, resident_shared);
  const auto scale = rows.load(p.scale, 1), bias = rows.load(p.bias, 0);
  auto team = rows.template team<Moments<float>>();
  const Moments<float>::Width width = p.plan.width;

  rows.for_each_row([&] {
    auto x = rows.read(0);
    if (p.total) {
      // The norm is that of the total as the caller gets it, so after rounding.
      const auto residual = rows.read(1);
      repeat<kColumns>([&](int i) { x[i] += residual[i]; });
      rows.write(p.total, x, 1);
      Stored<T, kColumns>::from(x.values).to(x.values);
    }

    Moments<float> moments = {.count = float(rows.strip_columns())};
    if (p.options.centers) moments.center = common_center(rows, team, x);
    const float center = moments.center;
    rows.for_each_element([&](int i) {
      x[i] -= center;
      moments.first += x[i], moments.second += x[i] * x[i];
    });
    if (!p.options.centers) moments.first = 0;
    team.sum_within_warp(moments.first, moments.second);
    team.reduce_warps(moments);

    const Normalizer normalize(moments, width, p.options.epsilon);
    const float shift = normalize(center);
    if (rows.leads_row()) moments.write(p.mean, p.variance, rows.row(), width);
    repeat<kColumns>([&](int i) { x[i] = (x[i] * normalize.factor + shift) * scale[i] + bias[i]; });
    rows.write(p.out, x, 0);
  });
}

template <class T, int kColumns>
__global__ void __launch_bounds__(max_resident_threads(kColumns), 1)
    resident_norm_grad(const __grid_constant__ Backward p) {
  extern __shared__ __align__(128) char resident_shared[];
  ResidentRows<T, kColumns, Backward::kStages, 3> rows(p.plan, p.inputs, resident_shared);
  float next_mean = 0, next_variance = 1;
  const auto load_statistics = [&](int ahead) {
    if (!rows.has_row(ahead)) return;
    if (p.options.centers) next_mean = __ldg(p.mean + rows.row(ahead));
    next_variance = __ldg(p.variance + rows.row(ahead));
  };
  load_statistics(0);
  const auto scale = rows.load(p.scale, 1);
  auto team = rows.template team<Projections<float>>();
  const float per_column = 1 / float(p.plan.width);
  Vector<float, kColumns> sums[2] = {};

  rows.for_each_row([&] {
    const float mean = next_mean, factor = inverse_deviation(next_variance, p.options.epsilon);
    load_statistics(1);
    auto x = rows.read(0), grad = rows.read(1);
    Projections<float> projections;
    repeat<kColumns>([&](int i) { x[i] = (x[i] - mean) * factor; });
    rows.for_each_element([&](int i) {
      sums[0][i] += grad[i] * x[i], sums[1][i] += grad[i];
      grad[i] *= scale[i];
      projections.on_ones += grad[i], projections.on_normalized += grad[i] * x[i];
    });
    team.reduce(projections);

    const float constant = p.options.centers ? -projections.on_ones * factor * per_column : 0;
    const float slope = -projections.on_normalized * factor * per_column;
    repeat<kColumns>([&](int i) { grad[i] = grad[i] * factor + (slope * x[i] + constant); });
    if (p.inputs.count > 2) {
      const auto total_grad = rows.read(2);
      repeat<kColumns>([&](int i) { grad[i] += total_grad[i]; });
    }
    rows.write(p.x_grad, grad, 0);
  });
  if (p.partial_sums[0] || p.partial_sums[1]) rows.write_sums(sums, p.partial_sums);
}

struct Kernels {
  void (*forward)(Forward);
  void (*backward)(Backward);
};

template <class T, int kColumns = kFewestColumns>
Kernels kernels_of(int columns) {
  if constexpr (kColumns < kMostColumns) {
    if (columns > kColumns) return kernels_of<T, kColumns + 4>(columns);
  }
  return {resident_norm<T, kColumns>, resident_norm_grad<T, kColumns>};
}

// Null unless all these arrays have one 16-bit type.
Kernels kernels_for(Arrays streamed, int columns) {
  if (all_are(streamed, ElementType::kBfloat16)) return kernels_of<bfloat16>(columns);
  if (all_are(streamed, ElementType::kFloat16)) return kernels_of<float16>(columns);
  return {};
}

template <class Params>
ResidentDemands demands_of(Shape shape, int inputs) {
  const int strips = inputs * Params::kStages;
  return {.columns = choose_resident_columns(shape, strips, max_shared_bytes()),
          .strips = strips,
          .sums_columns = std::is_same_v<Params, Backward>};
}

template <class Params>
std::optional<ResidentPlan> plan_for(void (*kernel)(Params), Shape shape, ResidentDemands demands) {
  if (!kernel) return {};
  const auto count_blocks = [=](LaunchShape blocks) {
    const int resident = resident_blocks(reinterpret_cast<const void*>(kernel), blocks);
    // Room for a collective would cost a small array one more of its few steps.
    return is_large(shape) ? leaving_room(resident) : resident;
  };
  return make_resident_plan(
      shape, demands, {multiprocessor_count(), max_shared_bytes(), has_clusters(), count_blocks});
}

Weight weight_of(const Broadcast& weight) { return {weight.array, weight.offset(1)}; }

}  // namespace

bool launch_resident_norms(const NormForward& p, Shape shape, cudaStream_t stream) {
  if (p.input_bias || !p.scale.is_even() || !p.bias.is_even()) return false;
  if (has_float64({p.scale.array, p.bias.array, p.mean, p.variance})) return false;
  const Streams<2> inputs = {{p.x.data, p.residual.data}, p.residual ? 2 : 1};
  const ResidentDemands demands = demands_of<Forward>(shape, inputs.count);
  const auto kernel = kernels_for({p.x, p.residual, p.out}, demands.columns).forward;
  const auto plan = plan_for(kernel, shape, demands);
  if (!plan) return false;
  jaxkern::launch(kernel, plan->launch_shape, stream,
                  {*plan, inputs, weight_of(p.scale), weight_of(p.bias), p, p.out.data,
                   p.total.data, p.mean, p.variance});
  return true;
}

std::optional<int> launch_resident_norms(const NormBackward& p, void* partial_sums, Shape shape,
                                         cudaStream_t stream) {
  if (p.input_bias_grad || p.residual_grad || p.mean_grad || p.variance_grad) return {};
  if (!p.scale.is_even() || has_float64({p.variance})) return {};
  const Streams<3> inputs = {{p.x.data, p.out_grad.data, p.total_grad.data}, p.total_grad ? 3 : 2};
  const ResidentDemands demands = demands_of<Backward>(shape, inputs.count);
  const auto kernel =
      kernels_for({p.x, p.out_grad, p.total_grad, p.x_grad}, demands.columns).backward;
  const auto plan = plan_for(kernel, shape, demands);
  if (!plan) return {};
  const int blocks = plan->blocks_per_group.value();
  float* const scale_sums = static_cast<float*>(partial_sums);
  float* const bias_sums = scale_sums + shape.groups * blocks * shape.width;
  jaxkern::launch(kernel, plan->launch_shape, stream,
                  {*plan,
                   inputs,
                   weight_of(p.scale),
                   p,
                   static_cast<const float*>(p.mean.data),
                   static_cast<const float*>(p.variance.data),
                   p.x_grad.data,
                   {p.scale_grad ? scale_sums : nullptr, p.bias_grad ? bias_sums : nullptr}});
  return blocks;
}

}  // namespace jaxkern::rowwise

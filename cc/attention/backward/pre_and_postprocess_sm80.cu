// The memory-bound passes before and after the main backward kernels. A warp takes 16 rows.
#include "attention/backward/query_grad_epilogue.cuh"
#include "attention/backward/sums.cuh"
#include "attention/options/score_mod.cuh"
#include "attention/stages.h"
#include "sm80/mma.cuh"

namespace jaxkern::attention {
namespace {

inline constexpr int kWarpsPerPassBlock = 4;

// Hands each warp a slab. Heads vary fastest, as they do in memory. The order runs backwards, so
// that a pass starts where the kernel before it ended and ends where the next one starts: both
// then find some of their data in the L2 cache.
struct SlabGrid {
  int batch, slabs, heads;

  struct Slab {
    int batch, head, sequence, first_row;
  };

  JK_HOST_DEVICE uint32_t size() const { return batch * slabs * heads; }

  LaunchShape launch_shape() const {
    return {ceil_div(size(), kWarpsPerPassBlock), kWarpsPerPassBlock * kWarpSize};
  }

  // False for the warps of the last block that have no slab.
  JK_DEVICE bool find(Slab& slab) const {
    const uint32_t warp = blockIdx.x * kWarpsPerPassBlock + warp_index();
    if (warp >= size()) return false;
    const uint32_t index = size() - 1 - warp;
    slab.batch = index / heads / slabs;
    slab.head = index % heads;
    slab.sequence = slab.batch * heads + slab.head;
    slab.first_row = index / heads % slabs * kSlabRows;
    return true;
  }
};

// Eight lanes read 128 bytes of a row, so a warp needs four passes over its slab.
inline constexpr int kLanesPerRow = 8;
inline constexpr int kRowsPerPass = kWarpSize / kLanesPerRow;
inline constexpr int kPasses = kSlabRows / kRowsPerPass;

JK_DEVICE int row_in_pass(int pass) { return pass * kRowsPerPass + lane_index() / kLanesPerRow; }

// The dot product of row_in_pass(own_pass) of out + out_low with the same row of out_grad, as the
// main kernels' GEMMs see that. Whatever differs there would be left of a dominant key's term.
template <class T>
JK_DEVICE float dot_rows(const Problem& problem, MatrixView<T> out, MatrixView<bfloat16> out_low,
                         MatrixView<T> out_grad, int own_pass) {
  float dots[kPasses] = {};
  constexpr int kPerLane = sizeof(uint4) / sizeof(T);
  for (int column = lane_index() % kLanesPerRow * kPerLane; column < out.columns;
       column += kLanesPerRow * kPerLane) {
    uint4 high[kPasses] = {}, low[kPasses] = {}, grad[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (const int row = row_in_pass(pass); row < out.rows) {
        high[pass] = __ldg(out.template vector_at<uint4>(row, column));
        grad[pass] = __ldg(out_grad.template vector_at<uint4>(row, column));
        if (sizeof(T) == 2 && problem.out_low) {
          low[pass] = __ldcs(out_low.vector_at<uint4>(row, column));
        }
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (sizeof(T) == 2) {
        dots[pass] += dot<bfloat16, T>(low[pass], grad[pass]);
      } else if (!problem.highest_precision) {
        grad[pass] = sm80::Tf32::as_multiplied(grad[pass]);
      }
      dots[pass] += dot<T, T>(high[pass], grad[pass]);
    }
  }
  float own = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float total = quad_sum(dots[pass] + __shfl_xor_sync(kAllLanes, dots[pass], 4));
    if (pass == own_pass) own = total;
  }
  return own;
}

struct Params {
  SlabGrid grid;
  Problem problem;
  Gradients gradients;
  Workspace workspace;
};

template <class T>
__global__ void __launch_bounds__(kWarpsPerPassBlock* kWarpSize)
    preprocess(const __grid_constant__ Params params) {
  const auto& [grid, problem, gradients, workspace] = params;
  SlabGrid::Slab slab;
  if (!grid.find(slab)) return;

  // Of a row's eight lanes, the first four finish one pass each.
  const int own_pass = lane_index() % kLanesPerRow;
  const int own_row = row_in_pass(own_pass % kPasses);
  const int query = slab.first_row + own_row, length = problem.query_lengths[slab.batch];
  const int64_t row = problem.row_index(slab.batch, query, slab.head);
  const bool exists = query < problem.sizes.queries;
  const auto read = [=](const float* array) { return exists && array ? array[row] : 0; };
  const float log_sum = read(problem.lse), lse_low = read(problem.lse_low);
  const float lse_grad = read(gradients.lse);

  const auto rows_of = [&]<class Element>(Element, const HeadArray& array) {
    return view_up_to<Element>(length, array, slab.batch, slab.head, slab.first_row);
  };
  const float delta = dot_rows(problem, rows_of(T(), problem.out),
                               rows_of(bfloat16(), problem.out.at(problem.out_low)),
                               rows_of(T(), gradients.out), own_pass);

  const Sums& sums = workspace.query_sums;
  if (float4* zeros = sums.at(slab.sequence, slab.first_row)) {
    // Hopper's plain kernels add to no more columns than they pad a head to.
    const bool pads_less = !sums.is_planar && problem.is_plain();
    const int columns = pads_less ? hopper_head_size(problem.sizes.widest_head()) : sums.columns;
    for (int i = 0; i < columns / 8; ++i) zeros[i * kWarpSize + lane_index()] = {};
  }
  if (own_pass >= kPasses) return;

  const float sink = problem.sinks ? problem.sinks[slab.sequence] : -kInfinity;
  const bool is_empty = log_sum == -kInfinity;
  const bool is_all_sink = problem.lse_low && log_sum == sink && lse_low == 0;
  const bool is_unused = is_empty || is_all_sink || query >= length;
  const bool may_shift = !is_unused && (sizeof(T) == 4 || !has_small_scores(problem));
  const float shift = may_shift && exponents_of<T>(problem, 1).is_exact(log_sum) ? log_sum : 0;

  SlabStatistics& target = *workspace.statistics.at(slab.sequence, slab.first_row);
  const auto write = [=](float4* statistic, float value) {
    reinterpret_cast<float*>(statistic)[SlabStatistics::place_of(own_row)] = value;
  };
  write(target.shift, shift);
  if (shift != 0 && !__ldcg(workspace.statistics.has_shifts))
    *workspace.statistics.has_shifts = true;
  write(target.log_sum, is_unused ? kInfinity : fmaf(log_sum - shift, kLog2E, lse_low * kLog2E));
  write(target.minus_delta, is_unused ? 0 : lse_grad - delta);

  float due = lse_grad;  // What the score gradients should sum to.
  if (problem.sinks) {
    const float log_weight = is_empty ? -kInfinity : sink - log_sum - lse_low;
    const float sink_weight = expf(log_weight);
    due = sink_weight * delta - expm1f(log_weight) * lse_grad;
    if (gradients.sinks && exists) {
      gradients.sinks[row] = is_empty ? 0 : sink_weight * (lse_grad - delta);
    }
  }
  if (workspace.excess.data) {
    if (gradients.correction.given_keys.data) due = read(gradients.correction.given_sums);
    const float start = is_unused ? 0 : -due;
    SlabExcess& excess = *workspace.excess.at(slab.sequence, slab.first_row);
    excess.of_rounded[own_row] = problem.softcap ? 0 : start;
    excess.before_cap[own_row] = start;
  }
}

// Calls write(fragment, first column) for the columns of a slab's sums.
template <class Write>
JK_DEVICE void read_sums(const Sums& sums, SlabGrid::Slab slab, int columns, Write write) {
  int column = 0;
  for (; columns - column > 32; column += 64) {
    auto fragment = load_sums<64>(sums, slab.sequence, slab.first_row, column, columns);
    write(fragment, column);
  }
  if (column >= columns) return;
  auto rest = load_sums<32>(sums, slab.sequence, slab.first_row, column, columns);
  write(rest, column);
}

template <class T>
__global__ void __launch_bounds__(kWarpsPerPassBlock* kWarpSize, sizeof(T) == 2 ? 5 : 4)
    postprocess_queries(const __grid_constant__ Params params) {
  const auto& [grid, problem, gradients, workspace] = params;
  SlabGrid::Slab slab;
  if (!grid.find(slab)) return;
  QueryGradWriter<T> writer(problem, gradients, workspace.statistics, workspace.excess, slab.batch,
                            slab.head, slab.first_row);
  read_sums(workspace.query_sums, slab, problem.sizes.head_size,
            [&](auto& sums, int column) { writer.write(sums, column); });
  writer.finish();
}

template <class T>
__global__ void __launch_bounds__(kWarpsPerPassBlock* kWarpSize)
    postprocess_keys(const __grid_constant__ Params params) {
  const auto& [grid, problem, gradients, workspace] = params;
  SlabGrid::Slab slab;
  if (!grid.find(slab)) return;
  const auto convert = [&](const Sums& sums, float factor, const HeadArray& target) {
    read_sums(sums, slab, target.features, [&](auto& fragment, int column) {
      store(fragment, {factor, factor},
            view<T>(target, slab.batch, slab.head, slab.first_row, column));
    });
  };
  convert(workspace.key_sums, problem.scale[slab.batch], gradients.key);
  convert(workspace.value_sums, problem.dropout.gain, gradients.value);
}

void launch_pass(void (*kernel)(Params), int slabs, int heads, const Pass& pass,
                 const Gradients& gradients) {
  const SlabGrid grid = {pass.problem.sizes.batch, slabs, heads};
  launch(kernel, grid.launch_shape(), pass.stream, {grid, pass.problem, gradients, pass.workspace});
}

}  // namespace

void preprocess_backward(const Pass& pass, const Gradients& gradients) {
  const Workspace& workspace = pass.workspace;
  check(cudaMemsetAsync(workspace.tile_counter, 0, 2 * sizeof(int), pass.stream),
        "clear the tile counter and the flag for shifts");
  with_floating_type<4>(pass.problem.type, [&]<class T>() {
    launch_pass(preprocess<T>, workspace.statistics.slabs, pass.problem.sizes.heads, pass,
                gradients);
  });
  if (workspace.query_splits > 1) {
    check(cudaMemsetAsync(workspace.key_sums.data, 0, workspace.key_value_sums_bytes, pass.stream),
          "clear the sums of key gradients");
  }
}

void postprocess_key_sums(const Pass& pass, const Gradients& gradients) {
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    launch_pass(postprocess_keys<T>, pass.workspace.key_sums.slabs, pass.problem.sizes.key_heads,
                pass, gradients);
  });
}

void postprocess_query_sums(const Pass& pass, const Gradients& gradients) {
  with_floating_type<4>(pass.problem.type, [&]<class T>() {
    launch_pass(postprocess_queries<T>, pass.workspace.query_sums.slabs, pass.problem.sizes.heads,
                pass, gradients);
  });
}

}  // namespace jaxkern::attention

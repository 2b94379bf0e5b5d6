// The memory-bound passes before and after the main backward kernel. A warp takes 16 rows.
#pragma once

#include "attention/arrays.cuh"
#include "attention/backward_workspace.h"

namespace jaxkern::attention::backward {

static_assert(kSlabRows == kFragmentRows);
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

// The dot product of row_in_pass(own_pass) of `a` with the same row of `b`.
template <class T>
JK_DEVICE float dot_rows(MatrixView<T> a, MatrixView<T> b, int own_pass) {
  float dots[kPasses] = {};
  for (int column = lane_index() % kLanesPerRow * 8; column < a.columns; column += 64) {
    uint4 left[kPasses] = {}, right[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (const int row = row_in_pass(pass); row < a.rows) {
        left[pass] = __ldg(a.template vector_at<uint4>(row, column));
        right[pass] = __ldg(b.template vector_at<uint4>(row, column));
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) dots[pass] += dot<T>(left[pass], right[pass]);
  }
  float own = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float total = quad_sum(dots[pass] + __shfl_xor_sync(kAllLanes, dots[pass], 4));
    if (pass == own_pass) own = total;
  }
  return own;
}

struct PrepareParams {
  SlabGrid grid;
  Problem problem;
  Gradients gradients;
  Workspace workspace;
};

// Writes each query's statistics, and clears its sums and the ticket counter.
template <class T>
__global__ void __launch_bounds__(kWarpsPerPassBlock* kWarpSize)
    prepare(const __grid_constant__ PrepareParams params) {
  const auto& [grid, problem, gradients, workspace] = params;
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.ticket_counter = 0;
  SlabGrid::Slab slab;
  if (!grid.find(slab)) return;

  // Of a row's eight lanes, the first four finish one pass each.
  const int own_pass = lane_index() % kLanesPerRow;
  const int own_row = row_in_pass(own_pass % kPasses);
  const int query = slab.first_row + own_row;
  float log_sum = -kInfinity, residual_grad = 0;
  if (query < problem.sizes.queries) {
    const int64_t row = problem.row_index(slab.batch, query, slab.head);
    log_sum = problem.residual[row];
    if (gradients.residual) residual_grad = gradients.residual[row];
  }

  const auto view = [&](HeadArray array) {
    return like_out(array, params.problem.sizes).view<T>(slab.batch, slab.head, slab.first_row);
  };
  const float delta = dot_rows(view(problem.out), view(gradients.out), own_pass);

  const Sums& sums = workspace.query_sums;
  if (float4* zeros = sums.at(slab.sequence, slab.first_row)) {
    for (int i = 0; i < sums.columns / 8; ++i) zeros[i * kWarpSize + lane_index()] = {};
  }

  if (own_pass < kPasses) {
    SlabStatistics& target = *workspace.statistics.at(slab.sequence, slab.first_row);
    const int entry = own_row % 8 / 2, part = own_row / 8 * 2 + own_row % 2;
    const bool sees_nothing = log_sum == -kInfinity;
    (&target.log2_sum[entry].x)[part] = sees_nothing ? kInfinity : log_sum * kLog2E;
    (&target.minus_delta[entry].x)[part] = sees_nothing ? 0 : residual_grad - delta;
  }
}

struct ConvertParams {
  SlabGrid grid;
  Sums sums;
  PerBatch<float> scale;
  Heads target;
  // If wanted: the gradient of `scale` from each row, [batch, token, head], and what it multiplied.
  float* scale_grad = nullptr;
  Heads scaled = {};
};

// Rounds scale * sums into the target.
template <class T>
__global__ void __launch_bounds__(kWarpsPerPassBlock* kWarpSize)
    convert(const __grid_constant__ ConvertParams params) {
  constexpr int kColumns = 64;
  SlabGrid::Slab slab;
  if (!params.grid.find(slab)) return;
  const Heads& target = params.target;
  const float scale = params.scale[slab.batch];

  RowValues scale_grads = {};
  for (int column = 0; column < target.features; column += kColumns) {
    Fragment<kColumns> sums;
    const float4* source = params.sums.at(slab.sequence, slab.first_row, column) + lane_index();
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) sums.set_vector(i, __ldcs(source + i * kWarpSize));

    if (params.scale_grad) {
      const auto scaled = params.scaled.view<T>(slab.batch, slab.head, slab.first_row, column);
      sums.for_each([&](float sum, int half, int offset) {
        const int row = fragment_row(half), feature = fragment_first_column() + offset;
        if (row < scaled.rows && feature < scaled.columns) {
          scale_grads.of[half] += sum * float(*scaled.template vector_at<T>(row, feature));
        }
      });
    }
    store(sums, {scale, scale}, target.view<T>(slab.batch, slab.head, slab.first_row, column));
  }

  if (params.scale_grad) {
    const RowValues totals = {quad_sum(scale_grads.of[0]), quad_sum(scale_grads.of[1])};
    const int64_t first_token = int64_t{slab.batch} * target.tokens + slab.first_row;
    store(totals, params.scale_grad + first_token * target.heads + slab.head, target.heads,
          target.tokens - slab.first_row);
  }
}

template <class T>
void launch_prepare(const Problem& problem, const Gradients& gradients, const Workspace& workspace,
                    cudaStream_t stream) {
  const SlabGrid grid = {problem.sizes.batch, workspace.statistics.slabs, problem.sizes.heads};
  launch(prepare<T>, grid.launch_shape(), stream, {grid, problem, gradients, workspace});
  if (workspace.splits > 1) {
    check(cudaMemsetAsync(workspace.key_sums.data, 0, workspace.split_bytes, stream),
          "clear the sums of key gradients");
  }
}

template <class T>
void launch_convert(const Problem& problem, const Gradients& gradients, const Workspace& workspace,
                    cudaStream_t stream) {
  const auto run = [&](Sums sums, PerBatch<float> scale, Heads target, auto... for_scale_grad) {
    const SlabGrid grid = {target.batch, ceil_div(target.tokens, kSlabRows), target.heads};
    launch(convert<T>, grid.launch_shape(), stream, {grid, sums, scale, target, for_scale_grad...});
  };
  const Sizes& sizes = problem.sizes;
  run(workspace.query_sums, problem.scale, like_query(gradients.query, sizes), gradients.scale,
      like_query(problem.query, sizes));
  if (workspace.splits > 1) {
    run(workspace.key_sums, problem.scale, like_key(gradients.key, sizes));
    run(workspace.value_sums, {1, nullptr}, like_value(gradients.value, sizes));
  }
}

}  // namespace jaxkern::attention::backward

// The one kernel behind the activations and the residual sums. plan.h says who takes what.
//
// An operation has a `Signature kSignature`, and a call operator that hands its argument a function
// from one element of each operand to one of each result. The operands are the inputs, then the
// numbers per token, then the weights.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "common/column_sums.h"
#include "common/warp.cuh"
#include "pointwise/access.cuh"
#include "pointwise/pointwise.h"

namespace jaxkern::pointwise {

inline constexpr int kSweepThreads = kSweepWarps * kWarpSize;

struct Signature {
  int inputs, per_token = 0, weights = 0, results = 1;
  bool sums_results = false;
  int resident_blocks;  // On a multiprocessor, which limits the registers.

  constexpr int loads() const { return inputs + per_token; }
  // Steps whose loads are under way together: at least four vectors for each thread.
  constexpr int batch() const { return ceil_div(4, inputs); }
};

template <class Operation>
struct Sweep {
  static constexpr Signature kSignature = Operation::kSignature;

  Operation operation;
  std::array<Rows, kSignature.loads()> inputs;
  std::array<Weight, kSignature.weights> weights;
  std::array<Rows, kSignature.results> results;
  Sums sums;
  Plan plan;
};

// Which elements a thread takes: the same ones from each of its lines.
template <class Access>
struct Walk {
  static constexpr int kStrip = kWarpSize * Access::kLength;

  int group, band, strip;
  int position, length;  // In a line: of the first element, and how many there are.
  int steps;             // Lines that have all of them.
  int ragged_length;     // How many one more line has, the group's last.
  int64_t row;           // Of the very first element.
  int column;

  explicit JK_DEVICE Walk(const Plan& plan) {
    const Lines& lines = plan.lines;
    const int warp = warp_index(), depth = 1 << lines.log2_depth;
    const int team = blockIdx.x * (kSweepWarps >> lines.log2_depth) + (warp >> lines.log2_depth);
    const auto in_line = plan.strips.divide(team), in_group = plan.bands.divide(in_line.quotient);
    group = in_group.quotient, band = in_group.remainder, strip = in_line.remainder;
    position = strip * kStrip + lane_index() * (Access::kStride == 1 ? Access::kLength : 1);

    const int64_t first_line = int64_t{band} * (lines.steps * depth) + (warp & (depth - 1));
    const auto place = plan.width.divide(position);
    row = group * plan.shape.rows_per_group + first_line * lines.rows + place.quotient;
    column = place.remainder;

    length = group < plan.shape.groups ? count_below(lines.length) : 0;
    const int last_length = min(length, count_below(lines.rest));
    const int whole = min(lines.whole - first_line, int64_t{lines.steps * depth});
    const int usable = length > 0 ? whole + (last_length == length) : 0;
    steps = min(max(usable + depth - 1, 0) >> lines.log2_depth, lines.steps);
    ragged_length = steps < lines.steps && steps * depth == whole ? last_length : 0;
  }

  JK_DEVICE Array first_in(const Rows& rows, bool per_token) const {
    return advanced(rows.array, per_token ? row : row * rows.pitch + (rows.origin + column));
  }

 private:
  JK_DEVICE int count_below(int end) const {
    return min(ceil_div(max(end - position, 0), Access::kStride), Access::kLength);
  }
};

// What a thread keeps from line to line, and its work on one.
template <class Operation, int kLength>
class Columns {
  static constexpr Signature kSignature = Operation::kSignature;
  static constexpr int kLoads = kSignature.loads(), kOperands = kLoads + kSignature.weights;

 public:
  template <class Access>
  using Loaded = std::array<typename Access::Bits, kLoads>;

  Floats<kLength> sums[kSignature.results] = {};

  JK_DEVICE Columns(const Sweep<Operation>& sweep, const auto& walk) : sweep_(sweep) {
    repeat<kLoads>([&](int j) { inputs_[j] = walk.first_in(sweep.inputs[j], is_per_token(j)); });
    repeat<kSignature.results>(
        [&](int j) { results_[j] = walk.first_in(sweep.results[j], false); });
  }

  JK_DEVICE void read_weights(const auto& access, const auto& walk) {
    repeat<kSignature.weights>([&](int j) {
      const auto& [rows, row_of_group] = sweep_.weights[j];
      if (!rows.array) return;
      const int64_t origin = int64_t{row_of_group(walk.group)} * rows.pitch + rows.origin;
      operands_[kLoads + j] = access.read_columns(advanced(rows.array, origin + walk.column));
    });
  }

  template <class Access>
  JK_DEVICE Loaded<Access> load(const Access& access, int step) const {
    Loaded<Access> loaded = {};
    repeat<kLoads>([&](int j) {
      const Rows& rows = sweep_.inputs[j];
      // No operation does without its first two.
      if (j >= 2 && !rows.array) return;
      loaded[j] = access.load(at(inputs_[j], rows, step), rows.pitch, is_per_token(j));
    });
    return loaded;
  }

  template <class Access>
  JK_DEVICE void finish(const Access& access, int step, const Loaded<Access>& loaded) {
    repeat<kLoads>(
        [&](int j) { operands_[j] = access.widen(loaded[j], inputs_[j].type, is_per_token(j)); });
    Floats<kLength> values[kSignature.results];
    sweep_.operation([&](auto function) {
      repeat<kLength>([&](int i) {
        const auto results = apply(function, i, std::make_index_sequence<kOperands>());
        repeat<kSignature.results>([&](int j) { values[j][i] = results[j]; });
      });
    });
    repeat<kSignature.results>([&](int j) {
      const Rows& rows = sweep_.results[j];
      access.store(at(results_[j], rows, step), rows.pitch, values[j]);
      repeat<kLength>([&](int i) { sums[j][i] += access.has(i) ? values[j][i] : 0; });
    });
  }

 private:
  static JK_DEVICE bool is_per_token(int input) { return input >= kSignature.inputs; }

  static JK_DEVICE Array at(Array first, const Rows& rows, int step) {
    return {static_cast<char*>(first.data) + step * rows.step_bytes, first.type};
  }

  template <size_t... kIndices>
  JK_DEVICE auto apply(auto function, int i, std::index_sequence<kIndices...>) const {
    return function(operands_[kIndices][i]...);
  }

  const Sweep<Operation>& sweep_;
  Array inputs_[kLoads], results_[kSignature.results];  // From the very first element on.
  Floats<kLength> operands_[kOperands] = {};
};

// Adds the sums of a team's warps, and stores them as one line of partial sums for each result.
template <class Operation, class Access>
JK_DEVICE void store_partial_sums(const Sweep<Operation>& sweep, const Walk<Access>& walk,
                                  const auto& sums) {
  constexpr int kResults = Operation::kSignature.results, kStrip = Walk<Access>::kStrip;
  __shared__ Floats<kStrip> shares[kResults][kSweepWarps];
  const int warp = threadIdx.x / kWarpSize, origin = walk.strip * kStrip;
  repeat<kResults>([&](int j) {
    repeat<Access::kLength>([&](int i) {
      shares[j][warp][(walk.position & (kStrip - 1)) + i * Access::kStride] = sums[j][i];
    });
  });
  __syncthreads();
  if (walk.group >= sweep.plan.shape.groups) return;

  const Lines& lines = sweep.plan.lines;
  const int depth = 1 << lines.log2_depth, threads = depth * kWarpSize;
  const int end = min(kStrip, lines.longest() - origin);
  repeat<kResults>([&](int j) {
    // The halves of a packed array keep their order.
    const int64_t matrix = int64_t{walk.group} * kResults + (sweep.results[j].origin > 0);
    float* line = sweep.sums.workspace + (matrix * lines.bands + walk.band) * lines.longest();
    JK_NO_UNROLL
    for (int i = threadIdx.x & (threads - 1); i < end; i += threads) {
      float sum = 0;
      repeat<kSweepWarps>([&](int k) { sum += k < depth ? shares[j][(warp & -depth) + k][i] : 0; });
      line[origin + i] = sum;
    }
  });
}

template <class Operation, class Access>
__global__ void __launch_bounds__(kSweepThreads, Operation::kSignature.resident_blocks)
    sweep_lines(const __grid_constant__ Sweep<Operation> sweep) {
  constexpr int kBatch = Operation::kSignature.batch();
  using State = Columns<Operation, Access::kLength>;
  const Walk<Access> walk(sweep.plan);
  const Access access(sweep.plan.width, walk.column, walk.length);
  State columns(sweep, walk);

  typename State::template Loaded<Access> loaded[kBatch];
  const auto load = [&](int k, int step) {
    if (step < walk.steps) loaded[k] = columns.load(access, step);
  };
  const auto finish = [&](int k, int step) {
    if (step < walk.steps) columns.finish(access, step, loaded[k]);
  };
  // The weights come second, so that the wait for them hides behind the first batch.
  repeat<kBatch>([&](int k) { load(k, k); });
  if (walk.length > 0) columns.read_weights(access, walk);
  if constexpr (Operation::kSignature.sums_results) {
    JK_NO_UNROLL
    for (int step = 0; step < walk.steps; step += kBatch) {
      repeat<kBatch>([&](int k) { finish(k, step + k); });
      repeat<kBatch>([&](int k) { load(k, step + kBatch + k); });
    }
  } else {
    repeat<kBatch>([&](int k) { finish(k, k); });
  }

  if (walk.ragged_length > 0) {
    const Separate<Access::kLength, Access::kStride> ragged(sweep.plan.width, walk.column,
                                                            walk.ragged_length);
    columns.finish(ragged, walk.steps, columns.load(ragged, walk.steps));
  }
  if constexpr (Operation::kSignature.sums_results) {
    if (sweep.sums.totals) store_partial_sums(sweep, walk, columns.sums);
  }
}

template <class Access, class Operation>
void launch_with(Sweep<Operation> sweep, Shape shape, cudaStream_t stream) {
  constexpr Signature kSignature = Operation::kSignature;
  const int max_steps = sweep.sums.totals ? kSummingSteps : kSignature.batch();
  sweep.plan = Plan(shape, Walk<Access>::kStrip, max_steps);
  const int64_t rows_per_step = int64_t{sweep.plan.lines.rows} << sweep.plan.lines.log2_depth;
  const auto set_step = [&](Rows& rows) {
    rows.step_bytes = rows_per_step * rows.pitch * size_of(rows.array.type);
  };
  std::for_each(sweep.inputs.begin(), sweep.inputs.end(), set_step);
  std::for_each(sweep.results.begin(), sweep.results.end(), set_step);
  jaxkern::launch(sweep_lines<Operation, Access>, {sweep.plan.blocks, kSweepThreads}, stream,
                  sweep);
  if (sweep.sums.totals) {
    launch_column_sums({{sweep.sums.workspace, ElementType::kFloat32},
                        /*weights=*/1,
                        shape.groups * kSignature.results,
                        partial_rows(shape),
                        shape.width,
                        {sweep.sums.totals}},
                       stream);
  }
}

// Takes the widest access that is aligned in every array.
template <class Operation>
void launch_sweep(const Sweep<Operation>& sweep, Shape shape, cudaStream_t stream) {
  bool is_narrow = true, is_dense = true;
  const auto note = [&](const Rows& rows, bool per_token) {
    is_narrow &= per_token || size_of(rows.array.type) == 2;
    is_dense &= !rows.array || (!per_token && rows.pitch == shape.width);
  };
  for (int j = 0; j < int(sweep.inputs.size()); ++j) {
    note(sweep.inputs[j], j >= Operation::kSignature.inputs);
  }
  for (const Rows& rows : sweep.results) note(rows, false);
  const auto is_aligned = [&](int length) {
    return is_dense ? shape.groups == 1 || shape.group_size() % length == 0
                    : shape.width % length == 0;
  };
  if (is_narrow && is_aligned(8)) return launch_with<Together<8>>(sweep, shape, stream);
  if (is_aligned(4)) return launch_with<Together<4>>(sweep, shape, stream);
  launch_with<Separate<4, kWarpSize>>(sweep, shape, stream);
}

}  // namespace jaxkern::pointwise

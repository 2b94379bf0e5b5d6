// The general kernel for operations on contiguous rows: fetch, summarize, reduce, write.
//
// An operation is a class over a Format. It derives from RowOperation, replaces the defaults there
// that do not fit, and adds:
//
//   Params, Statistic
//   static inputs(params)     the arrays to stream
//   summarize(batch)          this thread's statistic of each row
//   write(batch, statistics)  the elements' results, given those of the whole rows
#pragma once

#include "common/divisor.h"
#include "common/rows/batch.cuh"
#include "common/rows/plan.h"
#include "common/rows/team.cuh"

namespace jaxkern::rowwise {

inline constexpr int kMaxInputs = 3;

// Those that are absent take no memory.
struct Inputs {
  Array arrays[kMaxInputs];
};

// A thread's place in the plan, and in shared memory.
struct Place {
  const Plan& plan;
  unsigned group, block, piece, team, lane;
  Input inputs[kMaxInputs];
  char* kept;  // The block's memory for what lasts from batch to batch.
};

// The statistic of an operation whose elements do not depend on each other.
struct Nothing {};

template <class FormatType, int kBatchRows = 1>
struct RowOperation {
  using F = FormatType;
  static constexpr int kRows = kBatchRows;
  static constexpr int kInputs = 1;
  static constexpr int kThreadBytes = 128;
  static constexpr bool kHasGroups = false;
  static constexpr bool kKeepsColumns = false;  // From batch to batch, of which a block takes many.
  // Together these cap a thread's registers, at 72 for float.
  static constexpr int kMaxThreads = 448;
  static constexpr int kBlocksOfMaxThreads = sizeof(typename F::Real) == 4 ? 2 : 1;

  static bool writes_elements(const auto&) { return true; }
  // How many numbers it keeps for each column.
  static int kept_per_column(const auto&) { return 0; }

  static JK_DEVICE Range span(const auto&, int64_t, int width) { return {0, width}; }
  // Loads what belongs to each row, while the rows themselves are under way.
  JK_DEVICE void prepare(const Batch<F, kRows>&) {}
  // The results of which a row has one. One thread calls it.
  static JK_DEVICE void write_row(const auto&, int64_t, int, const auto&) {}
  // After a block's last batch.
  JK_DEVICE void finish() {}
};

// A split row takes kSummarize, the merge of its pieces and then kWrite.
enum class Phase { kWhole, kSummarize, kWrite };

template <class Op>
struct EngineParams {
  typename Op::Params params;
  Plan plan;
  Divisor blocks_per_group;
  Inputs inputs;
  int input_offsets[kMaxInputs], kept_offset;  // In shared memory.
  Phase phase;
  Pieces<typename Op::Statistic> pieces;
};

// Where in its first vector a row starts.
template <class F>
JK_DEVICE int shift_of(int64_t row, int width) {
  return F::kIsPlain ? 0 : unsigned(row) * unsigned(width) % F::kLength;
}

template <class Op>
JK_DEVICE Place find_place(const EngineParams<Op>& engine, char* shared) {
  const Plan& plan = engine.plan;
  Place place = {plan, 0, blockIdx.x, 0, 0, threadIdx.x};
  if (plan.teams > 1) {  // Then lanes are a power of two as well.
    place.team = threadIdx.x >> (__ffs(plan.lanes) - 1), place.lane &= plan.lanes - 1;
  }
  if (plan.pieces > 1) place.piece = place.block % plan.pieces, place.block /= plan.pieces;
  if (Op::kHasGroups && plan.shape.groups > 1) {
    const auto [group, block] = engine.blocks_per_group.divide(place.block);
    place.group = group, place.block = block;
  }
  // The vectors of a warp's lanes are adjacent, so that they meet no bank conflicts.
  const int slot = (threadIdx.x - lane_index()) * plan.vectors * Op::kRows + lane_index();
  repeat<Op::kInputs>([&](int input) {
    const Array array = engine.inputs.arrays[input];
    Op::F::with_type(array.type, [&]<class T>() {
      place.inputs[input] = {
          array, shared + engine.input_offsets[input] + slot * (Op::F::kLength * int(sizeof(T)))};
    });
  });
  place.kept = shared + engine.kept_offset;
  return place;
}

template <class Op>
JK_DEVICE auto find_batch(const typename Op::Params& params, const Place& place, int64_t index) {
  constexpr int kLength = Op::F::kLength;
  const Plan& plan = place.plan;
  const auto [groups, rows_per_group, width] = plan.shape;
  const int period = Op::kRows == 1 || Op::F::kIsPlain ? 1 : plan.period;
  const int64_t in_group = first_row_of(index, Op::kRows, period);
  Batch<typename Op::F, Op::kRows> batch;
  batch.first_row = place.group * rows_per_group + in_group;
  batch.row_step = period;
  batch.rows = 0;
  repeat<Op::kRows>([&](int row) { batch.rows += in_group + row * period < rows_per_group; });
  batch.width = width;
  batch.step = plan.lanes * kLength;
  const int piece_columns = plan.vectors * batch.step;
  const int piece_start =
      place.piece * piece_columns - shift_of<typename Op::F>(batch.first_row, width);
  batch.first_column = piece_start + place.lane * kLength;
  batch.end_column = batch.rows > 0 ? min(piece_start + piece_columns, width) : -kLength;
  batch.span = batch.rows > 0 ? Op::span(params, batch.first_row, width) : Range{0, width};
  batch.size = plan.shape.rows() * width;
  return batch;
}

template <class Op>
__global__ void __launch_bounds__(Op::kMaxThreads, Op::kBlocksOfMaxThreads)
    row_kernel(const __grid_constant__ EngineParams<Op> engine) {
  using Statistics = PerRow<typename Op::Statistic, Op::kRows>;
  extern __shared__ __align__(128) char row_shared[];
  const Plan& plan = engine.plan;
  const Place place = find_place(engine, row_shared);
  Team<Statistics> team(row_shared, plan.lanes, plan.is_clustered ? plan.pieces : 1);
  Op op(engine.params, place);

  // All teams of a block make the same number of trips, since they share its barriers.
  int64_t first = int64_t{place.block} * plan.teams;
#pragma unroll 1
  do {
    const auto batch = find_batch<Op>(engine.params, place, first + place.team);
    repeat<Op::kInputs>([&](int input) {
      if (input == 0 || place.inputs[input].array) batch.fetch(place.inputs[input]);
    });
    op.prepare(batch);
    sm80::wait_for_copies();

    Statistics statistics = op.summarize(batch);
    if constexpr (!std::is_empty_v<typename Op::Statistic>) {
      if (engine.phase != Phase::kWrite) team.reduce(statistics);
      batch.for_each_row([&](int row) {
        const int64_t index = batch.row_index(row);
        if (engine.phase == Phase::kWrite) {
          statistics[row] = engine.pieces.total(index);
        } else if (engine.phase == Phase::kSummarize) {
          if (place.lane == 0) engine.pieces.of(index, place.piece) = statistics[row];
        } else if (place.lane == 0 && place.piece == 0) {
          Op::write_row(engine.params, index, batch.width, statistics[row]);
        }
      });
    }
    if (engine.phase != Phase::kSummarize) op.write(batch, statistics);
    __syncwarp();
    first += int64_t{plan.blocks_per_group} * plan.teams;
  } while (Op::kKeepsColumns && first < plan.batches);
  if (engine.phase != Phase::kSummarize) op.finish();
}

template <class Op>
struct WriteRow {
  typename Op::Params params;
  int width;

  JK_DEVICE void operator()(int64_t row, const typename Op::Statistic& total) const {
    Op::write_row(params, row, width, total);
  }
};

template <class Op>
Plan launch_rows(const typename Op::Params& params, Shape shape, Context context) {
  using Statistic = typename Op::Statistic;
  static_assert(sizeof(Statistic) <= kMaxStatisticBytes);
  constexpr bool kReduces = !std::is_empty_v<Statistic>;
  const Inputs inputs = Op::inputs(params);
  const auto vector_bytes = [](Array input) {
    return input ? Op::kRows * Op::F::kLength * size_of(input.type) : 0;
  };
  Demands demands = {
      .vector_length = Op::F::kLength,
      .batch_rows = Op::kRows,
      .max_threads = Op::kMaxThreads,
      .thread_bytes = Op::kThreadBytes,
      .vector_bytes = Op::kept_per_column(params) * int(sizeof(typename Op::F::Values)),
      .statistic_bytes = kReduces ? Op::kRows * int(sizeof(Statistic)) : 0,
      .writes_elements = Op::writes_elements(params),
      .keeps_columns = Op::kKeepsColumns};
  for (const Array& input : inputs.arrays) demands.vector_bytes += vector_bytes(input);

  const auto kernel = row_kernel<Op>;
  const Plan plan = make_plan(
      shape, demands,
      {multiprocessor_count(), max_shared_bytes(), has_clusters(), [=](LaunchShape blocks) {
         return leaving_room(resident_blocks(reinterpret_cast<const void*>(kernel), blocks));
       }});

  EngineParams<Op> engine = {params, plan, Divisor(plan.blocks_per_group), inputs};
  engine.kept_offset = plan.exchange_bytes;
  for (int input = 0; input < kMaxInputs; ++input) {
    engine.input_offsets[input] = engine.kept_offset;
    engine.kept_offset += plan.threads() * plan.vectors * vector_bytes(inputs.arrays[input]);
  }
  engine.pieces = {static_cast<Statistic*>(context.workspace), plan.pieces};
  const auto run = [&](Phase phase) {
    engine.phase = phase;
    jaxkern::launch(kernel, plan.launch_shape(), context.stream, engine);
  };

  if constexpr (kReduces) {
    if (plan.pieces > 1 && !plan.is_clustered) {
      run(Phase::kSummarize);
      launch_merge(engine.pieces, shape.rows(), WriteRow<Op>{params, shape.width}, context.stream);
      if (demands.writes_elements) run(Phase::kWrite);
      return plan;
    }
  }
  run(Phase::kWhole);
  return plan;
}

}  // namespace jaxkern::rowwise

// The tensor cores sum fp8 products in about 14 bits. So they sum one block along K, and its
// result is scaled and added in float32. One consumer does that while the other multiplies.
//
// That leaves a consumer no registers to defer an epilogue. It only rounds a tile into shared
// memory, and the finishers, the three warps beside the producer's, take it from there.
#include "common/runtime.h"
#include "gemm/epilogue/deferred.cuh"
#include "gemm/fp8/activate.cuh"
#include "gemm/fp8/fp8.h"
#include "gemm/pipeline_sm90.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::gemm::fp8 {
namespace {

using namespace hopper;

constexpr int kStages = 3;
constexpr int kFinisherWarps = kWarpsPerGroup - 1;

struct Params {
  Problem problem;
  TileScheduler scheduler;
  Store options;
  Hidden hidden;
};

JK_DEVICE bool is_gated(const Problem& problem) {
  return problem.layout == Layout::kNN && problem.b.is_pair();
}

// A tile has two sides, each a block wide: neighbours, or the same columns of the gate and of up.
struct Side {
  int part, first_column;

  JK_DEVICE Side(const WorkTile& tile, bool is_gated, int index)
      : part(is_gated ? index : 0), first_column(tile.first_n + (index - part) * kBlockSize) {}
};

using Handover = Ring<1, ReadBy::kLanes>;

// A step takes a block of a, and one for each side of b.
struct Shared {
  jaxkern::Tile<uint8_t, kBlockSize, kBlockSize> codes[kStages][3];
  alignas(kPieceBytes) float scales[kStages][3][kBlockSize];
  uint16_t results[kTileRows][kTileColumns + 8];  // Padded.
  Pipeline<kStages, ReadBy::kLanes> pipeline;     // Each lane reads its scales.
  Handover handover;                              // Of the results.
};

// For one thread. It walks along K, since working out each step's blocks would take it too long.
template <bool kIsWeight>
class Loader {
 public:
  JK_DEVICE void load(const Problem& problem, Shared& shared, const WorkTile& tile, int step,
                      int stage, Barrier& filled) {
    if (tile.content != Content::kProduct) return filled.arrive();
    // A pair's second part follows all of its first.
    const bool turns_to_up = kIsWeight && problem.a.is_pair() && step == tile.steps / 2;
    if (step == 0 || turns_to_up) start(problem, tile, turns_to_up);
    filled.arrive_expecting((has_second_side_ ? 3 : 2) * sizeof(Block));
    const auto copy = [&](int index, const Block* block) {
      load_bytes(shared.codes[stage][index], block->codes, filled);
      load_bytes(shared.scales[stage][index], block->scales, filled);
    };
    copy(0, a_), copy(1, b_[0]);
    if (has_second_side_) copy(2, b_[1]);
    a_ += kIsWeight ? 1 : problem.a.row_stride;
    repeat<2>([&](int i) { b_[i] += is_nt(problem) ? 1 : problem.b.row_stride; });
  }

 private:
  static JK_DEVICE bool is_nt(const Problem& problem) {
    return kIsWeight && problem.layout == Layout::kNT;
  }

  JK_DEVICE void start(const Problem& problem, const WorkTile& tile, int part) {
    const int band = band_of(problem.groups, tile, kIsWeight ? tile.first_m : tile.first_k);
    const int of_matrix =
        tile.matrix * ceil_div(is_nt(problem) ? problem.n : problem.k, kBlockSize);
    a_ = problem.a.at<Block>(part, band, kIsWeight ? 0 : tile.first_m / kBlockSize);
    repeat<2>([&](int i) {
      const Side side(tile, kIsWeight && is_gated(problem), i);
      if (i == 1) has_second_side_ = side.first_column < problem.n;
      const int n = side.first_column / kBlockSize;
      b_[i] = is_nt(problem) ? problem.b.at<Block>(part, of_matrix + n, 0)
                             : problem.b.at<Block>(side.part, kIsWeight ? of_matrix : band, n);
    });
  }

  const Block *a_, *b_[2];
  bool has_second_side_;
};

// A consumer has two quarters of a tile. Beside a weight they share their rows. In a weight's
// gradient they share their columns, which have a scale each: that halves the loads of scales.
template <bool kIsWeight>
struct Quarter {
  int row, side;

  JK_DEVICE Quarter(int consumer, int index)
      : row((kIsWeight ? consumer : index) * kWarpgroupRows), side(kIsWeight ? index : consumer) {}

  JK_DEVICE int column() const { return side * kBlockSize; }
};

template <bool kIsWeight>
JK_DEVICE void add_step(Fragment<kTileColumns>& totals, const Shared& shared, int stage,
                        int consumer, int row_in_quarter, auto release) {
  const auto operand = [&](int index, int row) {
    return SharedOperand<float8, /*kSumsRows=*/false, sizeof(Block::codes)>(
        shared_address(&shared.codes[stage][index]) + row * kPanelRowBytes);
  };
  RowValues of_rows;
  float2 of_columns[kBlockSize / 8];
  repeat<2>([&](int index) {
    const Quarter<kIsWeight> quarter(consumer, index);
    Fragment<kBlockSize> sums;
    // In units of two bytes.
    start_gemm<kBlockSize / 2>(sums, operand(0, quarter.row), operand(1 + quarter.side, 0));

    // All scales arrive while the tensor cores work.
    const float* row_scales = shared.scales[stage][0] + quarter.row + row_in_quarter;
    const float* column_scales = shared.scales[stage][1 + quarter.side];
    if (index == 0 || !kIsWeight) {
      of_rows = {row_scales[fragment_row(0)], row_scales[fragment_row(1)]};
    }
    float* total = totals.values + index * sums.kSize;
    if constexpr (kIsWeight) {
      const RowValues scales = {of_rows.of[0] * *column_scales, of_rows.of[1] * *column_scales};
      finish<0>(sums);
      if (index == 1) release();
      repeat<sums.kSize>([&](int i) { total[i] += sums.values[i] * scales.of[i / 2 % 2]; });
    } else {
      const auto* pairs = reinterpret_cast<const float2*>(column_scales + fragment_first_column());
      if (index == 0) repeat<kBlockSize / 8>([&](int i) { of_columns[i] = pairs[4 * i]; });
      finish<0>(sums);
      if (index == 1) release();
      repeat<sums.kSize>([&](int i) {
        const float2 pair = of_columns[i / 4];
        total[i] += sums.values[i] * of_rows.of[i / 2 % 2] * (i % 2 ? pair.y : pair.x);
      });
    }
  });
}

// Such results do not fit into shared memory, so the consumers store them.
JK_DEVICE bool is_float32(const Params& params) {
  return params.problem.type == ElementType::kFloat32;
}

JK_DEVICE int indexed_row(const Store& options, int row) {
  return options.row_indices ? __ldg(options.row_indices + row) : row;
}

JK_DEVICE void store_floats(const Store& options, const Fragment<kBlockSize>& sums, Patch patch) {
  const auto own = [&](int half) {
    return indexed_row(options, patch.nearest_row(fragment_row(half)));
  };
  // A view of this thread's own, in which its two rows lie where they should go.
  const int first = own(0);
  const int64_t stride = int64_t{own(1) - first} * (options.out.row_stride / 8);
  float* origin = options.out.at<float>(0, first, patch.first_column) - quad_index() * stride;
  store(sums, {1, 1}, MatrixView<float>{origin, stride, patch.rows, patch.n - patch.first_column});
}

template <class T>
JK_DEVICE void put_results(Shared& shared, const Fragment<kBlockSize>& sums, int row, int column) {
  const int lane = fresh_thread_index() % kWarpSize;
  const uint32_t own = shared_address(
      &shared.results[row + lane % kFragmentRows][column + lane / kFragmentRows * 8]);
  repeat<kBlockSize / 16>([&](int i) {
    store_matrices(own + 16 * i * sizeof(T), sums.part<16>(16 * i).pack<T>().pairs);
  });
}

template <bool kIsWeight>
JK_DEVICE void consume(const Params& params, Shared& shared, int consumer) {
  const int row_in_quarter = warp_in_group() * kFragmentRows;
  const Store& options = params.options;
  Reader reader(shared.pipeline);
  const auto hand_over = [&](auto put) {
    Barrier& filled = shared.handover.acquire({.lap_parity = reader.finished_tiles() % 2});
    put();
    filled.arrive();
  };
  for (;; reader.finish_tile()) {
    const WorkTile& tile = reader.tile();
    const int steps = warp_uniform(tile.steps);
    if (steps == 0) return;
    const Quarter<kIsWeight> first(consumer, 0);
    if (warp_uniform(tile.rows <= first.row || tile.first_n + first.column() >= params.problem.n)) {
      reader.skip(steps);
      if (!is_float32(params)) hand_over([] {});
      continue;
    }
    Fragment<kTileColumns> sums;
    sums.clear();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      add_step<kIsWeight>(sums, shared, reader.take(), consumer, row_in_quarter,
                          [&] { reader.release(); });
    }

    if (tile.content != Content::kProduct) {
      const float fill = tile.content == Content::kZeros ? 0 : NAN;
      sums.for_each([=](float& sum, int, int) { sum = fill; });
    } else if (kIsWeight && options.bias.parts[0]) {
      repeat<2>([&](int i) {
        const auto [part, column] = Side(tile, is_gated(params.problem), i);
        add_bias<kBlockSize>(sums, i * kBlockSize,
                             options.bias.at<float>(part, tile.matrix, column),
                             params.problem.n - column);
      });
    }
    const auto for_each_quarter = [&](auto visit) {
      repeat<2>([&](int i) {
        const Quarter<kIsWeight> quarter(consumer, i);
        visit(sums.part<kBlockSize>(i * kBlockSize), quarter.row + row_in_quarter,
              quarter.column());
      });
    };
    if (is_float32(params)) {
      for_each_quarter([&](const Fragment<kBlockSize>& part, int row, int column) {
        Patch patch = Patch::of(params.problem, tile, row);
        patch.first_column += column;
        store_floats(options, part, patch);
      });
      continue;
    }
    hand_over([&] {
      with_floating_type<2>(params.problem.type, [&]<class T>() {
        for_each_quarter([&](const Fragment<kBlockSize>& part, int row, int column) {
          put_results<T>(shared, part, row, column);
        });
      });
      publish_to_async_units();
    });
  }
}

// By TMA, a row at a time, since rows may be scattered.
JK_DEVICE void start_stores(const Params& params, const Shared& shared, Patch patch, int warp) {
  const Store& options = params.options;
  const int rows = min(patch.rows, kTileRows);
  const int columns = min(patch.n - patch.first_column, params.scheduler.shape.columns);
#pragma unroll 1
  for (int i = lane_index() * kFinisherWarps + warp; i < rows; i += kWarpSize * kFinisherWarps) {
    const int row = indexed_row(options, patch.first_row + i);
    const auto store_part = [&](int part) {
      store_bytes(options.out.at<uint16_t>(part, row, patch.first_column),
                  shared.results[i] + part * kBlockSize, columns * sizeof(uint16_t));
    };
    store_part(0);
    if (options.out.is_pair()) store_part(1);
  }
  __syncwarp();
}

// A gate makes one block of both sides.
template <class T>
JK_DEVICE void activate(const Params& params, const Shared& shared, const WorkTile& tile,
                        int warp) {
  const Problem& problem = params.problem;
  const int columns = min(problem.n - tile.first_n, params.scheduler.shape.columns);
  const int64_t band = band_of(problem.groups, tile, tile.first_m);
  Block* block =
      params.hidden.by_rows + band * ceil_div(problem.n, kBlockSize) + tile.first_n / kBlockSize;
#pragma unroll 1
  for (int column = 0; column < columns; column += kBlockSize, ++block) {
#pragma unroll 1
    for (int first = warp * kRowsPerWarp; first < kTileRows;
         first += kFinisherWarps * kRowsPerWarp) {
      const int row = first + own_row();
      const uint16_t* gates = shared.results[row] + column;
      activate_row<T>(params.hidden.activation, gates,
                      is_gated(problem) ? gates + kBlockSize : nullptr,
                      row < tile.rows ? columns - column : 0, *block, row);
    }
  }
}

template <bool kIsWeight>
JK_DEVICE void finish_tiles(const Params& params, Shared& shared, int warp) {
  Handover::Position results_at;
  shared.pipeline.for_each_tile([&](const WorkTile& tile) {
    if (is_float32(params)) return;
    shared.handover.wait(results_at);
    if (params.options.out.parts[0]) {
      start_stores(params, shared, Patch::of(params.problem, tile, 0), warp);
    }
    if (kIsWeight && params.hidden.by_rows && warp_uniform(tile.content == Content::kProduct)) {
      with_floating_type<2>(params.problem.type,
                            [&]<class T>() { activate<T>(params, shared, tile, warp); });
    }
    wait_for_stores();
    shared.handover.release(results_at);
    results_at.advance();
    __syncwarp();
  });
}

// If b is a weight, its block has one scale.
template <bool kIsWeight>
__global__ void __launch_bounds__(Team::kThreads, 1) kernel(const __grid_constant__ Params params) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.pipeline.ring.init(1, Team::kConsumerWarps);
    shared.pipeline.work_tiles.init(Team::kConsumerWarps + kFinisherWarps);
    shared.handover.init(Team::kConsumerWarps * kWarpSize, kFinisherWarps);
    publish_to_async_units();
  }
  __syncthreads();

  constexpr int kProducerRegisters = kIsWeight ? 72 : 40;
  if (const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupSize); warpgroup == 0) {
    give_registers<kProducerRegisters>();
    const int warp = warp_index();
    if (warp > 0) return finish_tiles<kIsWeight>(params, shared, warp - 1);
    if (!elect_one()) return;
    Loader<kIsWeight> loader;
    shared.pipeline.produce(params.scheduler,
                            [&](const WorkTile& tile, int step, int stage, Barrier& filled) {
                              loader.load(params.problem, shared, tile, step, stage, filled);
                            });
  } else {
    Team::become_consumer<kProducerRegisters>();
    consume<kIsWeight>(params, shared, warpgroup - 1);
  }
}

}  // namespace

void launch_gemm(const Problem& problem, const Store& epilogue, Launch where, Hidden hidden) {
  const TileScheduler scheduler(problem, {kTileRows, kTileColumns, kBlockSize}, where.workspace);
  const int tiles = plan_tiles(problem.groups, scheduler, where.stream);
  const unsigned blocks = std::min(tiles, multiprocessor_count());
  launch(problem.layout == Layout::kTN ? kernel<false> : kernel<true>,
         {blocks, Team::kThreads, sizeof(Shared)}, where.stream,
         {problem, scheduler, epilogue, hidden});
}

}  // namespace jaxkern::gemm::fp8

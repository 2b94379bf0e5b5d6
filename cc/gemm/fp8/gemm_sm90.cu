// The tensor cores sum fp8 products in about 14 bits. So they sum one block along K, and its
// result is scaled and added in float32. One consumer does that while the other multiplies.
#include "common/runtime.h"
#include "gemm/epilogue/deferred.cuh"
#include "gemm/fp8/fp8.h"
#include "gemm/pipeline_sm90.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::gemm::fp8 {
namespace {

using namespace hopper;

constexpr int kStages = 3;

struct Params {
  Problem problem;
  TileScheduler scheduler;
  Store options;
};

// A step takes a block of a, and one for each side of b.
struct Shared {
  jaxkern::Tile<uint8_t, kBlockSize, kBlockSize> codes[kStages][3];
  alignas(kPieceBytes) float scales[kStages][3][kBlockSize];
  uint16_t results[Team::kConsumerWarps][kFragmentRows][kTileColumns + 8];  // Padded.
  Pipeline<kStages, ReadBy::kLanes> pipeline;  // Each lane reads its scales.
};

// For one thread. It walks along K, since working out each step's blocks would take it too long.
class Loader {
 public:
  JK_DEVICE void load(const Problem& problem, Shared& shared, const WorkTile& tile, int step,
                      int stage, Barrier& filled) {
    if (tile.content != Content::kProduct) return filled.arrive();
    // A pair's second part follows all of its first.
    if (step == 0 || step == tile.steps >> problem.a.is_pair()) start(problem, tile, step > 0);
    filled.arrive_expecting((side_ ? 3 : 2) * sizeof(Block));
    const auto copy = [&](int index, const Block* block) {
      load_bytes(shared.codes[stage][index], block->codes, filled);
      load_bytes(shared.scales[stage][index], block->scales, filled);
    };
    copy(0, a_), copy(1, b_);
    if (side_) copy(2, b_ + side_);
    a_ += problem.layout == Layout::kTN ? problem.a.row_stride : 1;
    b_ += problem.layout == Layout::kNT ? 1 : problem.b.row_stride;
  }

 private:
  JK_DEVICE void start(const Problem& problem, const WorkTile& tile, int part) {
    const bool sums_rows = problem.layout == Layout::kTN, is_nt = problem.layout == Layout::kNT;
    const int band = band_of(problem.groups, tile, sums_rows ? tile.first_k : tile.first_m);
    const int of_matrix = tile.matrix * ceil_div(is_nt ? problem.n : problem.k, kBlockSize);
    const int n = tile.first_n / kBlockSize;
    a_ = problem.a.at<Block>(part, band, sums_rows ? tile.first_m / kBlockSize : 0);
    b_ = is_nt ? problem.b.at<Block>(part, of_matrix + n, 0)
               : problem.b.at<Block>(part, sums_rows ? band : of_matrix, n);
    side_ = tile.first_n + kBlockSize >= problem.n ? 0 : is_nt ? problem.b.row_stride : 1;
  }

  const Block *a_, *b_;
  int side_;  // From b's first side to its second, or 0 if there is none.
};

template <bool kIsWeight>
JK_DEVICE void add_step(Fragment<kTileColumns>& totals, const Shared& shared, int stage,
                        int first_row, int warp_row, auto release) {
  const auto operand = [&](int index, int row) {
    return SharedOperand<float8, /*kSumsRows=*/false, sizeof(Block::codes)>(
        shared_address(&shared.codes[stage][index]) + row * kPanelRowBytes);
  };
  const float* row_scales = shared.scales[stage][0] + warp_row;
  RowValues of_rows;
  repeat<2>([&](int side) {
    const float* column_scales = shared.scales[stage][1 + side];
    Fragment<kBlockSize> sums;
    // In units of two bytes.
    start_gemm<kBlockSize / 2>(sums, operand(0, first_row), operand(1 + side, 0));
    if (side == 0) of_rows = {row_scales[fragment_row(0)], row_scales[fragment_row(1)]};
    float* total = totals.values + side * sums.kSize;
    if constexpr (kIsWeight) {
      const RowValues scales = {of_rows.of[0] * *column_scales, of_rows.of[1] * *column_scales};
      finish<0>(sums);
      if (side == 1) release();
      repeat<sums.kSize>([&](int i) { total[i] += sums.values[i] * scales.of[i / 2 % 2]; });
    } else {
      float2 pairs[kBlockSize / 8];
      const auto load_pair = [&](int i) {
        pairs[i] =
            *reinterpret_cast<const float2*>(column_scales + 8 * i + fragment_first_column());
      };
      constexpr int kAhead = 6;  // What the registers allow.
      repeat<kAhead>(load_pair);
      finish<0>(sums);
      repeat<sums.kSize>([&](int i) {
        const float2 pair = pairs[i / 4];
        total[i] += sums.values[i] * of_rows.of[i / 2 % 2] * (i % 2 ? pair.y : pair.x);
        if (i % 4 == 3 && i / 4 + kAhead < kBlockSize / 8) load_pair(i / 4 + kAhead);
      });
      if (side == 1) release();
    }
  });
}

// No registers are left to defer an epilogue. So TMA stores the rows while the next tile runs.
JK_DEVICE void store_tile(const Params& params, Shared& shared, Fragment<kTileColumns>& sums,
                          Content content, Patch patch) {
  const Store& options = params.options;
  const int lane = lane_index(), columns = min(patch.n - patch.first_column, kTileColumns);
  int row = patch.nearest_row(lane % kFragmentRows);
  if (options.row_indices) row = __ldg(options.row_indices + row);
  if (content != Content::kProduct) {
    sums.for_each([=](float& sum, int, int) { sum = content == Content::kZeros ? 0 : NAN; });
  } else if (options.bias.parts[0]) {
    add_bias<kTileColumns>(sums, 0, options.bias.at<float>(0, patch.matrix, patch.first_column),
                           columns);
  }

  if (params.problem.type == ElementType::kFloat32) {
    // A view of this thread's own, in which its two rows lie where they should go.
    const auto own = [&](int half) { return __shfl_sync(kAllLanes, row, fragment_row(half)); };
    const int64_t stride = int64_t{own(1) - own(0)} * (options.out.row_stride / 8);
    float* origin = options.out.at<float>(0, own(0), patch.first_column) - quad_index() * stride;
    return store(sums, {1, 1}, MatrixView<float>{origin, stride, patch.rows, columns});
  }
  uint16_t* results = shared.results[warp_index() - kWarpsPerGroup][lane % kFragmentRows];
  wait_for_stores();
  __syncwarp();
  with_floating_type<2>(params.problem.type, [&]<class T>() {
    repeat<kTileColumns / 16>([&](int i) {
      store_matrices(shared_address(results + 16 * i + lane / kFragmentRows * 8),
                     sums.part<16>(16 * i).pack<T>().pairs);
    });
  });
  publish_to_async_units();
  __syncwarp();
  if (lane < min(patch.rows, kFragmentRows)) {
    store_bytes(options.out.at<uint16_t>(0, row, patch.first_column), results, 2 * columns);
  }
  __syncwarp();
}

template <bool kIsWeight>
JK_DEVICE void consume(const Params& params, Shared& shared, int first_row) {
  const int warp_row = first_row + warp_in_group() * kFragmentRows;
  for (Reader reader(shared.pipeline);; reader.finish_tile()) {
    const WorkTile& tile = reader.tile();
    const int steps = warp_uniform(tile.steps);
    if (steps == 0) return wait_for_stores();
    if (warp_uniform(tile.rows) <= first_row) {
      reader.skip(steps);
      continue;
    }
    Fragment<kTileColumns> sums;
    sums.clear();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      add_step<kIsWeight>(sums, shared, reader.take(), first_row, warp_row,
                          [&] { reader.release(); });
    }
    store_tile(params, shared, sums, tile.content, Patch::of(params.problem, tile, warp_row));
  }
}

// If b is a weight, its block has one scale.
template <bool kIsWeight>
__global__ void __launch_bounds__(Team::kThreads, 1) kernel(const __grid_constant__ Params params) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.pipeline.ring.init(1, Team::kConsumerWarps);
    shared.pipeline.work_tiles.init(Team::kConsumerWarps);
    publish_to_async_units();
  }
  __syncthreads();

  constexpr int kProducerRegisters = 40;
  if (const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupSize); warpgroup == 0) {
    give_registers<kProducerRegisters>();
    if (warp_index() != 0 || !elect_one()) return;
    Loader loader;
    shared.pipeline.produce(params.scheduler,
                            [&](const WorkTile& tile, int step, int stage, Barrier& filled) {
                              loader.load(params.problem, shared, tile, step, stage, filled);
                            });
  } else {
    Team::become_consumer<kProducerRegisters>();
    consume<kIsWeight>(params, shared, (warpgroup - 1) * kWarpgroupRows);
  }
}

}  // namespace

void launch_gemm(const Problem& problem, const Store& epilogue, Launch where) {
  const TileScheduler scheduler(problem, {kTileRows, kTileColumns, kBlockSize}, where.workspace);
  const int tiles = plan_tiles(problem.groups, scheduler, where.stream);
  const unsigned blocks = std::min(tiles, multiprocessor_count());
  launch(problem.layout == Layout::kTN ? kernel<false> : kernel<true>,
         {blocks, Team::kThreads, sizeof(Shared)}, where.stream, {problem, scheduler, epilogue});
}

}  // namespace jaxkern::gemm::fp8

// The GEMM with mma.sync, for other GPUs and for float32. A block has one tile of 128 x 128.
#pragma once

#include "common/runtime.h"
#include "gemm/epilogue/deferred.cuh"
#include "gemm/kernels.h"
#include "gemm/operand/gather.cuh"
#include "gemm/operand/stage.cuh"
#include "sm80/mma.cuh"
#include "sm80/pipeline.cuh"
#include "sm80/tile_copy.cuh"

namespace jaxkern::gemm::portable {

using namespace sm80;

inline constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kSlabs = 2, kStages = 2;
inline constexpr int kWarpRows = kSlabs * kFragmentRows;
inline constexpr int kTileRows = kWarps * kWarpRows, kTileColumns = 128;

template <class T>
inline constexpr int kTileDepth = kPanelRowBytes / sizeof(T);

template <Layout kLayout, class T>
using Stage = gemm::Stage<kLayout, Tile, T, kTileRows, kTileColumns, kTileDepth<T>>;

template <class Options>
struct Params {
  Problem problem;
  TileScheduler scheduler;
  Options options;
};

template <Layout kLayout, class T, class Options>
struct Shared {
  using TileEpilogue = Deferred<Epilogue<Options, T, kTileColumns>, kTileColumns>;

  Stage<kLayout, T> stages[kStages];
  typename TileEpilogue::Inbox inboxes[kWarps];
};

// `row_of_a` is this lane's, unless the groups split K.
template <Layout kLayout, class T>
JK_DEVICE void load(Stage<kLayout, T>& stage, const Problem& problem, const WorkTile& tile,
                    int row_of_a, int step_index) {
  using S = Stage<kLayout, T>;
  const typename S::Step step(problem, step_index);
  const Operand &a = problem.a, &b = problem.b;
  if constexpr (kLayout == Layout::kTN) {
    constexpr int kRows = kTileDepth<T> / kWarps;
    const int first = warp_index() * kRows, own = step.k + first + lane_index() % kRows;
    const auto copy = [&](auto& target, const Operand& operand, int column, int columns) {
      const GatheredRows<kRows> rows(source_row(operand, tile.first_k, own, tile.depth));
      rows.copy(target, first, operand.at<T>(0, 0, column), operand.row_stride, columns - column);
    };
    copy(stage.a, a, tile.first_m, problem.m);
    repeat<2>([&](int side) {
      copy(stage.b[side], b, tile.first_n + side * S::kSideColumns, problem.n);
    });
  } else {
    GatheredRows<kWarpRows>(fresh(row_of_a))
        .copy(stage.a, warp_index() * kWarpRows, a.at<T>(step.part, 0, step.k), a.row_stride,
              problem.k - step.k);
    repeat<2>([&](int side) {
      const auto [part, first_n] = typename S::SideSource(problem, tile, step, side);
      const auto view = [&, part = part](int row, int rows, int column, int columns) {
        return MatrixView<T>{b.at<T>(part, int64_t{tile.matrix} * rows + row, column), b.row_stride,
                             rows - row, columns - column};
      };
      copy_tile<kThreads>(stage.b[side], kLayout == Layout::kNN
                                             ? view(step.k, problem.k, first_n, problem.n)
                                             : view(first_n, problem.n, step.k, problem.k));
    });
  }
}

template <Layout kLayout, class Math, class Options>
__global__ void __launch_bounds__(kThreads, 2)
    kernel(const __grid_constant__ Params<Options> params) {
  using T = typename Math::Element;
  using S = Shared<kLayout, T, Options>;
  S& shared = sm80::dynamic_shared<S>();
  auto& stages = shared.stages;
  const Problem& problem = params.problem;
  const WorkTile tile = params.scheduler.locate(blockIdx.x);
  if (tile.steps == 0) return;

  const int first_row = warp_index() * kWarpRows;
  const int row_of_a =
      kLayout == Layout::kTN ? kNoRow : source_row(problem.a, tile.first_m, threadIdx.x, tile.rows);
  Fragment<kTileColumns> sums[kSlabs];
  repeat<kSlabs>([&](int slab) { sums[slab].clear(); });
  for_each_step<kStages>(
      tile.steps,
      [&](int step, int stage) { load<kLayout, T>(stages[stage], problem, tile, row_of_a, step); },
      [&](int, int stage) {
        if (first_row >= tile.rows) return;
        const auto& a = stages[stage].a;
        const auto& b = stages[stage].both_sides();
        if constexpr (kLayout == Layout::kNT) {
          gemm_nt(Math(), sums, a, first_row, b);
        } else {
          const auto left_of = [&](int slab, int k) {
            return left_words<kLayout == Layout::kTN>(a, first_row + slab * kFragmentRows, k);
          };
          gemm_nn</*kUnrolls=*/!std::is_same_v<Math, SplitTf32>>(Math(), sums, left_of, b);
        }
      });

  typename S::TileEpilogue epilogue(params.options, problem, shared.inboxes[warp_index()]);
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab, sums[0] = sums[1]) {
    const int row = first_row + slab * kFragmentRows;
    if (row >= tile.rows) break;
    const Patch patch = Patch::of(problem, tile, row);
    epilogue.expect(patch);
    epilogue.take(sums[0], tile.content, patch);
    epilogue.drain();
  }
}

template <Layout kLayout, class Options>
void launch_kernel(const Problem& problem, const Options& options, Launch where) {
  with_math(problem.type, problem.highest_precision, [&]<class Math>() {
    using T = typename Math::Element;
    const TileScheduler scheduler(problem, {kTileRows, kTileColumns, kTileDepth<T>},
                                  where.workspace);
    const unsigned blocks = plan_tiles(problem.groups, scheduler, where.stream);
    launch(kernel<kLayout, Math, Options>, {blocks, kThreads, sizeof(Shared<kLayout, T, Options>)},
           where.stream, Params<Options>{problem, scheduler, options});
  });
}

}  // namespace jaxkern::gemm::portable

// How a step's operands arrive on Hopper: by TMA where it can, and else by cp.async.
//
// TMA cannot gather rows. Nor can it stop at the end of a group, which matters where the groups
// split K: the next group's rows must not enter the sum, even times zero.
#pragma once

#include "gemm/operand/gather.cuh"
#include "gemm/operand/stage.cuh"
#include "gemm/pipeline_sm90.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::gemm::hopper {

inline constexpr int kTileDepth = 64;
inline constexpr int kGatheringWarps = 2;

template <Layout kLayout, class T>
using Stage = gemm::Stage<kLayout, sm90::Tile, T, kTileRows, kTileColumns, kTileDepth>;

// Which operands of a step the gathering warps copy.
template <Layout kLayout>
struct Gathered {
  bool a, b;

  JK_DEVICE Gathered(const Problem& problem, const WorkTile& tile, int k) {
    const bool is_cut = kLayout == Layout::kTN && k + kTileDepth > tile.depth;
    a = is_cut || problem.a.row_indices;
    b = is_cut || (kLayout == Layout::kTN && problem.b.row_indices);
  }

  static JK_DEVICE bool ever(const Problem& problem) {
    return kLayout == Layout::kTN || problem.a.row_indices;
  }
};

struct TensorMaps {
  CUtensorMap a[2], b[2];

  explicit TensorMaps(const Problem& problem) {
    const Groups& groups = problem.groups;
    const int rows = groups.entries * groups.rows;
    const auto describe = [](CUtensorMap(&maps)[2], const Operand& operand, int matrices, int rows,
                             int columns, int tile_rows) {
      const int64_t stride = operand.row_stride;
      for (int part = 0; part < 2 && operand.parts[part] && !operand.row_indices; ++part) {
        maps[part] =
            sm90::make_tensor_map(operand.parts[part], {columns, rows, matrices, 1},
                                  {stride, stride * rows, stride}, sm90::Box::panel(tile_rows));
      }
    };
    if (problem.layout == Layout::kTN) {
      describe(a, problem.a, 1, rows, problem.m, kTileDepth);
      describe(b, problem.b, 1, rows, problem.n, kTileDepth);
      return;
    }
    describe(a, problem.a, 1, rows, problem.k, kTileRows);
    if (problem.layout == Layout::kNN) {
      describe(b, problem.b, groups.matrices(), problem.k, problem.n, kTileDepth);
    } else {
      describe(b, problem.b, groups.matrices(), problem.n, problem.k, kTileColumns / 2);
    }
  }
};

// For one thread.
template <Layout kLayout, class T>
JK_DEVICE void load_by_tma(Stage<kLayout, T>& stage, const Problem& problem, const TensorMaps& maps,
                           const WorkTile& tile, int step_index, sm90::Barrier& filled) {
  using S = Stage<kLayout, T>;
  using Origin = sm90::TileOrigin;
  const typename S::Step step(problem, step_index);
  const Gathered<kLayout> gathered(problem, tile, step.k);
  const int k = tile.first_k + step.k;
  filled.arrive_expecting((gathered.a ? 0 : sizeof stage.a) + (gathered.b ? 0 : sizeof stage.b));

  if (!gathered.a) {
    load_tile(
        stage.a, maps.a[step.part],
        kLayout == Layout::kTN ? Origin{k, 0, 0, tile.first_m} : Origin{tile.first_m, 0, 0, k},
        filled);
  }
  if (gathered.b) return;
  repeat<2>([&](int side) {
    const auto [part, n] = typename S::SideSource(problem, tile, step, side);
    const int matrix = kLayout == Layout::kTN ? 0 : tile.matrix;
    load_tile(stage.b[side], maps.b[part],
              kLayout == Layout::kNT ? Origin{n, matrix, 0, k} : Origin{k, matrix, 0, n}, filled);
  });
}

// One warp's share of a tile's steps. It looks its rows up before it waits for a stage.
template <Layout kLayout, class T>
class Gatherer {
 public:
  JK_DEVICE Gatherer(const Problem& problem, const WorkTile& tile, int warp)
      : problem_(problem), first_row_(warp * 2 * kWarpSize), count_(tile.rows - first_row_) {
    const auto source = [&](int i) {
      return source_row(problem.a, tile.first_m + first_row_, i * kWarpSize + lane_index(), count_);
    };
    const int sources[2] = {source(0), source(1)};
    repeat<2>([&](int i) { rows_[i] = GatheredRows<kWarpSize>(sources[i]); });
  }

  JK_DEVICE void load(int step_index, auto acquire) const {
    Stage<kLayout, T>& stage = acquire();
    const int k = step_index * kTileDepth;
    repeat<2>([&](int i) {
      // What an earlier tile left in rows that do not exist reaches no result.
      if (i * kWarpSize >= count_) return;
      rows_[i].copy(stage.a, first_row_ + i * kWarpSize, problem_.a.at<T>(0, 0, k),
                    problem_.a.row_stride, problem_.k - k);
    });
  }

 private:
  const Problem& problem_;
  const int first_row_, count_;
  GatheredRows<kWarpSize> rows_[2];
};

// Where the groups split K, each step has other rows.
template <class T>
class Gatherer<Layout::kTN, T> {
 public:
  JK_DEVICE Gatherer(const Problem& problem, const WorkTile& tile, int warp)
      : problem_(problem), tile_(tile), first_row_(warp * kWarpSize) {}

  JK_DEVICE void load(int step_index, auto acquire) {
    const int k = step_index * kTileDepth;
    const Gathered<Layout::kTN> gathered(problem_, tile_, k);
    if (step_index % kLookAhead == 0) {
      repeat<kLookAhead>(
          [&](int i) { sources_[i] = source_at(starts_with_b(), k + i * kTileDepth); });
    }
    const int source = sources_[0];
    repeat<kLookAhead - 1>([&](int i) { sources_[i] = sources_[i + 1]; });
    if (!gathered.a && !gathered.b) {
      acquire();
      return;
    }
    GatheredRows<kWarpSize> rows(source);
    Stage<Layout::kTN, T>& stage = acquire();
#pragma unroll 1
    for (bool is_b = starts_with_b();;) {
      const Operand& operand = is_b ? problem_.b : problem_.a;
#pragma unroll 1
      for (int side = 0; side <= is_b; ++side) {
        const int column = is_b ? tile_.first_n + side * stage.kSideColumns : tile_.first_m;
        rows.copy(is_b ? stage.b[side] : stage.a, first_row_, operand.at<T>(0, 0, column),
                  operand.row_stride, (is_b ? problem_.n : problem_.m) - column);
      }
      is_b = !is_b;
      if (is_b == starts_with_b() || !(is_b ? gathered.b : gathered.a)) return;
      rows = GatheredRows<kWarpSize>(source_at(is_b, k));
    }
  }

 private:
  // As a rule only one operand is gathered. Its sources are loaded for several steps at once, since
  // a load returns only after the copies before it.
  static constexpr int kLookAhead = 8;

  JK_DEVICE bool starts_with_b() const { return problem_.b.row_indices; }

  JK_DEVICE int source_at(bool is_b, int k) const {
    return source_row(is_b ? problem_.b : problem_.a, tile_.first_k, k + first_row_ + lane_index(),
                      tile_.depth);
  }

  const Problem& problem_;
  const WorkTile& tile_;
  const int first_row_;
  int sources_[kLookAhead];
};

}  // namespace jaxkern::gemm::hopper

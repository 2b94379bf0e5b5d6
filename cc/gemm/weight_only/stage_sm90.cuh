// What one step reads on Hopper, and how TMA brings it. Past the arrays' edges all is zero.
#pragma once

#include "common/vector.cuh"
#include "gemm/weight_only/place.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::gemm::weight_only::hopper {

template <Format kWeights, class T, int kTileTokens>
struct StageShape {
  using Element = T;
  static constexpr Format kFormat = kWeights;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTokens > 128 || kFormat == Format::kPlain ? 64 : 128;
  static constexpr int kRuns = kRows / kRunRows;
};

// Scales and zero points have a row for each of the step's groups, as they are stored.
template <Format kFormat, class T, int kTokens, class Shape = StageShape<kFormat, T, kTokens>>
struct Stage : Shape {
  Tile<int8_t, Shape::kRows, kBlockColumns> values;
  sm90::Tile<T, kTokens, Shape::kRows> x;
  char scales[Shape::kRuns * kBlockColumns * sizeof(float)];
};

template <Format kFormat, class T, int kTokens, class Shape>
  requires(is_packed(kFormat))
struct Stage<kFormat, T, kTokens, Shape> : Shape {
  struct {
    uint32_t words[Shape::kRuns][kBlockColumns][kRunWords];
  } values;
  sm90::Tile<T, kTokens, Shape::kRows> x;
  char scales[Shape::kRuns * kBlockColumns * (kFormat == Format::kMxfp4 ? 1 : sizeof(float))];
  char zero_points[Shape::kRuns * kBlockColumns];
};

template <class T, int kTokens, class Shape>
struct Stage<Format::kPlain, T, kTokens, Shape> : Shape {
  sm90::Tile<T, Shape::kRows, kBlockColumns> values;
  sm90::Tile<T, kTokens, Shape::kRows> x;
};

// A step has whole groups of 32 or 64 rows, or lies within one.
JK_HOST_DEVICE int groups_per_step(const WeightShape& shape, int step_rows) {
  if (shape.format == Format::kMxfp4 || shape.group_size == kRunRows) return step_rows / kRunRows;
  return shape.group_size == 64 ? step_rows / 64 : 1;
}

struct TensorMaps {
  CUtensorMap x, values, scales, zero_points;

  TensorMaps(const Gemm& problem, int tile_tokens, int step_rows) {
    const WeightShape& shape = problem.shape;
    const auto describe = [&](quantization::Leaf leaf, int64_t rows, int64_t columns,
                              sm90::Box box) {
      const int matrices = leaf.stride ? problem.entries * problem.groups.count : 1;
      const int64_t stride = leaf.stride ? leaf.stride / box.element_bytes : columns;
      return sm90::make_tensor_map(leaf.data, {columns, rows, matrices, 1},
                                   {columns, stride, columns}, box);
    };
    x = describe({static_cast<char*>(problem.x.data), 0}, int64_t{problem.entries} * problem.tokens,
                 shape.rows, sm90::Box::panel(tile_tokens));

    const quantization::Leaves& leaves = problem.leaves;
    if (shape.format == Format::kPlain) {
      values = describe(leaves.values, shape.rows, shape.columns, sm90::Box::panel(step_rows));
      return;
    }
    // A box is at most 256 elements wide, so each takes two words.
    values = is_packed(shape.format) ? describe(leaves.values, ceil_div(shape.rows, kRunRows),
                                                2 * int64_t{shape.columns},
                                                {8, 2 * kBlockColumns, step_rows / kRunRows})
                                     : describe(leaves.values, shape.rows, shape.columns,
                                                sm90::Box::panel(step_rows, /*element_bytes=*/1));
    const auto per_group = [&](quantization::Leaf leaf, int bytes) {
      return describe(leaf, shape.groups(), shape.columns,
                      {bytes, kBlockColumns, groups_per_step(shape, step_rows)});
    };
    scales = per_group(leaves.scales, shape.scale_bytes());
    if (shape.format == Format::kInt4) zero_points = per_group(leaves.zero_points, 1);
  }
};

template <class Stage>
int step_bytes(const WeightShape& shape) {
  if (Stage::kFormat == Format::kPlain) return sizeof(Stage::values) + sizeof(Stage::x);
  const int column_bytes = shape.scale_bytes() + (Stage::kFormat == Format::kInt4);
  return sizeof(Stage::values) + sizeof(Stage::x) +
         groups_per_step(shape, Stage::kRows) * kBlockColumns * column_bytes;
}

template <class Stage>
JK_DEVICE void load_weights(Stage& stage, const Params& params, const TensorMaps& maps,
                            const Place& place, int row, int group, sm90::Barrier& filled) {
  // Weights that are read once must not push the next kernels' code and inputs out of the cache.
  const auto copy = [&](void* target, const CUtensorMap& map, const quantization::Leaf& leaf,
                        int row, int column) {
    const sm90::TileOrigin origin = {row, leaf.stride ? place.matrix : 0, 0, column};
    sm90::load_box(target, map, origin, filled, sm90::cache_policy(params.streams));
  };
  const auto& [values, scales, zero_points] = params.problem.leaves;
  const int column = place.weight_column;
  if constexpr (Stage::kFormat == Format::kPlain) {
    copy(stage.values.panels[0], maps.values, values, row, column);
    copy(stage.values.panels[1], maps.values, values, row, column + sm90::kPanelColumns);
  } else {
    constexpr bool kIsPacked = is_packed(Stage::kFormat);
    copy(&stage.values, maps.values, values, kIsPacked ? row / kRunRows : row, column << kIsPacked);
    copy(stage.scales, maps.scales, scales, group, column);
  }
  if constexpr (Stage::kFormat == Format::kInt4) {
    copy(stage.zero_points, maps.zero_points, zero_points, group, column);
  }
}

}  // namespace jaxkern::gemm::weight_only::hopper

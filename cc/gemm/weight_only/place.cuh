// Which tokens, columns and matrix a block has.
#pragma once

#include "gemm/group_sizes.cuh"
#include "gemm/tile_scheduler.h"
#include "gemm/weight_only/kernels.h"

namespace jaxkern::gemm::weight_only {

// Blocks that read the same values are neighbours, so that all but one find them in the cache.
struct Place {
  int rank;  // In its team, which has all splits of the gate and then of up.
  int first_column, columns;
  int weight_column;  // The first, which beside a gate is not that of the result.
  int64_t first_row;  // Among the tokens of all entries.
  int tokens;         // None in a spare block.
  int matrix;
  Content content = Content::kProduct;
  Range steps;

  JK_DEVICE Place(const Params& params, int tile_tokens, int step_rows) {
    const Gemm& problem = params.problem;
    unsigned block = blockIdx.x;
    rank = block % params.team_size(), block /= params.team_size();
    const int tile = block % params.token_tiles;
    block /= params.token_tiles;
    first_column = block % params.strips * kBlockColumns;
    columns = min(problem.columns - first_column, kBlockColumns);
    weight_column = problem.first_columns[rank >= params.splits] + first_column;
    if (problem.groups.sizes) {
      find_group(problem.groups, tile, tile_tokens);
    } else {
      matrix = block / params.strips;
      first_row = int64_t{matrix} * problem.tokens + tile * tile_tokens;
      tokens = min(problem.tokens - tile * tile_tokens, tile_tokens);
    }
    const unsigned all = content == Content::kProduct ? ceil_div(problem.shape.rows, step_rows) : 0;
    const unsigned split = rank < params.splits ? rank : rank - params.splits;
    steps = {int(all * split / params.splits), int(all * (split + 1) / params.splits)};
  }

  // For a whole warp, whose loop then runs on the uniform registers.
  JK_DEVICE Place uniform() const {
    Place place = *this;
    for (int* field : {&place.weight_column, &place.matrix, &place.steps.begin, &place.steps.end})
      *field = warp_uniform(*field);
    place.first_row = warp_uniform(first_row);
    return place;
  }

 private:
  // Each warp counts the tiles for itself, which costs less than a launch that made a table.
  JK_DEVICE void find_group(const Groups& groups, int tile, int tile_tokens) {
    const bool fits = sizes_fit(groups, 0);
    RunningSum rows, tiles;
    first_row = tokens = matrix = 0;
    JK_NO_UNROLL
    for (int first = 0; first <= groups.count; first += kWarpSize) {
      const int group = first + lane_index();
      int size = fits ? size_of_group(groups, 0, group) : 0;
      const int start = rows.add(size);
      if (group == groups.count) size = groups.rows - start;
      const int own_tile = tile - tiles.add(ceil_div(size, tile_tokens));
      if (tile >= tiles.total) continue;

      const int lane = 31 - __clz(__ballot_sync(kAllLanes, own_tile >= 0));
      const int skipped = __shfl_sync(kAllLanes, own_tile, lane) * tile_tokens;
      first_row = __shfl_sync(kAllLanes, start, lane) + skipped;
      tokens = min(__shfl_sync(kAllLanes, size, lane) - skipped, tile_tokens);
      if (first + lane < groups.count) {
        matrix = first + lane;
      } else {
        content = fits ? Content::kZeros : Content::kNans;
      }
      return;
    }
  }
};

}  // namespace jaxkern::gemm::weight_only

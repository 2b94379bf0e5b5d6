// Which tokens, columns and matrix a block has.
#pragma once

#include "gemm/group_sizes.cuh"
#include "gemm/tile_scheduler.h"
#include "gemm/weight_only/stage.cuh"

namespace jaxkern::gemm::weight_only {

struct Params {
  Gemm problem;
  int token_tiles, strips, splits;  // With groups, as many tiles as any sizes could make.
  float* partial_sums;  // [splits, entries, tokens, columns], or null if a cluster adds them.
};

// Blocks that read the same values are neighbours, so that all but one find them in the cache.
struct Place {
  int split, first_column, columns;
  int64_t first_row;  // Among the tokens of all entries.
  int tokens;         // None in a spare block.
  int matrix;
  Content content = Content::kProduct;

  JK_DEVICE Place(const Params& params, int tile_tokens) {
    const Gemm& problem = params.problem;
    unsigned block = blockIdx.x;
    split = block % params.splits, block /= params.splits;
    const int tile = block % params.token_tiles;
    block /= params.token_tiles;
    first_column = block % params.strips * kBlockColumns;
    columns = min(problem.shape.columns - first_column, kBlockColumns);
    if (problem.groups.sizes) {
      find_group(problem.groups, tile, tile_tokens);
      // The main loop depends on these, and its descriptors would leave the uniform registers.
      tokens = warp_uniform(tokens), content = Content(warp_uniform(int(content)));
    } else {
      matrix = block / params.strips;
      first_row = int64_t{matrix} * problem.tokens + tile * tile_tokens;
      tokens = min(problem.tokens - tile * tile_tokens, tile_tokens);
    }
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

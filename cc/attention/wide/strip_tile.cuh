// What a kernel knows of the strip that it works on, and of one tile of it.
#pragma once

#include "attention/options/patch.cuh"
#include "attention/workspace.h"

namespace jaxkern::attention::wide {

struct Params {
  Problem problem;
  Workspace workspace;
  BlockMap map;
  Strip strip;

  JK_DEVICE Coverage coverage(TileIndex at, int block) const {
    return map.at(tiling(), Band::of(problem, at.batch), at.batch, at.head, at.tile, block);
  }
};

struct StripTile {
  TileIndex at;
  int block;
  Band band;
  Coverage coverage;
  int64_t index;

  // The order takes a few blocks of keys for all rows, so that both stay in the L2 cache.
  static JK_HOST_DEVICE int blocks_at_once(const Sizes& sizes) {
    return std::min(tiling().blocks(sizes), 8);
  }
  static JK_HOST_DEVICE unsigned count(const Sizes& sizes, const Strip& strip) {
    return strip.rows(sizes) * round_up(tiling().blocks(sizes), blocks_at_once(sizes));
  }

  static JK_DEVICE StripTile of(const Params& params, unsigned work_index) {
    const Sizes& sizes = params.problem.sizes;
    const int width = blocks_at_once(sizes), rows = params.strip.rows(sizes);
    const int row = work_index / width % rows;
    const int block = work_index / width / rows * width + work_index % width;
    const TileIndex at = params.strip.locate(sizes, row);
    return {at, block, Band::of(params.problem, at.batch), params.coverage(at, block),
            Strip::index(sizes, row, block)};
  }

  JK_DEVICE Patch<Rows::kQueries> patch_at(int row, int column) const {
    return {at.batch, at.head, at.tile * kSide + row, block * kSide + column};
  }
};

}  // namespace jaxkern::attention::wide

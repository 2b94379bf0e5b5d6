// Attention with heads wider than 256. A multiprocessor holds so few rows of those that a fused
// kernel would wait for its loads, or find each score several times. But each score then takes so
// much arithmetic that a trip through global memory costs little. So a pass works through strips of
// the scores: one kernel finds a strip, and another multiplies by it, both as GEMMs on square
// tiles. Only Hopper's forward pass does without.
#pragma once

#include <algorithm>

#include "attention/tile_scheduler.h"

namespace jaxkern::attention::wide {

inline constexpr int kSide = 128, kTileScores = kSide * kSide;
// What one warp finds of a tile is made of patches of a slab's rows.
inline constexpr int kPatchColumns = 64;
inline constexpr int kTilePatches = kTileScores / (kSlabRows * kPatchColumns);

JK_HOST_DEVICE constexpr Tiling tiling() { return {Rows::kQueries, kSide, kSide}; }

// Some tiles of queries, in all heads of some GQA groups, by all keys. In memory its tiles of
// scores are [row, block of keys], and only those are written that a query sees any of.
struct Strip {
  Range groups;  // Counted through the batch.
  Range tiles;

  JK_HOST_DEVICE int rows_per_group(const Sizes& sizes) const {
    return sizes.gqa_group_size() * tiles.size();
  }
  JK_HOST_DEVICE int rows(const Sizes& sizes) const {
    return groups.size() * rows_per_group(sizes);
  }

  JK_HOST_DEVICE TileIndex locate(const Sizes& sizes, int row) const {
    const int sequence = groups.begin * sizes.gqa_group_size() + row / tiles.size();
    return {sequence / sizes.heads, sequence % sizes.heads, tiles.begin + row % tiles.size()};
  }

  static JK_HOST_DEVICE int64_t index(const Sizes& sizes, int row, int block) {
    return int64_t{row} * tiling().blocks(sizes) + block;
  }
};

// Divides a problem into even strips, which depend on its sizes alone.
class Strips {
 public:
  explicit Strips(const Sizes& sizes)
      : groups_(sizes.batch * sizes.key_heads),
        tiles_(tiling().tiles(sizes)),
        blocks_(tiling().blocks(sizes)),
        heads_(sizes.gqa_group_size()) {
    const auto evenly = [](int count, int most) {
      return ceil_div(count, ceil_div(count, std::clamp(most, 1, count)));
    };
    const int tiles_of_a_head = std::max(kFewestRows, kUsualTiles / blocks_) / heads_;
    own_tiles_ = evenly(tiles_, tiles_of_a_head);
    own_groups_ = evenly(groups_, tiles_of_a_head / tiles_);
  }

  // The most tiles of scores in one strip.
  size_t tiles_each() const { return size_t(own_groups_) * heads_ * own_tiles_ * blocks_; }

  // If so, each has one group, and a group's strips follow each other.
  bool divide_groups() const { return own_tiles_ < tiles_; }

  template <class Visit>
  void for_each(Visit visit) const {
    for (int group = 0; group < groups_; group += own_groups_) {
      for (int tile = 0; tile < tiles_; tile += own_tiles_) {
        visit(Strip{{group, std::min(group + own_groups_, groups_)},
                    {tile, std::min(tile + own_tiles_, tiles_)}});
      }
    }
  }

 private:
  // 128 MB in 16 bits. With many keys a strip grows past that, since fewer rows would not fill the
  // GPU.
  static constexpr int kUsualTiles = 2048, kFewestRows = 32;

  int groups_, tiles_, blocks_, heads_;
  int own_groups_, own_tiles_;
};

}  // namespace jaxkern::attention::wide

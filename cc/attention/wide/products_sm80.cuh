// What the portable kernels share that find a strip: a block for each tile, and its GEMM.
#pragma once

#include "attention/portable_sm80.cuh"
#include "attention/wide/strip_tile.cuh"

namespace jaxkern::attention::wide {

// Of one step of any GEMM.
template <class T>
inline constexpr int kDepth = kPanelRowBytes / sizeof(T);

inline constexpr int kSlabs = 2, kWarpRows = kSlabs * kSlabRows;

// A thread block's tile of scores. Each warp has two patches of it, one above the other.
struct ScoreTile : StripTile {
  static constexpr int kWarpsAcross = kSide / kPatchColumns;
  static constexpr int kThreads = kTilePatches / kSlabs * kWarpSize, kStages = 3;
  using Products = Fragment<kPatchColumns>[kSlabs];

  JK_DEVICE explicit ScoreTile(const Params& params) : StripTile(of(params, blockIdx.x)) {}

  // Within the tile.
  JK_DEVICE int row_of(int slab) const {
    return warp / kWarpsAcross * kWarpRows + slab * kSlabRows;
  }
  JK_DEVICE int column() const { return warp % kWarpsAcross * kPatchColumns; }

  unsigned warp = warp_index();
};

// Some features of a tile's queries and keys, or of its out_grads and values.
template <class T>
struct Factors {
  Tile<T, kSide, kDepth<T>> rows;
  Tile<T, kPatchColumns, kDepth<T>> columns[ScoreTile::kWarpsAcross];

  static JK_DEVICE int steps(const HeadArray& array) { return ceil_div(array.features, kDepth<T>); }

  JK_DEVICE void load(const ScoreTile& tile, const HeadArray& of_queries, const HeadArray& of_keys,
                      int key_head, int step) {
    const auto [batch, head, query_tile] = tile.at;
    const int feature = step * kDepth<T>;
    sm80::copy_tile<ScoreTile::kThreads>(
        rows, view_up_to<T>(tile.band.rows, of_queries, batch, head, query_tile * kSide, feature));
    repeat<ScoreTile::kWarpsAcross>([&, batch = batch](int i) {
      const int key = tile.block * kSide + i * kPatchColumns;
      sm80::copy_tile<ScoreTile::kThreads>(
          columns[i], view_up_to<T>(tile.band.columns, of_keys, batch, key_head, key, feature));
    });
  }

  template <class Math>
  JK_DEVICE void add_to(Math math, const ScoreTile& tile, ScoreTile::Products& products) const {
    sm80::gemm_nt(math, products, rows, tile.row_of(0), columns[tile.column() / kPatchColumns]);
  }
};

// The kernels that multiply by a strip give each block kSide features of one tile of tokens.
inline constexpr int kResultThreads = kSide / kWarpRows * kWarpSize;

JK_HOST_DEVICE int feature_tiles(const HeadArray& array) { return ceil_div(array.features, kSide); }

}  // namespace jaxkern::attention::wide

// Prefill with mma.sync. Where the forward kernel's tiles are shorter, several blocks share one.
#include "attention/forward/forward_kernel_sm80.cuh"
#include "attention/prefill/prefill.h"
#include "kv_cache/cached_rows.cuh"

namespace jaxkern::attention {
namespace {

using kv_cache::cached_rows;
using kv_cache::RowSource;

// Each warp copies an equal share of a block's rows. What follows from the tile is worked out at
// each use, since the main loop leaves no registers to keep it in.
template <class Tiles>
struct CachedKv {
  using T = typename Tiles::T;
  static constexpr int kRows = Tiles::kShape.block_columns / Tiles::kShape.warps;
  static constexpr int kBlocksPerTile = Prefill::kTileRows / Tiles::kShape.tile_rows();

  const Prefill& prefill;
  int tile, head;

  JK_DEVICE void load(Tiles& tiles, int stage, int first_key) const {
    const kv_cache::Caches& caches = prefill.caches;
    const int own_tile = fresh(tile), key_head = prefill.key_head(fresh(head));
    const SlotFinder finder(prefill, own_tile, prefill.key_lengths[own_tile]);
    const int row = finder.row_of(first_key + first_row() + fresh_thread_index() % kRows);
    cached_rows<kRows>(tiles.keys[stage], first_row())
        .copy(RowSource::of<T>(caches, caches.keys, key_head), row);
    cached_rows<kRows>(tiles.values[stage], first_row())
        .copy(RowSource::of<T>(caches, caches.values, key_head), row);
  }

  JK_DEVICE void finish(Tiles& tiles, int stage) const {
    if (!prefill.caches.is_fp8) return;
#pragma unroll 1
    for (int row = first_row(); row < first_row() + kRows; row += 8) {
      cached_rows<8>(tiles.keys[stage], row).widen();
      cached_rows<8>(tiles.values[stage], row).widen();
    }
    __syncthreads();
  }

  static JK_DEVICE int first_row() { return fresh_thread_index() / kWarpSize * kRows; }
};

template <class Math, int kHeadSize>
__global__ void __launch_bounds__(ForwardTiles<Math, kHeadSize>::kThreads, 1)
    prefill_tiles(const __grid_constant__ Prefill prefill) {
  using Tiles = ForwardTiles<Math, kHeadSize>;
  using T = typename Math::Element;
  constexpr Tiling tiling = Tiles::kShape.tiling();
  const int work_index = blockIdx.x / CachedKv<Tiles>::kBlocksPerTile,
            tile = prefill.tile_of(work_index);
  if (tile < 0) return;
  const TileIndex at = {0, work_index % prefill.sizes.heads,
                        int(blockIdx.x % CachedKv<Tiles>::kBlocksPerTile)};
  const Problem problem = prefill.only(tile, at.head, sizeof(T));
  const Band band = Band::of(problem, 0);
  attend_tile<Tiles>(problem, {}, at, band, tiling.walk(band, {}, 0, at.head, at.tile),
                     CachedKv<Tiles>{prefill, tile, at.head},
                     [&](auto& out, Denominators denominators, int first_query) {
                       run_epilogue<T>(prefill.only(fresh(tile), at.head, sizeof(T)), out,
                                       denominators, 0, at.head, first_query);
                     });
}

}  // namespace

void prefill_sm80(const Prefill& prefill, cudaStream_t stream) {
  with_math_and_head_size(prefill, [&]<class Math, int kHeadSize>() {
    // float32 always has its full accuracy, as in decoding.
    if constexpr (!std::is_same_v<Math, sm80::Tf32>) {
      using Tiles = ForwardTiles<Math, kHeadSize>;
      const unsigned blocks =
          prefill.sizes.batch * prefill.sizes.heads * CachedKv<Tiles>::kBlocksPerTile;
      launch(prefill_tiles<Math, kHeadSize>, {blocks, Tiles::kThreads, sizeof(Tiles)}, stream,
             prefill);
    }
  });
}

}  // namespace jaxkern::attention

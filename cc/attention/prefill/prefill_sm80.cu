// Prefill with mma.sync. Where the forward kernel's tiles are shorter, several blocks share one.
#include "attention/forward/forward_kernel_sm80.cuh"
#include "attention/prefill/cached_rows.cuh"

namespace jaxkern::attention {
namespace {

// Each warp copies an equal share of a block's rows.
template <class Shared>
struct CachedKv {
  static constexpr int kRows = Shared::kShape.block_columns / Shared::kShape.warps;

  const kv_cache::Caches& caches;
  SlotFinder finder;
  int key_head;

  JK_DEVICE void load(Shared& shared, int stage, int first_key) const {
    const int row = finder.row_of(first_key + warp_index() * kRows + lane_index() % kRows);
    own_rows(shared.keys[stage]).copy(caches, caches.keys, key_head, row);
    own_rows(shared.values[stage]).copy(caches, caches.values, key_head, row);
  }

  JK_DEVICE void finish(Shared& shared, int stage) const {
    if (!caches.is_fp8) return;
    own_rows(shared.keys[stage]).widen();
    own_rows(shared.values[stage]).widen();
    __syncthreads();
  }

  static JK_DEVICE auto own_rows(auto& tile) {
    return cached_rows<kRows>(tile, warp_index() * kRows);
  }
};

template <class Tiles>
constexpr int kBlocksPerTile = Prefill::kTileRows / Tiles::kShape.tile_rows();

template <class Math, int kHeadSize>
__global__ void __launch_bounds__(ForwardTiles<Math, kHeadSize>::kThreads, 1)
    prefill_tiles(const __grid_constant__ Prefill prefill) {
  using Tiles = ForwardTiles<Math, kHeadSize>;
  constexpr Tiling tiling = Tiles::kShape.tiling();
  const int work_index = blockIdx.x / kBlocksPerTile<Tiles>, tile = prefill.tile_of(work_index);
  if (tile < 0) return;
  const TileIndex at = {0, work_index % prefill.sizes.heads,
                        int(blockIdx.x % kBlocksPerTile<Tiles>)};
  const Problem problem = prefill.only(tile, at.head, sizeof(typename Math::Element));
  const Band band = Band::of(problem, 0);
  attend_tile<Math, kHeadSize>(
      problem, {}, at, band, tiling.walk(band, {}, 0, at.head, at.tile),
      CachedKv<Tiles>{prefill.caches, {prefill, tile, band.columns}, prefill.key_head(at.head)});
}

}  // namespace

void prefill_sm80(const Prefill& prefill, cudaStream_t stream) {
  with_math_and_head_size(prefill, [&]<class Math, int kHeadSize>() {
    // float32 always has its full accuracy, as in decoding.
    if constexpr (!std::is_same_v<Math, sm80::Tf32>) {
      using Tiles = ForwardTiles<Math, kHeadSize>;
      const unsigned blocks = prefill.sizes.batch * prefill.sizes.heads * kBlocksPerTile<Tiles>;
      launch(prefill_tiles<Math, kHeadSize>, {blocks, Tiles::kThreads, sizeof(Tiles)}, stream,
             prefill);
    }
  });
}

}  // namespace jaxkern::attention

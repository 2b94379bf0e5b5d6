// A bias that TMA brings to shared memory ahead of the scores. Read from global memory
// instead, its latency doubles the time of a step.
#pragma once

#include "attention/options/patch.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::attention {

inline CUtensorMap tensor_map(const Matrices& bias, int tile_rows) {
  const int64_t size = int64_t{bias.rows} * bias.columns;
  return sm90::make_tensor_map(bias.data, {bias.columns, bias.rows, bias.count, 1},
                               {bias.columns, size, size}, sm90::Box::panel(tile_rows));
}

// Takes the place of GlobalBias. The tile starts at multiples of its own sizes.
template <class TileType>
struct StagedBias {
  const TileType& tile;

  static JK_DEVICE bool is_given(const Problem&) { return true; }

  template <class T, Rows kRows, int kColumns, class Visit>
  JK_DEVICE void for_each(const Problem&, Patch<kRows> patch, Fragment<kColumns>& scores,
                          Visit visit) const {
    constexpr bool kIsTransposed = patch.kIsTransposed;
    const int query = patch.first_query() & (TileType::kRows - kSlabRows);
    const int key = patch.first_key() & (TileType::kColumns - kSlabRows);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const auto [a, b, c, d] =
          load_matrices<kIsTransposed>(kIsTransposed ? tile.square_address(query + column, key)
                                                     : tile.square_address(query, key + column));
      const uint32_t pairs[] = {a, kIsTransposed ? c : b, kIsTransposed ? b : c, d};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(pairs[i]);
        visit(scores.values[column / 2 + 2 * i], pair.x);
        visit(scores.values[column / 2 + 2 * i + 1], pair.y);
      }
    }
  }
};

template <class T, int kQueries, int kKeys, int kStages>
class BiasRing {
 public:
  using Position = sm90::Cursor<kStages>;
  using TileType = sm90::Tile<T, kQueries, kKeys>;

  JK_DEVICE void init(int reading_warps) { ring_.init(1, reading_warps); }

  JK_DEVICE void load(Position at, const CUtensorMap& map, int matrix, int query, int key) {
    const sm90::TileOrigin origin = {query, matrix, 0, key};
    // One stage is too few to hide the latency of the device's memory.
    if constexpr (kStages == 1) sm90::prefetch_tile<TileType>(map, origin);
    sm90::Barrier& filled = ring_.acquire(at);
    filled.arrive_expecting(sizeof(TileType));
    load_tile(tiles_[at.stage], map, origin, filled);
  }

  JK_DEVICE StagedBias<TileType> wait(Position at) {
    ring_.wait(at);
    return {tiles_[at.stage]};
  }

  JK_DEVICE void release(Position at) { ring_.release(at); }

 private:
  TileType tiles_[kStages];
  sm90::Ring<kStages, sm90::ReadBy::kLanes> ring_;
};

// What a kernel that stages no bias has instead.
struct NoBiasRing {
  JK_DEVICE void init(int) {}
};

}  // namespace jaxkern::attention

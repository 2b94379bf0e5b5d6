// Clears the last rows of tiles between TMA and their readers, on a warp of its own.
//
// The engine pads with zeros only past an array's end. A description with overlapping axes could
// move that end, but the engine may touch any address that it is told of, and then faults.
#pragma once

#include "sm90/tile.cuh"

namespace jaxkern::sm90 {

class Trimmer {
 public:
  JK_DEVICE void init() {
    ring_.init(1, 1);
    sent_ = {};
  }

  // For the thread that is about to copy `bytes`, which `filled` waits for, into two tiles or twice
  // the same. Returns the barrier for these copies. The tiles keep only their first `rows` rows.
  template <class TileType>
  JK_DEVICE Barrier& expect(Barrier& filled, uint32_t bytes, int rows, TileType& a, TileType& b) {
    Barrier* arrival = &filled;
    if (rows < TileType::kRows) {
      arrival = &post({{shared_address(&a), shared_address(&b)},
                       filled.address(),
                       uint32_t(rows) * kPanelRowBytes,
                       TileType::kPanelBytes,
                       sizeof(TileType)});
    }
    arrival->arrive_expecting(bytes);
    return *arrival;
  }

  // For the same thread, after its last copy.
  JK_DEVICE void dismiss() { post({}).arrive(); }

  JK_DEVICE void run() {
    for (Cursor<kStages> at;; at.advance()) {
      ring_.wait(at);
      const Order order = orders_[at.stage];
      if (order.tile_bytes == 0) return;
      clear(order);
      publish_to_async_units();
      __syncwarp();
      ring_.release(at);
      ring_.wait_for_releases(at);  // Of all lanes, so that one can speak for them.
      static_cast<Barrier*>(shared_pointer(order.filled))->arrive_for_warp();
    }
  }

 private:
  static constexpr int kStages = 4;

  struct Order {
    uint32_t tiles[2], filled;
    uint32_t kept_bytes, panel_bytes, tile_bytes;
  };

  JK_DEVICE Barrier& post(const Order& order) {
    Barrier& arrival = ring_.acquire(sent_);
    orders_[sent_.stage] = order;
    sent_.advance();
    return arrival;
  }

  static JK_DEVICE void clear(const Order order) {
#pragma unroll 1
    for (uint32_t panel = 0; panel < order.tile_bytes; panel += order.panel_bytes) {
#pragma unroll 2
      for (uint32_t byte = order.kept_bytes + lane_index() * kPieceBytes; byte < order.panel_bytes;
           byte += kWarpSize * kPieceBytes) {
        *static_cast<uint4*>(shared_pointer(order.tiles[0] + panel + byte)) = {};
        *static_cast<uint4*>(shared_pointer(order.tiles[1] + panel + byte)) = {};
      }
    }
  }

  Ring<kStages, ReadBy::kLanes> ring_;
  Order orders_[kStages];
  Cursor<kStages> sent_;  // Kept here, since the copying thread has no register to spare.
};

}  // namespace jaxkern::sm90

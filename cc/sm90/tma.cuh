// Asynchronous copies by the Tensor Memory Accelerator (TMA). One thread starts each.
#pragma once

#include "sm90/tensor_map.h"
#include "sm90/tile.cuh"

namespace jaxkern::sm90 {

// Where a tile starts in the array that a tensor map describes.
struct TileOrigin {
  int row;
  int inner;
  int outer;
  int column = 0;
};

template <class T, int kRows, int kColumns>
JK_DEVICE void load_tile(Tile<T, kRows, kColumns>& tile, const CUtensorMap& source,
                         TileOrigin origin, Barrier& filled) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(tile.panels[panel])),
        "l"(&source), "r"(origin.column + panel * kPanelColumns), "r"(origin.row),
        "r"(origin.inner), "r"(origin.outer), "r"(filled.address())
        : "memory");
  }
}

// Brings a tile as far as the L2 cache, while its place in shared memory is still taken.
template <class TileType>
JK_DEVICE void prefetch_tile(const CUtensorMap& source, TileOrigin origin) {
#pragma unroll
  for (int panel = 0; panel < TileType::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.4d.L2.global.tile [%0, {%1, %2, %3, %4}];" ::"l"(&source),
        "r"(origin.column + panel * kPanelColumns), "r"(origin.row), "r"(origin.inner),
        "r"(origin.outer));
  }
}

template <class Object>
JK_DEVICE void load_bytes(Object& target, const void* source, Barrier& filled) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&target)),
      "l"(source), "n"(sizeof(Object)), "r"(filled.address())
      : "memory");
}

}  // namespace jaxkern::sm90

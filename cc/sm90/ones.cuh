// Columns of ones as wgmma's right operand, by which a GEMM also sums its left operand's rows.
#pragma once

#include "sm90/tile.cuh"

namespace jaxkern::sm90 {

template <class T, int kBytes>
struct Ones {
  uint4 vectors[kBytes / sizeof(uint4)];

  JK_DEVICE void init() {
    for (uint4& vector : vectors) vector = {kOnes<T>, kOnes<T>, kOnes<T>, kOnes<T>};
  }
};

// Eight columns for a GEMM of their own. Strides of zero make one 8 x 8 matrix serve every k.
template <class T>
struct OnesAlone : Ones<T, 8 * kPieceBytes> {
  struct Operand {
    using Element = T;
    static constexpr bool kSumsRows = false;
    uint32_t start;

    JK_DEVICE uint64_t descriptor(int) const { return make_descriptor<0>(start); }
  };

  JK_DEVICE Operand operand() const { return {shared_address(this) >> 4}; }
};

// Eight more columns for a GEMM with one panel, which costs a quarter of a GEMM of their own.
// They pose as the tile's next panel, at a stride that shrinks as k advances.
template <class T>
struct alignas(1024) OnesBeside : Ones<T, 16 * kPanelRowBytes> {
  struct Operand {
    using Element = T;
    static constexpr bool kSumsRows = true;
    uint32_t start_and_stride;

    JK_DEVICE uint64_t descriptor(int k) const {
      const uint32_t offset = k * kPanelRowBytes >> 4;
      return make_descriptor<kSwizzledRows>(start_and_stride + offset - (offset << 16));
    }
  };

  // In place of tile.columns(first), for a tile that lies before these.
  template <class TileType>
  JK_DEVICE Operand after(const TileType& tile, int first) const {
    const uint32_t panel = shared_address(&tile) + first * (TileType::kPanelBytes / kPanelColumns);
    return {(panel >> 4) + (shared_address(this) - panel >> 4 << 16)};
  }
};

}  // namespace jaxkern::sm90

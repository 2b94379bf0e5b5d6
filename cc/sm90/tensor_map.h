// Descriptions of global arrays for the Tensor Memory Accelerator (TMA).
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace jaxkern::sm90 {

// Describes a stack of matrices of 16-bit numbers for copies of `tile_rows` rows into a Tile.
// `sizes` are columns, rows and two outer axes; `strides` are those of all but the columns, in
// elements. What a copy reads past any size is zero.
CUtensorMap make_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                            std::array<int64_t, 3> strides, int tile_rows);

}  // namespace jaxkern::sm90

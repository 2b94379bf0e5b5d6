// Descriptions of global arrays for the copy engine (TMA).
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace jaxkern::sm90 {

// A stack of matrices of 16-bit numbers, of which each copy may name its own number of rows.
//
// The copy engine knows only the end of the array. So a copy from a matrix of n rows moves down by
// rows - n, and a second axis with the rows' stride, indexed by n, takes it back: the description
// starts `rows` rows before the array.
struct TensorMap {
  CUtensorMap description;
  int rows;
};

// For copies of `tile_rows` rows into a Tile. `sizes` are columns, rows and two outer axes;
// `strides` are those of all but the columns, in elements. What a copy reads past any size is zero.
TensorMap make_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                          std::array<int64_t, 3> strides, int tile_rows);

}  // namespace jaxkern::sm90

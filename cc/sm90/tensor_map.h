// Descriptions of global arrays for the Tensor Memory Accelerator (TMA).
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace jaxkern::sm90 {

// What one copy moves. Its rows follow each other in shared memory.
struct Box {
  int element_bytes, columns, rows;
  bool is_swizzled = false;

  // One panel of a Tile.
  static Box panel(int rows, int element_bytes = 2) {
    return {element_bytes, 128 / element_bytes, rows, true};
  }
};

// Describes a stack of matrices. `sizes` are columns, rows and two outer axes; `strides` are those
// of all but the columns, in elements. What a copy reads past any size is zero.
CUtensorMap make_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                            std::array<int64_t, 3> strides, Box box);

}  // namespace jaxkern::sm90

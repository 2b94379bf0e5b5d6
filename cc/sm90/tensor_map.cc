#include "sm90/tensor_map.h"

#include <bit>
#include <stdexcept>
#include <string>

#include "common/driver.h"

namespace jaxkern::sm90 {

CUtensorMap make_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                            std::array<int64_t, 3> strides, Box box) {
  static const auto encode = JK_DRIVER(cuTensorMapEncodeTiled);
  cuuint64_t extents[4], byte_strides[3];
  for (int axis = 0; axis < 4; ++axis) extents[axis] = sizes[axis];
  for (int axis = 0; axis < 3; ++axis) byte_strides[axis] = strides[axis] * box.element_bytes;
  const cuuint32_t box_sizes[] = {cuuint32_t(box.columns), cuuint32_t(box.rows), 1, 1};
  constexpr CUtensorMapDataType kTypes[] = {
      CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT32,
      CU_TENSOR_MAP_DATA_TYPE_UINT64};
  const cuuint32_t steps[] = {1, 1, 1, 1};

  CUtensorMap map;
  const CUresult status = encode(
      &map, kTypes[std::countr_zero(unsigned(box.element_bytes))], 4, const_cast<void*>(data),
      extents, byte_strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box.is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA could not describe an array to TMA (driver error " +
                             std::to_string(status) +
                             "); its address and strides must be multiples of 16 bytes");
  }
  return map;
}

}  // namespace jaxkern::sm90

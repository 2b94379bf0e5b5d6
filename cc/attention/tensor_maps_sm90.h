// A HeadArray as the copy engine sees it. Its tiles are addressed by {token, length, head, batch}.
#pragma once

#include "attention/attention.h"
#include "sm90/tensor_map.h"

namespace jaxkern::attention {

inline sm90::TensorMap tensor_map(const HeadArray& array, int tile_rows) {
  return sm90::make_tensor_map(array.data, {array.features, array.tokens, array.heads, array.batch},
                               {array.token_stride, array.head_stride, array.batch_stride},
                               tile_rows);
}

}  // namespace jaxkern::attention

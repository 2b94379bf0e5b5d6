// Views of a HeadArray for threads and for the copy engine.
#pragma once

#include "attention/attention.h"
#include "common/fragment.cuh"
#include "sm90/tensor_map.h"

namespace jaxkern::attention {

// A HeadArray with its sizes.
struct Heads {
  HeadArray array;
  int batch, tokens, heads, features;

  template <class T>
  JK_DEVICE MatrixView<T> view(int batch, int head, int token, int feature = 0) const {
    T* origin = static_cast<T*>(array.data) + batch * array.batch_stride +
                head * array.head_stride + token * array.token_stride + feature;
    return {origin, array.token_stride, tokens - token, features - feature};
  }

  // Its tiles are addressed by {token, head, batch}.
  CUtensorMap tensor_map(int tile_rows) const {
    return sm90::make_tensor_map(array.data, {features, tokens, heads, batch},
                                 {array.token_stride, array.head_stride, array.batch_stride},
                                 tile_rows);
  }
};

JK_HOST_DEVICE Heads like_query(HeadArray array, const Sizes& sizes) {
  return {array, sizes.batch, sizes.queries, sizes.heads, sizes.head_size};
}
JK_HOST_DEVICE Heads like_key(HeadArray array, const Sizes& sizes) {
  return {array, sizes.batch, sizes.keys, sizes.key_heads, sizes.head_size};
}
JK_HOST_DEVICE Heads like_value(HeadArray array, const Sizes& sizes) {
  return {array, sizes.batch, sizes.keys, sizes.key_heads, sizes.value_size};
}
JK_HOST_DEVICE Heads like_out(HeadArray array, const Sizes& sizes) {
  return {array, sizes.batch, sizes.queries, sizes.heads, sizes.value_size};
}

}  // namespace jaxkern::attention

// A warp's views of a HeadArray.
#pragma once

#include "attention/attention.h"
#include "common/fragment.cuh"

namespace jaxkern::attention {

template <class T>
JK_DEVICE MatrixView<T> view(const HeadArray& array, int batch, int head, int token,
                             int feature = 0) {
  T* origin = static_cast<T*>(array.data) + batch * array.batch_stride + head * array.head_stride +
              token * array.token_stride + feature;
  return {origin, array.token_stride, array.tokens - token, array.features - feature};
}

// The same for reading, which stops at the batch entry's length.
template <class T>
JK_DEVICE MatrixView<T> view_up_to(int length, const HeadArray& array, int batch, int head,
                                   int token, int feature = 0) {
  MatrixView<T> matrix = view<T>(array, batch, head, token, feature);
  matrix.rows = length - token;
  return matrix;
}

// Writes one number for each of a warp's queries to an array that is shaped like the LSE.
JK_DEVICE void store_per_query(const Problem& problem, RowValues numbers, float* target, int batch,
                               int head, int first_query) {
  store(numbers, target + problem.row_index(batch, first_query, head), problem.sizes.heads,
        problem.sizes.queries - first_query);
}

}  // namespace jaxkern::attention

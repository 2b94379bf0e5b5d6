// The end of the query gradient's way, which also yields the gradient of the scale.
#pragma once

#include "attention/arrays.cuh"

namespace jaxkern::attention {

// Writes the gradient of a warp's 16 queries, which may arrive some columns at a time.
template <class T>
class QueryGradWriter {
 public:
  JK_DEVICE QueryGradWriter(const Problem& problem, const Gradients& gradients, int batch, int head,
                            int first_query)
      : problem_(problem), gradients_(gradients), batch_(batch), head_(head), first_(first_query) {}

  // `sums` are score_grads @ keys, without the scale.
  template <int kColumns>
  JK_DEVICE void write(Fragment<kColumns>& sums, int first_column = 0) {
    const float scale = problem_.scale[batch_];
    store(sums, {scale, scale}, view<T>(gradients_.query, batch_, head_, first_, first_column));
    if (!gradients_.scale) return;

    const auto queries = view_up_to<T>(problem_.query_lengths[batch_], problem_.query, batch_,
                                       head_, first_, first_column);
    sums.for_each([&](float sum, int half, int offset) {
      const int row = fragment_row(half), feature = fragment_first_column() + offset;
      if (row < queries.rows && feature < queries.columns) {
        scale_grads_.of[half] += sum * float(*queries.template vector_at<T>(row, feature));
      }
    });
  }

  JK_DEVICE void finish() const {
    if (!gradients_.scale) return;
    const RowValues totals = {quad_sum(scale_grads_.of[0]), quad_sum(scale_grads_.of[1])};
    store_per_query(problem_, totals, gradients_.scale, batch_, head_, first_);
  }

 private:
  const Problem& problem_;
  const Gradients& gradients_;
  const int batch_, head_, first_;
  RowValues scale_grads_ = {};
};

}  // namespace jaxkern::attention

#include "common/divisor.h"
#include "common/require.h"
#include "common/runtime.h"
#include "common/vector.cuh"
#include "loss/logits_grad.h"

namespace jaxkern::loss {
namespace {

constexpr int kThreads = 256, kLength = 8;
constexpr int kBatch = 4;  // Loads that a thread has in flight.
constexpr int kBlockColumns = kThreads * kLength * kBatch;
// Its probability is 0. A multiple of a masked class's logarithm could overflow, and make that NaN.
constexpr float kLowestLog = -1024;

struct Params : LogitsGrad {
  Divisor blocks_per_row, segment;
};

template <class T>
__global__ void __launch_bounds__(kThreads) logits_grad(const __grid_constant__ Params params) {
  using Offset = std::conditional_t<sizeof(T) == 2, float16, float>;
  using Offsets = Stored<Offset, kLength>;
  const auto [row, block] = params.blocks_per_row.divide(blockIdx.x);
  const int64_t start = int64_t{row} * params.width;
  const int first = block * kBlockColumns + threadIdx.x * kLength;
  const float* row_maxima =
      params.maxima + int64_t{row} * (params.segment.divide(params.width - 1).quotient + 1);

  Offsets offsets[kBatch];
  float maxima[kBatch];
  repeat<kBatch>([&](int i) {
    const int column = first + i * kThreads * kLength;
    if (column >= params.width) return;
    offsets[i] = Offsets::load_global(static_cast<const Offset*>(params.offsets) + start + column);
    maxima[i] = row_maxima[params.segment.divide(column).quotient];
  });
  const RowTerms terms = params.terms[row];
  const int label = params.labels[row];

  // `shifted` is a logit less the row's maximum.
  const auto gradient = [&](float shifted, float minus) {
    const bool exists = shifted != -kInfinity;
    const float log = fmaxf(shifted - terms.log_sum, kLowestLog),
                tanh = (shifted + terms.maximum) * params.inverse_cap;
    const float own =
        fmaf(fast_exp(log), fmaf(terms.of_log, log, terms.of_probability), -terms.of_any);
    const float grad = (exists ? own : 0) - minus;
    return params.inverse_cap == 0 ? grad : exists ? grad * fmaf(-tanh, tanh, 1) : 0;
  };
  repeat<kBatch>([&](int i) {
    const int column = first + i * kThreads * kLength;
    if (column >= params.width) return;
    Vector<float, kLength> values;
    offsets[i].to(values.values);
    const float shift = maxima[i] - terms.maximum;
    repeat<kLength>([&](int j) { values[j] = gradient(values[j] + shift, 0); });
    if (unsigned(label - column) < kLength) {
      const float of_label = gradient(terms.label_logit - terms.maximum, terms.of_label);
      repeat<kLength>([&](int j) { values[j] = label == column + j ? of_label : values[j]; });
    }
    if (isnan(terms.log_sum)) values = values.all(terms.of_probability);
    Stored<T, kLength>::from(values.values)
        .store_global(static_cast<T*>(params.grad.data) + start + column);
  });
}

}  // namespace

void launch_logits_grad(const LogitsGrad& params, cudaStream_t stream) {
  const int blocks_per_row = ceil_div(params.width, kBlockColumns);
  const int64_t blocks = int64_t{params.rows} * blocks_per_row;
  require(blocks <= INT32_MAX, "a chunk has too many logits");
  with_floating_type<4>(params.grad.type, [&]<class T>() {
    launch(logits_grad<T>, {unsigned(blocks), kThreads}, stream,
           {params, Divisor(blocks_per_row), Divisor(params.segment_columns)});
  });
}

}  // namespace jaxkern::loss

// A team of adjacent lanes takes each row, in the widest vectors that divide it.
#include <algorithm>
#include <bit>

#include "attention/merge.h"
#include "common/vector.cuh"
#include "common/warp.cuh"

namespace jaxkern::attention {
namespace {

constexpr int kThreads = 256;

struct Params {
  Merge merge;
  Attended merged;  // Its gradient, in the backward pass.
  Attended a_grad, b_grad;
  int log2_team_size;
};

// The vectors of one thread. Threads past the last row have none, but stay for the shuffles.
template <class T, int kLength>
struct Share {
  int64_t row, origin;
  int first, step, end;

  explicit JK_DEVICE Share(const Params& params) {
    const int shift = params.log2_team_size;
    row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> shift;
    origin = row * params.merge.width;
    first = (threadIdx.x & ((1 << shift) - 1)) * kLength;
    step = kLength << shift;
    end = row < params.merge.rows ? params.merge.width : 0;
  }

  JK_DEVICE bool leads_row() const { return first == 0 && end > 0; }

  JK_DEVICE float read(const float* numbers) const { return end > 0 ? __ldg(numbers + row) : 0; }

  // Sets the vector at `column` to value(0), value(1) and so on.
  template <class Value>
  JK_DEVICE void write(void* out, int column, Value value) const {
    float values[kLength];
    repeat<kLength>([&](int i) { values[i] = value(i); });
    Stored<T, kLength>::from(values).store_global(static_cast<T*>(out) + origin + column);
  }
};

// Reads a thread's vectors one ahead, so that the first does not wait for the LSE.
template <class T, int kLength>
class Reader {
 public:
  JK_DEVICE Reader(const Share<T, kLength>& share, const void* out)
      : share_(share), row_(static_cast<const T*>(out) + share.origin) {
    fetch(share.first);
  }

  // The vector at `column`, the next of this thread's, or zeros in its place.
  JK_DEVICE Vector<float, kLength> take(int column, bool zeros = false) {
    Vector<float, kLength> values;
    (zeros ? Stored<T, kLength>{} : ahead_).to(values.values);
    fetch(column + share_.step);
    return values;
  }

 private:
  JK_DEVICE void fetch(int column) {
    if (column < share_.end) ahead_ = Stored<T, kLength>::load_global(row_ + column);
  }

  const Share<T, kLength>& share_;
  const T* row_;
  Stored<T, kLength> ahead_ = {};
};

// Each side's part of a row's softmax denominator, and the log of the whole.
struct Weights {
  float a = 0, b = 0;
  float lse = -kInfinity;
  bool a_is_empty, b_is_empty;

  JK_DEVICE Weights(float lse_a, float lse_b)
      : a_is_empty(lse_a == -kInfinity), b_is_empty(lse_b == -kInfinity) {
    if (a_is_empty && b_is_empty) return;
    const float peak = fmaxf(lse_a, lse_b);
    const float term_a = expf(lse_a - peak), term_b = expf(lse_b - peak);
    const float total = term_a + term_b, inverse = __frcp_rn(total);
    a = term_a * inverse, b = term_b * inverse;
    lse = peak + logf(total);
  }
};

template <class T, int kLength>
__global__ void __launch_bounds__(kThreads) merge_forward(Params params) {
  const Merge& merge = params.merge;
  const Share<T, kLength> share(params);
  Reader out_a(share, merge.a.out), out_b(share, merge.b.out);
  const Weights weights(share.read(merge.a.lse), share.read(merge.b.lse));
#pragma unroll 1
  for (int column = share.first; column < share.end; column += share.step) {
    const auto a = out_a.take(column, weights.a_is_empty);
    const auto b = out_b.take(column, weights.b_is_empty);
    share.write(params.merged.out, column,
                [&](int i) { return weights.a * a[i] + weights.b * b[i]; });
  }
  if (share.leads_row()) params.merged.lse[share.row] = weights.lse;
}

template <class T, int kLength>
__global__ void __launch_bounds__(kThreads) merge_backward(Params params) {
  const Merge& merge = params.merge;
  const Share<T, kLength> share(params);
  Reader out_a(share, merge.a.out), out_b(share, merge.b.out), out_grad(share, params.merged.out);
  const float lse_grad = params.merged.lse ? share.read(params.merged.lse) : 0;
  const Weights weights(share.read(merge.a.lse), share.read(merge.b.lse));

  // The gradient of moving weight from b to a.
  float shift_grad = 0;
#pragma unroll 1
  for (int column = share.first; column < share.end; column += share.step) {
    const auto a = out_a.take(column, weights.a_is_empty);
    const auto b = out_b.take(column, weights.b_is_empty);
    const auto grad = out_grad.take(column);
    repeat<kLength>([&](int i) { shift_grad += grad[i] * (a[i] - b[i]); });
    share.write(params.a_grad.out, column,
                [&](int i) { return weights.a_is_empty ? 0 : weights.a * grad[i]; });
    share.write(params.b_grad.out, column,
                [&](int i) { return weights.b_is_empty ? 0 : weights.b * grad[i]; });
  }
  for (int distance = 1; distance < 1 << params.log2_team_size; distance *= 2) {
    shift_grad += __shfl_xor_sync(kAllLanes, shift_grad, distance);
  }
  if (share.leads_row()) {
    params.a_grad.lse[share.row] =
        weights.a_is_empty ? 0 : weights.a * (lse_grad + weights.b * shift_grad);
    params.b_grad.lse[share.row] =
        weights.b_is_empty ? 0 : weights.b * (lse_grad - weights.a * shift_grad);
  }
}

template <class T, int kLength = 16 / sizeof(T)>
void launch_widest(Params params, bool is_backward, cudaStream_t stream) {
  if constexpr (kLength > 1) {
    if (params.merge.width % kLength != 0) {
      return launch_widest<T, kLength / 2>(params, is_backward, stream);
    }
  }
  // Rounding down keeps every lane busy, some of them twice.
  const unsigned vectors = std::min(params.merge.width / kLength, kWarpSize);
  params.log2_team_size = std::bit_width(vectors) - 1;
  const unsigned blocks = ceil_div(params.merge.rows, kThreads >> params.log2_team_size);
  launch(is_backward ? merge_backward<T, kLength> : merge_forward<T, kLength>, {blocks, kThreads},
         stream, params);
}

void launch_pass(const Params& params, bool is_backward, cudaStream_t stream) {
  with_floating_type<4>(params.merge.type,
                        [&]<class T>() { launch_widest<T>(params, is_backward, stream); });
}

}  // namespace

void launch_merge_forward(const Merge& merge, Attended merged, cudaStream_t stream) {
  launch_pass({merge, merged}, /*is_backward=*/false, stream);
}

void launch_merge_backward(const Merge& merge, Attended merged_grad, Attended a_grad,
                           Attended b_grad, cudaStream_t stream) {
  launch_pass({merge, merged_grad, a_grad, b_grad}, /*is_backward=*/true, stream);
}

}  // namespace jaxkern::attention

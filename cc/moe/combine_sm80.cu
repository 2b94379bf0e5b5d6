// Each thread sums eight columns of one token's rows, so no atomic decides the order.
#include "common/runtime.h"
#include "common/vector.cuh"
#include "moe/moe.h"

namespace jaxkern::moe {
namespace {

constexpr int kThreads = 128, kLength = 8;
constexpr int kBatch = 4;  // Rows that a thread has in flight.

template <class T>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ Combine params) {
  using Run = Stored<T, kLength>;
  const int runs = params.width / kLength;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, token = index / runs;
  if (token >= params.tokens) return;
  const int column = (index - token * runs) * kLength;

  auto sums = Vector<float, kLength>::all(0);
  for (int first = 0; first < params.choices; first += kBatch) {
    Run rows[kBatch] = {};
    float weights[kBatch] = {};
    repeat<kBatch>([&](int i) {
      if (first + i >= params.choices) return;
      const int64_t assignment = token * params.choices + first + i;
      weights[i] = params.weights ? __ldg(params.weights + assignment) : 1;
      if (__ldg(params.experts + assignment) < 0) return;
      rows[i] = Run::load_global(static_cast<const T*>(params.rows.data) +
                                 assignment * params.width + column);
    });
    repeat<kBatch>([&](int i) {
      float values[kLength];
      rows[i].to(values);
      repeat<kLength>([&](int j) { sums[j] = fmaf(weights[i], values[j], sums[j]); });
    });
  }
  Run::from(sums.values).store_global(static_cast<T*>(params.out.data) + index * kLength);
}

}  // namespace

void launch_combine(const Combine& params, cudaStream_t stream) {
  const unsigned blocks = ceil_div(int64_t{params.tokens} * (params.width / kLength), kThreads);
  with_floating_type<4>(params.out.type,
                        [&]<class T>() { launch(combine<T>, {blocks, kThreads}, stream, params); });
}

}  // namespace jaxkern::moe

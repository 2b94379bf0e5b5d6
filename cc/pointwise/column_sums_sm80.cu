#include <algorithm>

#include "common/warp.cuh"
#include "pointwise/access.cuh"
#include "pointwise/column_sums.h"

namespace jaxkern::pointwise {
namespace {

constexpr int kThreads = 256;

struct Pass {
  const float* source;  // [matrices, rows, width]
  Array target;         // [matrices, chunks, width]
  int64_t rows, chunks, target_size;
  int width;
  int across;  // Sums of a block. The threads of one take turns at its rows.
};

__global__ void __launch_bounds__(kThreads) sum_columns(Pass pass) {
  __shared__ float shares[kThreads];
  const int down = threadIdx.x / pass.across, depth = kThreads / pass.across;
  const int64_t index = int64_t{blockIdx.x} * pass.across + threadIdx.x % pass.across;
  const int64_t chunk = index / pass.width, matrix = chunk / pass.chunks;
  const int64_t first_row = (chunk - matrix * pass.chunks) * kRowsPerPass;
  const int count =
      index < pass.target_size ? min(pass.rows - first_row, int64_t{kRowsPerPass}) : 0;
  const float* column = pass.source + index + (matrix * pass.rows + first_row - chunk) * pass.width;

  float sum = 0;
  constexpr int kAtOnce = 16;
  for (int row = down; row < count; row += kAtOnce * depth) {
    Floats<kAtOnce> terms;
    repeat<kAtOnce>([&](int i) {
      terms[i] = row + i * depth < count ? column[int64_t{row + i * depth} * pass.width] : 0;
    });
    sum += terms.sum();
  }
  shares[threadIdx.x] = sum;
  __syncthreads();
  if (down > 0 || count == 0) return;
  for (int other = 1; other < depth; ++other) sum += shares[threadIdx.x + other * pass.across];
  store_float(advanced(pass.target, index), 0, sum);
}

}  // namespace

void launch_column_sums(Sums sums, int64_t matrices, int64_t rows, int width, cudaStream_t stream) {
  float* source = sums.workspace;
  do {
    const int64_t chunks = ceil_div(rows, kRowsPerPass), size = matrices * chunks * width;
    float* next = source + matrices * rows * width;
    const Array target = chunks > 1 ? Array{next, ElementType::kFloat32} : sums.totals;
    const int across = rows > 16 ? kWarpSize : kThreads;
    jaxkern::launch(sum_columns, {unsigned(ceil_div(size, across)), kThreads}, stream,
                    Pass{source, target, rows, chunks, size, width, across});
    source = next, rows = chunks;
  } while (rows > 1);
}

}  // namespace jaxkern::pointwise

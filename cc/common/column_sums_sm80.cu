#include <algorithm>
#include <bit>

#include "common/column_sums.h"
#include "common/vector.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 512;
constexpr int kAtOnce = 16;  // Partial sums that a thread has in flight.

// `sums.totals` are [matrices, chunks, width].
struct Pass {
  ColumnSums sums;
  unsigned chunks;
  int columns_per_block;  // The block's other threads divide the rows among them.
};

// The grid's blocks are [weight, matrix, chunk, columns]. Double keeps the long sum from adding
// error.
template <class Real>
__global__ void __launch_bounds__(kThreads) sum_columns(const __grid_constant__ Pass pass) {
  __shared__ double of_threads[kThreads];
  const auto& [sums, chunks, columns] = pass;
  const unsigned blocks_per_weight = gridDim.x / sums.weights;
  const unsigned weight = blockIdx.x / blocks_per_weight, block = blockIdx.x % blocks_per_weight;
  const Array totals = sums.totals[weight];
  if (!totals) return;
  const int width = sums.width, blocks_per_row = ceil_div(width, columns);
  const unsigned chunk = block / blocks_per_row;
  const int column = block % blocks_per_row * columns + threadIdx.x % columns;
  const int64_t first_row = int64_t{chunk % chunks} * sums.kRowsPerPass;
  const int rows = min(sums.rows - first_row, int64_t{sums.kRowsPerPass});
  const Real* partials =
      static_cast<const Real*>(sums.partials.data) + min(column, width - 1) +
      ((weight * sums.matrices + chunk / chunks) * sums.rows + first_row) * width;

  double total = 0;
  const int parts = kThreads / columns;
  for (int first = threadIdx.x / columns; first < rows; first += kAtOnce * parts) {
    Real loaded[kAtOnce];
    repeat<kAtOnce>([&](int i) {
      const int row = first + i * parts;
      loaded[i] = row < rows ? partials[int64_t{row} * width] : 0;
    });
    repeat<kAtOnce>([&](int i) { total += loaded[i]; });
  }
  for (int half = kThreads / 2; half >= columns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) of_threads[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) total += of_threads[threadIdx.x + half];
  }
  if (threadIdx.x >= columns || column >= width) return;
  with_floating_type<sizeof(Real)>(totals.type, [&]<class T>() {
    static_cast<T*>(totals.data)[int64_t{chunk} * width + column] = T(Real(total));
  });
}

void launch_pass(const ColumnSums& sums, cudaStream_t stream) {
  const unsigned chunks = ceil_div(sums.rows, sums.kRowsPerPass);
  const int rows = std::min<int64_t>(sums.rows, sums.kRowsPerPass);
  const int columns = kThreads / std::bit_ceil<unsigned>(ceil_div(rows, kAtOnce));
  const unsigned blocks = sums.weights * sums.matrices * chunks * ceil_div(sums.width, columns);
  const bool is_double = sums.partials.type == ElementType::kFloat64;
  launch(is_double ? sum_columns<double> : sum_columns<float>, {blocks, kThreads}, stream,
         {sums, chunks, columns});
}

}  // namespace

void launch_column_sums(ColumnSums sums, cudaStream_t stream) {
  while (sums.rows > sums.kRowsPerPass) {
    const int64_t chunks = ceil_div(sums.rows, sums.kRowsPerPass);
    const int64_t row_bytes = int64_t{sums.width} * size_of(sums.partials.type);
    char* scratch = static_cast<char*>(sums.partials.data) +
                    sums.weights * sums.matrices * sums.rows * row_bytes;
    ColumnSums pass = sums;
    for (int weight = 0; weight < sums.weights; ++weight) {
      if (!sums.totals[weight]) continue;
      pass.totals[weight] = {scratch + weight * sums.matrices * chunks * row_bytes,
                             sums.partials.type};
    }
    launch_pass(pass, stream);
    sums.partials.data = scratch, sums.rows = chunks;
  }
  launch_pass(sums, stream);
}

}  // namespace jaxkern

// Both conversions give a thread a vector of adjacent columns, and some rows of it.
#include <algorithm>
#include <cfloat>
#include <climits>

#include "common/vector.cuh"
#include "common/warp.cuh"
#include "quantization/quantization.h"

namespace jaxkern::quantization {
namespace {

constexpr int kThreads = 256;
constexpr float kLargestValue = 127;

// Quantizing: a block takes one group, in a strip that is this many vectors wide.
constexpr int kStripVectors = 16, kStripRows = kThreads / kStripVectors;
// Dequantizing: a warp takes this many rows, all of which it loads at once.
constexpr int kWarpRows = 8, kBandRows = kThreads / kWarpSize * kWarpRows;

struct Params {
  Conversion conversion;
  int strips, bands;  // Blocks across and down one matrix.
  int64_t first_block;
};

struct Place {
  int64_t matrix;
  int band, strip;

  explicit JK_DEVICE Place(const Params& params) {
    const int64_t block = params.first_block + blockIdx.x, row_of_blocks = block / params.strips;
    strip = block - row_of_blocks * params.strips;
    matrix = row_of_blocks / params.bands;
    band = row_of_blocks - matrix * params.bands;
  }
};

// Unlike fmaxf, the order of the bits keeps a NaN.
JK_DEVICE uint32_t magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffffu; }

JK_DEVICE float scale_for(uint32_t peak_bits) {
  const float scale = __uint_as_float(peak_bits) / kLargestValue;
  return scale < FLT_MIN ? 0 : scale;
}

JK_DEVICE int8_t value_for(float x, float scale) {
  return scale > 0 && scale < kInfinity ? __float2int_rn(x / scale) : 0;
}

// Reads the group twice, the second time from the cache.
template <class T, int kLength>
__global__ void __launch_bounds__(kThreads) quantize(Params params) {
  __shared__ uint32_t peaks[kLength][kStripVectors];
  const Conversion& job = params.conversion;
  const WeightShape& shape = job.shape;
  const Place place(params);
  const int vector = threadIdx.x % kStripVectors, own_row = threadIdx.x / kStripVectors;
  const int column = (place.strip * kStripVectors + vector) * kLength;
  const int first_row = place.band * shape.group_size;
  const int end_row = column < shape.columns ? min(first_row + shape.group_size, shape.rows) : 0;

  const auto for_each_row = [&](auto visit) {
#pragma unroll 2
    for (int row = first_row + own_row; row < end_row; row += kStripRows) {
      const int64_t index = (place.matrix * shape.rows + row) * shape.columns + column;
      float numbers[kLength];
      Stored<T, kLength>::load_global(static_cast<const T*>(job.weight.data) + index).to(numbers);
      visit(index, numbers);
    }
  };

  if (own_row == 0) repeat<kLength>([&](int i) { peaks[i][vector] = 0; });
  __syncthreads();
  auto own_peaks = Vector<uint32_t, kLength>::all(0);
  for_each_row([&](int64_t, const float* numbers) {
    repeat<kLength>([&](int i) { own_peaks[i] = max(own_peaks[i], magnitude_bits(numbers[i])); });
  });
  repeat<kLength>([&](int i) { atomicMax(&peaks[i][vector], own_peaks[i]); });
  __syncthreads();

  float scales[kLength];
  repeat<kLength>([&](int i) { scales[i] = scale_for(peaks[i][vector]); });
  if (own_row == 0 && column < shape.columns) {
    const int64_t group = place.matrix * params.bands + place.band;
    Stored<float, kLength>::from(scales).store_global(job.scales + group * shape.columns + column);
  }
  for_each_row([&](int64_t index, const float* numbers) {
    Vector<int8_t, kLength> values;
    repeat<kLength>([&](int i) { values[i] = value_for(numbers[i], scales[i]); });
    *reinterpret_cast<decltype(values)*>(job.values + index) = values;
  });
}

template <class T, int kLength>
__global__ void __launch_bounds__(kThreads) dequantize(Params params) {
  // One word, which the compiler would take apart as it loads it if it saw the bytes.
  using Values = std::conditional_t<kLength == 8, uint64_t,
                                    std::conditional_t<kLength == 4, uint32_t, uint8_t>>;
  const Conversion& job = params.conversion;
  const WeightShape& shape = job.shape;
  const Place place(params);
  const int column = (place.strip * kWarpSize + lane_index()) * kLength;
  const int first_row = place.band * kBandRows + threadIdx.x / kWarpSize * kWarpRows;
  const int rows = shape.rows - first_row;
  if (column >= shape.columns || rows <= 0) return;

  const int64_t origin = (place.matrix * shape.rows + first_row) * shape.columns + column;
  Values values[kWarpRows];
  repeat<kWarpRows>([&](int row) {
    const int8_t* source = job.values + origin + int64_t{row} * shape.columns;
    values[row] = row < rows ? __ldg(reinterpret_cast<const Values*>(source)) : 0;
  });

  const int group = first_row / shape.group_size;
  const float* scale_row = job.scales + (place.matrix * shape.groups() + group) * shape.columns;
  auto scales = Stored<float, kLength>::load_global(scale_row + column);
  int group_end = (group + 1) * shape.group_size - first_row;
  repeat<kWarpRows>([&](int row) {
    if (row >= rows) return;
    if (row == group_end) {
      group_end += shape.group_size, scale_row += shape.columns;
      scales = Stored<float, kLength>::load_global(scale_row + column);
    }
    float numbers[kLength];
    repeat<kLength>([&](int i) { numbers[i] = int8_t(values[row] >> 8 * i) * scales.words[i]; });
    T* target = static_cast<T*>(job.weight.data) + origin + int64_t{row} * shape.columns;
    Stored<T, kLength>::from(numbers).store_global(target);
  });
}

// Calls run<T, kLength>() with vectors of 16 bytes if they divide the rows, else of one element.
template <class Run>
void with_vectors(const Conversion& conversion, Run run) {
  with_floating_type<4>(conversion.weight.type, [&]<class T>() {
    constexpr int kWidest = 16 / sizeof(T);
    if (conversion.shape.columns % kWidest == 0) return run.template operator()<T, kWidest>();
    run.template operator()<T, 1>();
  });
}

void launch_blocks(void (*kernel)(Params), Params params, cudaStream_t stream) {
  const int64_t blocks = params.conversion.matrices * params.bands * params.strips;
  for (; params.first_block < blocks; params.first_block += INT_MAX) {
    const unsigned count = std::min<int64_t>(blocks - params.first_block, INT_MAX);
    launch(kernel, {count, kThreads}, stream, params);
  }
}

}  // namespace

void launch_quantize(const Conversion& conversion, cudaStream_t stream) {
  const WeightShape& shape = conversion.shape;
  with_vectors(conversion, [&]<class T, int kLength>() {
    const int strips = ceil_div(shape.columns, kStripVectors * kLength);
    launch_blocks(quantize<T, kLength>, {conversion, strips, shape.groups()}, stream);
  });
}

void launch_dequantize(const Conversion& conversion, cudaStream_t stream) {
  const WeightShape& shape = conversion.shape;
  with_vectors(conversion, [&]<class T, int kLength>() {
    const int strips = ceil_div(shape.columns, kWarpSize * kLength);
    const int bands = ceil_div(shape.rows, kBandRows);
    launch_blocks(dequantize<T, kLength>, {conversion, strips, bands}, stream);
  });
}

}  // namespace jaxkern::quantization

// Both conversions give a thread a vector of adjacent columns, and some rows of it.
#include <algorithm>
#include <cfloat>
#include <climits>

#include "common/fp8.cuh"
#include "common/require.h"
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "quantization/quantization.h"

namespace jaxkern::quantization {
namespace {

constexpr int kThreads = 256;
constexpr float kLargestValue = 127;

// Quantizing: a block takes one group, in a strip that is this many vectors wide.
constexpr int kStripVectors = 16, kStripRows = kThreads / kStripVectors;
// Dequantizing 8 bits: a warp takes this many rows, all of which it loads at once.
constexpr int kWarpRows = 8, kBandRows = kThreads / kWarpSize * kWarpRows;
// Dequantizing 4 bits: a block takes one run, and a thread one word of each of its columns.
constexpr int kRunVectors = kThreads / kRunWords;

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

template <class T>
JK_DEVICE T* floats_of(const Conversion& job, const Place& place) {
  return static_cast<T*>(job.weight.data) + place.matrix * job.shape.rows * job.shape.columns;
}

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
__global__ void __launch_bounds__(kThreads, 4) quantize(Params params) {
  __shared__ uint32_t peaks[kLength][kStripVectors];
  const Conversion& job = params.conversion;
  const WeightShape& shape = job.shape;
  const Place place(params);
  const int vector = threadIdx.x % kStripVectors, own_row = threadIdx.x / kStripVectors;
  const int column = (place.strip * kStripVectors + vector) * kLength;
  const int first_row = place.band * shape.group_size;
  const int end_row = column < shape.columns ? min(first_row + shape.group_size, shape.rows) : 0;
  const T* weight = floats_of<T>(job, place);

  const auto for_each_row = [&](auto visit) {
#pragma unroll 2
    for (int row = first_row + own_row; row < end_row; row += kStripRows) {
      const int64_t index = int64_t{row} * shape.columns + column;
      float numbers[kLength];
      Stored<T, kLength>::load_global(weight + index).to(numbers);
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
    const int64_t index = int64_t{place.band} * shape.columns + column;
    Stored<float, kLength>::from(scales).store_global(job.leaves.scales.of<float>(place.matrix) +
                                                      index);
  }
  for_each_row([&](int64_t index, const float* numbers) {
    Vector<int8_t, kLength> values;
    repeat<kLength>([&](int i) { values[i] = value_for(numbers[i], scales[i]); });
    *reinterpret_cast<decltype(values)*>(job.leaves.values.of(place.matrix) + index) = values;
  });
}

// What a code stands for before it is scaled, and before int4's zero point is subtracted.
template <Format kFormat>
JK_DEVICE float level_of(uint32_t code) {
  if constexpr (kFormat == Format::kInt8) return int8_t(code);
  if constexpr (kFormat == Format::kFp8) return unpack_pair<float16>(widen_float8_pair(code)).x;
  if constexpr (kFormat == Format::kInt4) return code & 15;
  return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f;
}

template <Format kFormat, class T, int kLength>
__global__ void __launch_bounds__(kThreads) dequantize_bytes(Params params) {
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

  const int64_t origin = int64_t{first_row} * shape.columns + column;
  Values values[kWarpRows];
  repeat<kWarpRows>([&](int row) {
    const char* source = job.leaves.values.of(place.matrix) + origin + int64_t{row} * shape.columns;
    values[row] = row < rows ? __ldg(reinterpret_cast<const Values*>(source)) : 0;
  });

  const int group = first_row / shape.group_size;
  const float* scale_row =
      job.leaves.scales.of<float>(place.matrix) + int64_t{group} * shape.columns;
  auto scales = Stored<float, kLength>::load_global(scale_row + column);
  int group_end = (group + 1) * shape.group_size - first_row;
  repeat<kWarpRows>([&](int row) {
    if (row >= rows) return;
    if (row == group_end) {
      group_end += shape.group_size, scale_row += shape.columns;
      scales = Stored<float, kLength>::load_global(scale_row + column);
    }
    float numbers[kLength];
    repeat<kLength>(
        [&](int i) { numbers[i] = level_of<kFormat>(values[row] >> 8 * i) * scales.words[i]; });
    T* target = floats_of<T>(job, place) + origin + int64_t{row} * shape.columns;
    Stored<T, kLength>::from(numbers).store_global(target);
  });
}

template <Format kFormat, class T, int kLength>
__global__ void __launch_bounds__(kThreads) dequantize_runs(Params params) {
  const Conversion& job = params.conversion;
  const WeightShape& shape = job.shape;
  const Place place(params);
  const int column = (place.strip * kRunVectors + threadIdx.x / kRunWords) * kLength;
  const int word = threadIdx.x % kRunWords, first_row = place.band * kRunRows;
  if (column >= shape.columns) return;

  const auto* source = reinterpret_cast<const uint32_t*>(
      job.leaves.values.of(place.matrix) + code_offset(kFormat, shape.columns, first_row, column));
  uint32_t words[kLength];
  repeat<kLength>([&](int i) { words[i] = __ldg(source + i * kRunWords + word); });

  float scales[kLength], zero_points[kLength] = {};
  const auto load_group = [&](int group) {
    const int64_t index = int64_t{group} * shape.columns + column;
    if constexpr (kFormat == Format::kMxfp4) {
      const uint8_t* exponents = job.leaves.scales.of<uint8_t>(place.matrix) + index;
      repeat<kLength>([&](int i) { scales[i] = e8m0_scale(__ldg(exponents + i)); });
    } else {
      const uint8_t* codes = job.leaves.zero_points.of<uint8_t>(place.matrix) + index;
      repeat<kLength>([&](int i) { zero_points[i] = level_of<kFormat>(__ldg(codes + i)); });
      with_floating_type<4>(shape.scale_type, [&]<class Scale>() {
        Stored<Scale, kLength>::load_global(job.leaves.scales.of<Scale>(place.matrix) + index)
            .to(scales);
      });
    }
  };

  int group_end = 0;
  JK_NO_UNROLL
  for (int code = 0; code < kRunRows / kRunWords; ++code) {
    const int row = first_row + code / 2 * 8 + 2 * word + code % 2;
    if (row >= shape.rows) return;
    if (row >= group_end) {
      const int group = row / shape.group_size;
      load_group(group);
      group_end = (group + 1) * shape.group_size;
    }
    const int shift = code / 2 * 4 + code % 2 * 16;
    float numbers[kLength];
    repeat<kLength>([&](int i) {
      numbers[i] = (level_of<kFormat>(words[i] >> shift) - zero_points[i]) * scales[i];
    });
    T* target = floats_of<T>(job, place) + int64_t{row} * shape.columns + column;
    Stored<T, kLength>::from(numbers).store_global(target);
  }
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

template <Format kFormat>
void dequantize(const Conversion& conversion, cudaStream_t stream) {
  const WeightShape& shape = conversion.shape;
  with_vectors(conversion, [&]<class T, int kLength>() {
    const auto run = [&](void (*kernel)(Params), int vectors, int rows) {
      const int strips = ceil_div(shape.columns, vectors * kLength);
      launch_blocks(kernel, {conversion, strips, ceil_div(shape.rows, rows)}, stream);
    };
    if constexpr (is_packed(kFormat)) {
      run(dequantize_runs<kFormat, T, kLength>, kRunVectors, kRunRows);
    } else {
      run(dequantize_bytes<kFormat, T, kLength>, kWarpSize, kBandRows);
    }
  });
}

}  // namespace

void launch_quantize(const Conversion& conversion, cudaStream_t stream) {
  const WeightShape& shape = conversion.shape;
  require(shape.format == Format::kInt8, "values must be int8");
  with_vectors(conversion, [&]<class T, int kLength>() {
    const int strips = ceil_div(shape.columns, kStripVectors * kLength);
    launch_blocks(quantize<T, kLength>, {conversion, strips, shape.groups()}, stream);
  });
}

void launch_dequantize(const Conversion& conversion, cudaStream_t stream) {
  with_format(conversion.shape.format,
              [&]<Format kFormat>() { dequantize<kFormat>(conversion, stream); });
}

}  // namespace jaxkern::quantization

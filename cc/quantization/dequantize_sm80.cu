// From codes to floats.
#include "common/warp.cuh"
#include "quantization/conversion.cuh"

namespace jaxkern::quantization {
namespace {

// For codes of 8 bits a warp takes this many rows, all of which it loads at once.
constexpr int kWarpRows = 8, kBandRows = kThreads / kWarpSize * kWarpRows;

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
  const Place place(params);
  const int column = (place.strip * kRunVectors + threadIdx.x / kRunWords) * kLength;
  if (column >= job.shape.columns) return;

  uint32_t words[kLength];
  repeat<kLength>([&](int i) { words[i] = __ldg(words_of(job, place, column) + i * kRunWords); });
  for_each_code<kFormat, T, kLength>(job, place, column, [&](T* row, int shift, const auto& group) {
    float numbers[kLength];
    repeat<kLength>([&](int i) {
      numbers[i] = (level_of<kFormat>(words[i] >> shift) - group.zero_points[i]) * group.scales[i];
    });
    Stored<T, kLength>::from(numbers).store_global(row);
  });
}

}  // namespace

void launch_dequantize(const Conversion& job, cudaStream_t stream) {
  with_vectors(job, [&]<Format kFormat, class T, int kLength>() {
    if constexpr (is_packed(kFormat)) {
      launch_tiles(dequantize_runs<kFormat, T, kLength>, job, kRunRows, kRunVectors * kLength,
                   stream);
    } else {
      launch_tiles(dequantize_bytes<kFormat, T, kLength>, job, kBandRows, kWarpSize * kLength,
                   stream);
    }
  });
}

}  // namespace jaxkern::quantization

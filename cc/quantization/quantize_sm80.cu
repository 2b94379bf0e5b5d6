// From floats to codes, with the bits that the reference gives.
#include <cfloat>

#include "common/require.h"
#include "quantization/conversion.cuh"

namespace jaxkern::quantization {
namespace {

// A block takes one group, in a strip that is this many vectors wide. For fp8 they share a scale.
template <Format kFormat, int kLength>
constexpr int kStripVectors = kFormat == Format::kFp8 ? 128 / kLength : 16;

template <class T>
using Int4Scale = std::conditional_t<sizeof(T) == 2, bfloat16, float>;

// Unlike fmaxf, the order of the bits keeps a NaN.
JK_DEVICE uint32_t magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffffu; }

JK_DEVICE bool is_finite(uint32_t magnitude) { return magnitude < 0x7f800000u; }

// The scale of which that many make up the span.
JK_DEVICE float step_of(float span, float count) {
  const float scale = span / count;
  return scale < FLT_MIN ? 0 : scale;
}

JK_DEVICE float in_steps(float x, float scale) {
  return scale > 0 && scale < kInfinity ? x / scale : 0;
}

// The nearest, or the next towards 0 where that would dequantize to an infinity.
template <class T>
JK_DEVICE int whole_steps(float x, float scale) {
  const float steps = rintf(in_steps(x, scale));
  return isinf(float(T(steps * scale))) ? steps - copysignf(1, steps) : steps;
}

// From the largest magnitudes above and below zero.
template <class T>
JK_DEVICE float int4_scale(uint32_t above, uint32_t below) {
  if (!is_finite(max(above, below))) return NAN;
  // The whole span could overflow.
  const float scale = step_of(__uint_as_float(above) / 2 + __uint_as_float(below) / 2, 15 / 2.f);
  // Upwards, so that 15 steps still cover it.
  return sizeof(T) == 2 ? __uint_as_float(__float_as_uint(scale) + 0xffff & 0xffff0000u) : scale;
}

// Puts the peak in [3.5, 7), as long as T holds a 6 at that scale.
template <class T>
JK_DEVICE uint8_t e8m0_exponent(uint32_t peak) {
  constexpr int kHighest = std::is_same_v<T, float16> ? 140 : 252;
  return is_finite(peak) ? std::clamp(int(peak + (1 << 21) >> 23) - 2, 0, kHighest) : 255;
}

template <Format kFormat, class T>
JK_DEVICE uint32_t code_of(float x, float scale, int zero_point = 0) {
  if constexpr (kFormat == Format::kMxfp4) {
    if (isnan(scale)) return 0;
    // The magnitudes lie 0.5 apart up to 2, then 1 apart up to 4, and then 2.
    const float size = fabsf(x) / scale;
    const float index = size < 2   ? rintf(2 * size)
                        : size < 4 ? rintf(size) + 2
                                   : rintf(size / 2) + 4;
    return min(int(index), 7) + 8 * (x < 0);
  } else if constexpr (kFormat == Format::kInt4) {
    return std::clamp(whole_steps<T>(x, scale) + zero_point, 0, 15);
  } else if constexpr (kFormat == Format::kFp8) {
    return float8(in_steps(x, scale)).__x;
  } else {
    return whole_steps<T>(x, scale);
  }
}

// Writes a group's scales. Codes of 8 bits follow at once, from a second read that hits the cache.
template <Format kFormat, class T, int kLength>
__global__ void __launch_bounds__(kThreads, 4) quantize_groups(Params params) {
  constexpr int kVectors = kStripVectors<kFormat, kLength>,
                kSides = kFormat == Format::kInt4 ? 2 : 1;
  __shared__ uint32_t peaks[kSides][kLength][kVectors];
  const Conversion& job = params.conversion;
  const WeightShape& shape = job.shape;
  const Place place(params);
  const int vector = threadIdx.x % kVectors, own_row = threadIdx.x / kVectors;
  const int column = (place.strip * kVectors + vector) * kLength;
  const int first_row = place.band * shape.group_size;
  const int end_row = column < shape.columns ? min(first_row + shape.group_size, shape.rows) : 0;
  const T* weight = floats_of<T>(job, place);

  const auto for_each_row = [&](auto visit) {
#pragma unroll 2
    for (int row = first_row + own_row; row < end_row; row += kThreads / kVectors) {
      const int64_t index = int64_t{row} * shape.columns + column;
      float numbers[kLength];
      Stored<T, kLength>::load_global(weight + index).to(numbers);
      visit(index, numbers);
    }
  };
  const auto peak = [&](int i, int side = 0) -> uint32_t& {
    return kFormat == Format::kFp8 ? peaks[0][0][0] : peaks[side][i][vector];
  };

  if (own_row == 0)
    repeat<kSides * kLength>([&](int i) { peaks[i % kSides][i / kSides][vector] = 0; });
  __syncthreads();
  uint32_t own_peaks[kSides][kLength] = {};
  for_each_row([&](int64_t, const float* numbers) {
    repeat<kSides * kLength>([&](int index) {
      const int side = index % kSides, i = index / kSides;
      if (kSides == 2 && (numbers[i] < 0) != side) return;
      own_peaks[side][i] = max(own_peaks[side][i], magnitude_bits(numbers[i]));
    });
  });
  repeat<kSides * kLength>(
      [&](int i) { atomicMax(&peak(i / kSides, i % kSides), own_peaks[i % kSides][i / kSides]); });
  __syncthreads();

  const bool writes_scales = own_row == 0 && column < shape.columns;
  const int64_t first = int64_t{place.band} * shape.columns + column;
  const Leaves& leaves = job.leaves;
  if constexpr (kFormat == Format::kMxfp4) {
    if (!writes_scales) return;
    repeat<kLength>([&](int i) {
      leaves.scales.of<uint8_t>(place.matrix)[first + i] = e8m0_exponent<T>(peak(i));
    });
  } else if constexpr (kFormat == Format::kInt4) {
    if (!writes_scales) return;
    repeat<kLength>([&](int i) {
      const float scale = int4_scale<T>(peak(i, 0), peak(i, 1));
      leaves.scales.of<Int4Scale<T>>(place.matrix)[first + i] = Int4Scale<T>(scale);
      leaves.zero_points.of(place.matrix)[first + i] =
          code_of<kFormat, T>(__uint_as_float(peak(i, 1)), scale);
    });
  } else {
    float scales[kLength];
    repeat<kLength>([&](int i) {
      scales[i] = step_of(__uint_as_float(peak(i)), kFormat == Format::kFp8 ? 448 : 127);
    });
    if (writes_scales) {
      Stored<float, kLength>::from(scales).store_global(leaves.scales.of<float>(place.matrix) +
                                                        first);
    }
    for_each_row([&](int64_t index, const float* numbers) {
      Vector<uint8_t, kLength> codes;
      repeat<kLength>([&](int i) { codes[i] = code_of<kFormat, T>(numbers[i], scales[i]); });
      *reinterpret_cast<decltype(codes)*>(leaves.values.of(place.matrix) + index) = codes;
    });
  }
}

// A word may hold rows of several groups, so packed codes wait for all scales.
template <Format kFormat, class T, int kLength>
__global__ void __launch_bounds__(kThreads, 4) pack_runs(Params params) {
  const Conversion& job = params.conversion;
  const Place place(params);
  const int column = (place.strip * kRunVectors + threadIdx.x / kRunWords) * kLength;
  if (column >= job.shape.columns) return;

  uint32_t words[kLength] = {};
  for_each_code<kFormat, T, kLength>(job, place, column, [&](T* row, int shift, const auto& group) {
    float numbers[kLength];
    Stored<T, kLength>::load_global(row).to(numbers);
    repeat<kLength>([&](int i) {
      words[i] |= code_of<kFormat, T>(numbers[i], group.scales[i], group.zero_points[i]) << shift;
    });
  });
  repeat<kLength>([&](int i) { words_of(job, place, column)[i * kRunWords] = words[i]; });
}

}  // namespace

void launch_quantize(const Conversion& job, cudaStream_t stream) {
  const ElementType int4_scales =
      size_of(job.weight.type) == 2 ? ElementType::kBfloat16 : ElementType::kFloat32;
  require(job.shape.format != Format::kInt4 || job.shape.scale_type == int4_scales,
          "scales must be bfloat16 for a weight of 16 bits, and else float32");
  with_vectors(job, [&]<Format kFormat, class T, int kLength>() {
    launch_tiles(quantize_groups<kFormat, T, kLength>, job, job.shape.group_size,
                 kStripVectors<kFormat, kLength> * kLength, stream);
    if constexpr (is_packed(kFormat)) {
      launch_tiles(pack_runs<kFormat, T, kLength>, job, kRunRows, kRunVectors * kLength, stream);
    }
  });
}

}  // namespace jaxkern::quantization

// Both conversions give a thread a vector of adjacent columns, and some rows of it.
#pragma once

#include <algorithm>
#include <climits>

#include "common/fp8.cuh"
#include "common/vector.cuh"
#include "quantization/quantization.h"

namespace jaxkern::quantization {

inline constexpr int kThreads = 256;
// For packed codes a block takes one run, and a thread one word of each of its columns.
inline constexpr int kRunVectors = kThreads / kRunWords;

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

// The words of a run's columns from `column` on.
JK_DEVICE uint32_t* words_of(const Conversion& job, const Place& place, int column) {
  const int64_t offset =
      code_offset(Format::kInt4, job.shape.columns, place.band * kRunRows, column);
  return reinterpret_cast<uint32_t*>(job.leaves.values.of(place.matrix) + offset) +
         threadIdx.x % kRunWords;
}

// One group of some columns of packed codes.
template <Format kFormat, int kLength>
struct GroupScales {
  float scales[kLength], zero_points[kLength] = {};

  JK_DEVICE void load(const Conversion& job, int64_t matrix, int64_t index) {
    if constexpr (kFormat == Format::kMxfp4) {
      const uint8_t* exponents = job.leaves.scales.of<uint8_t>(matrix) + index;
      repeat<kLength>([&](int i) { scales[i] = e8m0_scale(__ldg(exponents + i)); });
    } else {
      const uint8_t* codes = job.leaves.zero_points.of<uint8_t>(matrix) + index;
      repeat<kLength>([&](int i) { zero_points[i] = __ldg(codes + i) & 15; });
      with_floating_type<4>(job.shape.scale_type, [&]<class Scale>() {
        Stored<Scale, kLength>::load_global(job.leaves.scales.of<Scale>(matrix) + index).to(scales);
      });
    }
  }
};

// Calls visit(the row's floats, its code's shift, its group) for the rows in this thread's words.
template <Format kFormat, class T, int kLength, class Visit>
JK_DEVICE void for_each_code(const Conversion& job, const Place& place, int column, Visit visit) {
  const WeightShape& shape = job.shape;
  GroupScales<kFormat, kLength> group;
  int group_end = 0;
  JK_NO_UNROLL
  for (int code = 0; code < kRunRows / kRunWords; ++code) {
    const int row = place.band * kRunRows + code / 2 * 8 + threadIdx.x % kRunWords * 2 + code % 2;
    if (row >= shape.rows) return;
    if (row >= group_end) {
      const int index = row / shape.group_size;
      group.load(job, place.matrix, int64_t{index} * shape.columns + column);
      group_end = (index + 1) * shape.group_size;
    }
    visit(floats_of<T>(job, place) + int64_t{row} * shape.columns + column,
          code / 2 * 4 + code % 2 * 16, group);
  }
}

// Calls run<format, T, kLength>(), with vectors of 16 bytes if they divide the rows, and else of
// one element.
template <class Run>
void with_vectors(const Conversion& conversion, Run run) {
  with_format(conversion.shape.format, [&]<Format kFormat>() {
    with_floating_type<4>(conversion.weight.type, [&]<class T>() {
      constexpr int kWidest = 16 / sizeof(T);
      if (conversion.shape.columns % kWidest == 0)
        return run.template operator()<kFormat, T, kWidest>();
      run.template operator()<kFormat, T, 1>();
    });
  });
}

// One block for each tile of that many rows and columns.
inline void launch_tiles(void (*kernel)(Params), const Conversion& conversion, int rows,
                         int columns, cudaStream_t stream) {
  Params params = {conversion, ceil_div(conversion.shape.columns, columns),
                   ceil_div(conversion.shape.rows, rows)};
  const int64_t blocks = params.conversion.matrices * params.bands * params.strips;
  for (; params.first_block < blocks; params.first_block += INT_MAX) {
    const unsigned count = std::min<int64_t>(blocks - params.first_block, INT_MAX);
    launch(kernel, {count, kThreads}, stream, params);
  }
}

}  // namespace jaxkern::quantization

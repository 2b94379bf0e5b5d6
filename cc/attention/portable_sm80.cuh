// What the portable kernels have in common.
#pragma once

#include "attention/arrays.cuh"
#include "attention/options/mask.cuh"
#include "attention/stages.h"
#include "attention/tile_scheduler.h"
#include "sm80/mma.cuh"
#include "sm80/pipeline.cuh"
#include "sm80/tile_copy.cuh"

namespace jaxkern::attention {

// Calls run<Math, padded head size>().
template <class Run>
void with_math_and_head_size(const Problem& problem, Run run) {
  sm80::with_math(problem.type, problem.highest_precision, [&]<class Math>() {
    const int size = padded_head_size(problem.sizes.widest_head());
    if (size == 64) return run.template operator()<Math, 64>();
    if (size == 128) return run.template operator()<Math, 128>();
    return run.template operator()<Math, 256>();
  });
}

// 3xTF32 GEMMs need the registers for their operands.
template <class Math>
constexpr PortableShape fit_to(PortableShape shape) {
  return std::is_same_v<Math, sm80::SplitTf32> ? shape.spread_out() : shape;
}

// Like sm80::for_each_step<2>(), but compute(step, stage, load_next) starts the next step's copies
// itself, and no branch surrounds them, so that their addresses are found between its MMAs. Past
// the last step, load(step, stage, exists) must read nothing out of bounds.
template <class Load, class Compute>
JK_DEVICE void for_each_step_loading_within(int steps, Load load, Compute compute) {
  load(0, 0, true);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    sm80::wait_for_copies();
    __syncthreads();
    compute(step, step & 1, [&] { load(min(step + 1, steps - 1), ~step & 1, step + 1 < steps); });
  }
  sm80::wait_for_copies();
}

// Whether the band hides anything of a warp's slabs, of which `patch` is the first.
template <int kSlabs, int kColumns, Rows kRows>
JK_DEVICE bool reaches_edge(const Band& band, Patch<kRows> patch) {
  const Range common = band.common_columns({patch.first_row, patch.first_row + kSlabs * kSlabRows});
  return patch.first_column < common.begin || patch.first_column + kColumns > common.end;
}

template <int kSlabs, int kColumns, Rows kRows>
JK_DEVICE void mask_slabs(const Band& band, Patch<kRows> patch, Fragment<kColumns> (&slabs)[kSlabs],
                          float filler) {
  patch.first_row = fresh(patch.first_row);
  repeat<kSlabs>([&](int slab) {
    apply_band_mask(band, patch, slabs[slab], filler);
    patch.first_row += kSlabRows;
  });
}

template <int kThreads, int kCount>
JK_DEVICE void copy_statistics(SlabStatistics (&target)[kCount], const SlabStatistics* source) {
  constexpr int kVectors = sizeof target / sizeof(float4);
  static_assert(kVectors <= kThreads);
  if (threadIdx.x < kVectors) {
    sm80::copy_async<sizeof(float4)>(reinterpret_cast<float4*>(target) + threadIdx.x,
                                     reinterpret_cast<const float4*>(source) + threadIdx.x);
  }
}

template <int kSlabs, int kColumns>
JK_DEVICE void clear(Fragment<kColumns> (&fragments)[kSlabs]) {
  repeat<kSlabs>([&](int slab) { fragments[slab].clear(); });
}

// Adds each row's sum, as a GEMM rounds its terms, to the first column of `d`.
template <class Math, int kK>
JK_DEVICE void add_row_sums(Math math, Fragment<8>& d, Fragment<kK> a) {
  using T = typename Math::Element;
  if constexpr (std::is_same_v<Math, sm80::SplitTf32>) {
    RowValues sums = {};
    a.for_each([&](float k, int half, int) { sums.of[half] += k; });
    repeat<2>([&](int half) { d.values[2 * half] += quad_sum(sums.of[half]); });
  } else {
#pragma unroll
    for (int k = 0; k < kK; k += sm80::kMmaK<T>) {
      sm80::add_row_sums(math, d, sm80::left_words<T>(a, k));
    }
  }
}

// Takes what add_row_sums() has made of a slab's score gradients.
JK_DEVICE void add_to_excess(SlabExcess& excess, const Fragment<8>& row_sums) {
  const int half = lane_in_quad();
  add_atomically_if(half < 2, excess.of_rounded + fragment_row(half),
                    row_sums.first_column().select(half));
}

// Some rows and columns of a Tile, as an operand of sm80::gemm_nt().
template <class Whole, int kRowCount, int kColumnCount>
struct TilePart {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;

  const Whole& whole;
  int first_row, first_column;

  JK_DEVICE uint32_t address(int row, int column, uint32_t lane_row, uint32_t lane_column) const {
    return whole.address(first_row + row, first_column + column, lane_row, lane_column);
  }
  JK_DEVICE uint32_t square_address(int row, int column) const {
    return whole.square_address(first_row + row, first_column + column);
  }
};

template <int kRows, int kColumns, class Whole>
JK_DEVICE TilePart<Whole, kRows, kColumns> part_of(const Whole& tile, int row, int column) {
  return {tile, row, column};
}

// d += a @ b[:, first_column:]
template <class Math, int kSlabs, int kColumns, int kK, class B>
JK_DEVICE void add_weighted_rows(Math math, Fragment<kColumns> (&d)[kSlabs],
                                 const Fragment<kK> (&a)[kSlabs], const B& b,
                                 int first_column = 0) {
  const auto left_of = [&](int slab, int k) {
    return sm80::left_words<typename Math::Element>(a[slab], k);
  };
  sm80::gemm_nn(math, d, left_of, b, first_column);
}

}  // namespace jaxkern::attention

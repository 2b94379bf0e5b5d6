// From shared memory to the tensor cores' operands, with no rounding on the way.
#pragma once

#include "gemm/weight_only/accumulators.cuh"
#include "gemm/weight_only/stage_sm80.cuh"

namespace jaxkern::gemm::weight_only::portable {

// What the tensor cores multiply for tokens of type T.
template <class T>
using Narrow = std::conditional_t<sizeof(T) == 2, T, bfloat16>;

inline constexpr int kWarpSlabs = kBlockColumns / kSlabColumns / (kThreads / kWarpSize);

JK_DEVICE int warp_column() { return threadIdx.x / kWarpSize * kWarpSlabs * kSlabColumns; }

template <int kTokens>
using WarpSums = Accumulators<kTokens, kWarpSlabs>;

JK_DEVICE int thread_column(int slab) { return WarpSums<kTokensAtOnce>::column(slab); }

// Rows of a slab as a left operand, from each run's own.
template <class T, int kRows>
JK_DEVICE PackedFragment<T, kRows> joined(auto run_at) {
  PackedFragment<T, kRows> rows;
  repeat<kRows / kRunRows>([&](int i) {
    const PackedFragment<T, kRunRows> run = run_at(i);
    repeat<kRunRows / 4>([&](int j) { rows.pairs[kRunRows / 4 * i + j] = run.pairs[j]; });
  });
  return rows;
}

template <class T, int kRows, Format kFormat>
JK_DEVICE PackedFragment<T, kRows> load_slab(const ByteTile& tile, const GroupRow<kFormat>&,
                                             int row, int slab) {
  const uint32_t address = tile.address(row, warp_column(), lane_index(), 0) ^ slab * kSlabColumns;
  return joined<T, kRows>([&](int run) {
    return widen_run<kFormat, T>(
        load_matrices</*kTransposes=*/true>(address + run * kRunRows * kPanelRowBytes));
  });
}

// For int4 the rows are those of `group`.
template <class T, int kRows, Format kFormat>
JK_DEVICE PackedFragment<T, kRows> load_slab(const RunTile& tile, const GroupRow<kFormat>& group,
                                             int row, int slab) {
  uint32_t zero_points = 0;
  if constexpr (kFormat == Format::kInt4) {
    zero_points = own_pair<uint16_t>(group.zero_points, thread_column(slab));
  }
  return joined<T, kRows>([&](int run) {
    const auto word = [&](int side) {
      const int slot = RunTile::slot(thread_column(0) + side) + slab * kSlabColumns;
      return tile.words[row / kRunRows + run][slot][lane_in_quad()];
    };
    return widen_run<kFormat, T>({word(0), word(1)}, zero_points);
  });
}

// A slice of K of eight tokens. Quad q has token q, and pair i of lane l starts at k = 8i + 2l.
// A float32 is exactly the sum of three bfloat16 parts, of which the smallest comes first.
template <class T, int kCount>
struct KSlice {
  static constexpr int kParts = sizeof(T) == 2 ? 1 : 3, kPairs = kCount / 8;
  uint32_t pairs[kParts][kPairs];

  template <int kTokens>
  JK_DEVICE KSlice(const Tile<T, kTokens, kStepRows>& tile, int token, int first) {
    if constexpr (kParts == 1) {
      repeat<kPairs / 4>([&](int i) {
        const uint32_t lane = lane_index();
        const uint4 words =
            load_matrices(tile.address(token, first + 32 * i, lane % 8, lane / 8 * 8));
        uint32_t* four = pairs[0] + 4 * i;
        four[0] = words.x, four[1] = words.y, four[2] = words.z, four[3] = words.w;
      });
    } else {
      repeat<kPairs>([&](int i) {
        const uint32_t address =
            tile.address(token, first, quad_index(), 8 * i + 2 * lane_in_quad());
        float2 rest = *at<float2>(tile, address);
        repeat<kParts>([&](int part) {
          pairs[kParts - 1 - part][i] = __byte_perm(take_top(rest.x), take_top(rest.y), 0x7632);
        });
      });
    }
  }

  // Clears the rest of K, whatever they hold.
  JK_DEVICE void keep(Range k_range) {
    const Range own = k_range.relative_to(2 * lane_in_quad());
    repeat<kPairs>([&](int i) {
      const uint32_t mask =
          (own.contains(8 * i) ? 0x0000ffffu : 0) | (own.contains(8 * i + 1) ? 0xffff0000u : 0);
      repeat<kParts>([&](int part) { pairs[part][i] &= mask; });
    });
  }

 private:
  static JK_DEVICE uint32_t take_top(float& rest) {
    const float top = __uint_as_float(__float_as_uint(rest) & 0xffff0000u);
    rest = rest == top ? 0 : rest - top;  // An infinity must not leave a NaN.
    return __float_as_uint(top);
  }
};

}  // namespace jaxkern::gemm::weight_only::portable

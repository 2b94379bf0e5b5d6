// From shared memory to the tensor cores' operands, with no rounding on the way.
//
// The GEMM is transposed: 16 columns of the weight, a slab, are an instruction's rows, and 8
// tokens are its columns. So few tokens leave little of an instruction idle.
#pragma once

#include "gemm/weight_only/stage.cuh"
#include "gemm/weight_only/widening.cuh"

namespace jaxkern::gemm::weight_only {

inline constexpr int kSlabColumns = 16;
inline constexpr int kTokensAtOnce = 8;

// What the tensor cores multiply for tokens of type T.
template <class T>
using Narrow = std::conditional_t<sizeof(T) == 2, T, bfloat16>;

inline constexpr int kWarpSlabs = kBlockColumns / kSlabColumns / (kThreads / kWarpSize);

JK_DEVICE int warp_column() { return threadIdx.x / kWarpSize * kWarpSlabs * kSlabColumns; }

// The first of this thread's two in a slab: quad q has the columns 2q and 2q + 1, as the
// instruction's rows q and q + 8.
JK_DEVICE int thread_column(int slab) {
  return warp_column() + slab * kSlabColumns + 2 * quad_index();
}

// This thread's two numbers of a slab, in a row that has one for each column.
template <class Pair>
JK_DEVICE Pair own_pair(const char* row, int slab) {
  return reinterpret_cast<const Pair*>(row)[thread_column(slab) / 2];
}

// Rows of a slab as a left operand. For int4 they are those of `group`.
template <class T, int kRows, Format kFormat>
JK_DEVICE PackedFragment<T, kRows> load_slab(const ByteTile& tile, const GroupRow<kFormat>&,
                                             int row, int slab) {
  const uint32_t address = tile.address(row, warp_column(), lane_index(), 0) ^ slab * kSlabColumns;
  PackedFragment<T, kRows> rows;
  repeat<kRows / kWarpSize>([&](int i) {
    // Transposed in pairs of bytes, a word has two columns of one row and then of the next.
    const uint4 four =
        load_matrices</*kTransposes=*/true>(address + i * kWarpSize * kPanelRowBytes);
    const uint32_t words[] = {four.x, four.y, four.z, four.w};
    repeat<8>([&](int j) {
      rows.pairs[8 * i + j] = widen_even_bytes<kFormat, T>(words[j / 2] >> j % 2 * 8);
    });
  });
  return rows;
}

template <class T, int kRows, Format kFormat>
JK_DEVICE PackedFragment<T, kRows> load_slab(const RunTile& tile, const GroupRow<kFormat>& group,
                                             int row, int slab) {
  PackedFragment<T, kRows> rows;
  repeat<kRows / kRunRows * 2>([&](int i) {
    const int run = i / 2, side = i % 2;
    const int slot = RunTile::slot(thread_column(0) + side) + slab * kSlabColumns;
    const uint32_t word = tile.words[row / kRunRows + run][slot][lane_in_quad()];
    repeat<4>([&](int j) {
      uint32_t& pair = rows.pairs[8 * run + 2 * j + side];
      if constexpr (kFormat == Format::kInt4) {
        const uint32_t zeros = own_pair<uint16_t>(group.zero_points, slab);
        pair = subtract_pairs<T>(based_nibbles<T>(word >> 4 * j),
                                 based_nibbles<T>(__byte_perm(zeros, 0, side * 0x1111)));
      } else {
        pair = widen_e2m1<T>(word, j);
      }
    });
  });
  return rows;
}

template <Format kFormat>
JK_DEVICE float2 load_scales(const GroupRow<kFormat>& group, const WeightShape& shape, int slab) {
  if constexpr (kFormat == Format::kMxfp4) {
    const uchar2 exponents = own_pair<uchar2>(group.scales, slab);
    return {quantization::e8m0_scale(exponents.x), quantization::e8m0_scale(exponents.y)};
  } else if (scale_bytes<kFormat>(shape) == 2) {
    const auto scales = widened<2>(own_pair<uint32_t>(group.scales, slab), shape.scale_type);
    return {scales[0], scales[1]};
  } else {
    return own_pair<float2>(group.scales, slab);
  }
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

}  // namespace jaxkern::gemm::weight_only

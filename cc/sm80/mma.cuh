// GEMMs of one warp with mma.sync, for 16-bit numbers and for float32.
//
// A warp holds kSlabs Fragments, one below the other. All of them use each right operand that is
// loaded, and those loads are what limits the speed.
#pragma once

#include "common/tile.cuh"
#include "common/vector.cuh"

namespace jaxkern::sm80 {

// One instruction multiplies 16 rows by 8 columns, and sums over 32 bytes of each.
template <class T>
inline constexpr int kMmaK = 32 / sizeof(T);

// The arithmetics. Each turns the registers that were loaded into operands, and multiplies those.
template <class T>
struct Native {
  using Element = T;
  using Left = uint4;
  using Right = uint2;

  static JK_DEVICE Left left(uint4 words) { return words; }
  static JK_DEVICE Right right(uint2 words) { return words; }

  static JK_DEVICE void mma(float* d, Left a, Right b) {
#define JK_MMA(SHAPE, TYPE)                                                  \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (std::is_same_v<T, bfloat16>) JK_MMA("m16n8k16", "bf16");
    if constexpr (std::is_same_v<T, float16>) JK_MMA("m16n8k16", "f16");
    if constexpr (std::is_same_v<T, float>) JK_MMA("m16n8k8", "tf32");
#undef JK_MMA
  }
};

struct Tf32 : Native<float> {
  // The tensor cores cut off 13 bits. This factor first adds half of their range on average, in one
  // instruction where cvt.rna takes three.
  static JK_DEVICE uint32_t round(uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) * (1 + 0x1.62p-12f));
  }
  static JK_DEVICE Left left(uint4 a) { return {round(a.x), round(a.y), round(a.z), round(a.w)}; }
  static JK_DEVICE Right right(uint2 b) { return {round(b.x), round(b.y)}; }

  // The numbers that a GEMM takes these for.
  static JK_DEVICE uint32_t as_multiplied(uint32_t bits) { return round(bits) & 0xffffe000u; }
  static JK_DEVICE uint4 as_multiplied(uint4 a) {
    return {as_multiplied(a.x), as_multiplied(a.y), as_multiplied(a.z), as_multiplied(a.w)};
  }
};

// float32's accuracy from three TF32 MMAs (3xTF32).
struct SplitTf32 {
  using Element = float;
  struct Left {
    uint4 high, low;
  };
  struct Right {
    uint2 high, low;
  };

  static JK_DEVICE Left left(uint4 a) {
    const uint2 x = split(a.x), y = split(a.y), z = split(a.z), w = split(a.w);
    return {{x.x, y.x, z.x, w.x}, {x.y, y.y, z.y, w.y}};
  }
  static JK_DEVICE Right right(uint2 b) {
    const uint2 x = split(b.x), y = split(b.y);
    return {{x.x, y.x}, {x.y, y.y}};
  }

  // The tensor cores round their sums toward zero, which adds up, so the long sum is kept outside.
  template <bool kIsMirrored = false>
  static JK_DEVICE void mma(float* d, const Left& a, const Right& b) {
    float sums[4] = {0, 0, 0, 0};
    Tf32::mma(sums, kIsMirrored ? a.high : a.low, kIsMirrored ? b.low : b.high);
    Tf32::mma(sums, kIsMirrored ? a.low : a.high, kIsMirrored ? b.high : b.low);
    Tf32::mma(sums, a.high, b.high);
    repeat<4>([&](int i) { d[i] += sums[i]; });
  }

 private:
  static JK_DEVICE uint2 split(uint32_t bits) {
    const uint32_t high = Tf32::as_multiplied(bits);
    return {high, Tf32::round(__float_as_uint(__uint_as_float(bits) - __uint_as_float(high)))};
  }
};

// With these, b @ a.T has the bits of a @ b.T, transposed.
template <class Math>
struct Mirrored : Math {};

template <>
struct Mirrored<SplitTf32> : SplitTf32 {
  static JK_DEVICE void mma(float* d, const Left& a, const Right& b) {
    SplitTf32::mma</*kIsMirrored=*/true>(d, a, b);
  }
};

// Calls run<Math>(). Only float32 has a choice.
template <class Run>
void with_math(ElementType type, bool highest_precision, Run run) {
  with_floating_type<4>(type, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      run.template operator()<Native<T>>();
    } else if (highest_precision) {
      run.template operator()<SplitTf32>();
    } else {
      run.template operator()<Tf32>();
    }
  });
}

// d += a[first_row:] @ b.T, a sum over the columns of both tiles.
template <class Math, int kSlabs, int kColumns, class A, class B>
JK_DEVICE void gemm_nt(Math, Fragment<kColumns> (&d)[kSlabs], const A& a, int first_row,
                       const B& b) {
  static_assert(A::kColumns == B::kColumns && kColumns == B::kRows);
  constexpr int kK = kMmaK<typename Math::Element>;
  constexpr int kUnrolled = std::is_base_of_v<SplitTf32, Math> ? 1 : 8;
  const uint32_t lane = lane_index();
#pragma unroll kUnrolled
  for (int k = 0; k < A::kColumns; k += kK) {
    typename Math::Left left[kSlabs];
    repeat<kSlabs>([&](int slab) {
      const uint32_t square = a.square_address(first_row + slab * kFragmentRows, k);
      left[slab] = Math::left(load_matrices(square));
    });
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      // Row by row, so that each operand lands in adjacent registers.
      const uint4 words =
          load_matrices(b.address(column, k, lane / 16 * 8 + lane % 8, lane / 8 % 2 * (kK / 2)));
      const auto first = Math::right({words.x, words.y}), second = Math::right({words.z, words.w});
      repeat<kSlabs>([&](int slab) {
        Math::mma(d[slab].values + column / 2, left[slab], first);
        Math::mma(d[slab].values + column / 2 + 4, left[slab], second);
      });
    }
  }
}

// The K dimension from `k` on of a Fragment, as a left operand. A lane has adjacent columns where
// the float32 instruction expects them four apart, which only reorders the sum.
template <class T, int kColumns>
JK_DEVICE uint4 left_words(const Fragment<kColumns>& a, int k) {
  const float* v = a.values + k / 2;
  if constexpr (sizeof(T) == 2) {
    return {pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]), pack_pair<T>(v[4], v[5]),
            pack_pair<T>(v[6], v[7])};
  } else {
    return {__float_as_uint(v[0]), __float_as_uint(v[2]), __float_as_uint(v[1]),
            __float_as_uint(v[3])};
  }
}

// Adds each row's sum of a left operand, rounded as in any GEMM, to all its columns of `d`.
template <class Math>
JK_DEVICE void add_row_sums(Math, Fragment<8>& d, uint4 left) {
  constexpr uint32_t ones = kOnes<typename Math::Element>;
  Math::mma(d.values, Math::left(left), Math::right({ones, ones}));
}

// The two right operands at (k, column) of a tile whose rows are summed, in that same order.
template <class T, int kRows, int kColumns>
JK_DEVICE uint4 right_words(const Tile<T, kRows, kColumns>& b, int k, int column) {
  if constexpr (sizeof(T) == 2) {
    return load_matrices</*kTransposes=*/true>(b.square_address(k, column));
  } else {
    const auto word = [&](int row, int offset) {
      uint32_t bits;
      asm volatile("ld.shared.b32 %0, [%1];"
                   : "=r"(bits)
                   : "r"(b.address(k, column + offset, 2 * lane_in_quad() + row, quad_index()))
                   : "memory");
      return bits;
    };
    return {word(0, 0), word(1, 0), word(0, 8), word(1, 8)};
  }
}

// The left operand at (row, k) of a tile, or of its transpose, in that order too.
template <bool kTransposes, class T, int kRows, int kColumns>
JK_DEVICE uint4 left_words(const Tile<T, kRows, kColumns>& a, int row, int k) {
  if constexpr (kTransposes) {
    const uint4 words = right_words(a, k, row);
    return {words.x, words.z, words.y, words.w};
  } else if constexpr (sizeof(T) == 2) {
    return load_matrices(a.square_address(row, k));
  } else {
    const auto pair = [&](int half) {
      return *static_cast<const uint2*>(
          shared_pointer(a.address(row + 8 * half, k, quad_index(), fragment_first_column())));
    };
    const uint2 upper = pair(0), lower = pair(1);
    return {upper.x, lower.x, upper.y, lower.y};
  }
}

// d += a @ b[:, first_column:], a sum over the rows of `b`, with a = left_of(slab, k).
template <bool kUnrolls = true, class Math, int kSlabs, int kColumns, class LeftOf, class B>
JK_DEVICE void gemm_nn(Math, Fragment<kColumns> (&d)[kSlabs], LeftOf left_of, const B& b,
                       int first_column = 0) {
  constexpr int kUnrolled = kUnrolls ? B::kRows : 1;
#pragma unroll kUnrolled
  for (int k = 0; k < B::kRows; k += kMmaK<typename Math::Element>) {
    typename Math::Left left[kSlabs];
    repeat<kSlabs>([&](int slab) { left[slab] = Math::left(left_of(slab, k)); });
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint4 words = right_words(b, k, first_column + column);
      const auto first = Math::right({words.x, words.y}), second = Math::right({words.z, words.w});
      repeat<kSlabs>([&](int slab) {
        Math::mma(d[slab].values + column / 2, left[slab], first);
        Math::mma(d[slab].values + column / 2 + 4, left[slab], second);
      });
    }
  }
}

}  // namespace jaxkern::sm80

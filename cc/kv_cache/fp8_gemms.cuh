// Decoding's GEMMs on an fp8 cache. Bytes become float16 on their way to the tensor cores.
//
// ldmatrix gives a lane four adjacent bytes where the MMA expects two pairs, eight apart. So the
// queries' features, and the output's, are permuted within each 16 to match.
#pragma once

#include "common/fp8.cuh"
#include "kv_cache/split_kv.h"
#include "sm80/mma.cuh"

namespace jaxkern::kv_cache {

class Fp8Gemms {
 public:
  // Permutes the queries and makes them float16, each times a power of two that brings it to the
  // top of that range. Two lanes take a row.
  template <int kColumns>
  JK_DEVICE void prepare(Tile<float16, kTileRows, kColumns>& queries, ElementType type) {
    const auto for_each_16 = [&](auto visit) {
#pragma unroll 1
      for (int column = lane_index() % 2 * 16; column < kColumns; column += 32) {
        const auto piece = [&](int offset) {
          return static_cast<uint4*>(
              shared_pointer(queries.address(0, column, lane_index() / 2, offset)));
        };
        const uint4 bits[] = {*piece(0), *piece(8)};
        visit(widened<16>(bits, type), piece(0), piece(8));
      }
    };
    float largest = 0x1p-100f;
    for_each_16([&](const auto& values, uint4*, uint4*) {
      repeat<16>([&](int i) { largest = fmaxf(largest, fabsf(values[i])); });
    });
    largest = fminf(fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1)), 0x1p127f);
    const float unit = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-15f;
    const float factor = fast_reciprocal(unit);
    for_each_16([&](const auto& values, uint4* first, uint4* second) {
      const auto pair = [&](int i) {
        return pack_pair<float16>(values[i] * factor, values[i + 1] * factor);
      };
      *first = {pair(0), pair(4), pair(8), pair(12)};
      *second = {pair(2), pair(6), pair(10), pair(14)};
    });
    repeat<2>(
        [&](int half) { units_.of[half] = __shfl_sync(kAllLanes, unit, 2 * fragment_row(half)); });
    __syncwarp();
  }

  template <int kSlots, int kColumns>
  JK_DEVICE void find_products(Fragment<kSlots> (&products)[1], const auto& queries,
                               const Tile<float8, kSlots, kColumns>& keys) const {
    repeat<kColumns / 32>([&](int k) {
      const uint4 first = load_matrices(queries.square_address(0, 32 * k));
      const uint4 second = load_matrices(queries.square_address(0, 32 * k + 16));
      repeat<kSlots / 16>([&](int i) {
        const uint4 bytes = load_matrices(keys.square_address(16 * i, 32 * k));
        float* eight = products[0].values + 8 * i;
        Math::mma(eight, first, widen(bytes.x));
        Math::mma(eight + 4, first, widen(bytes.y));
        Math::mma(eight, second, widen(bytes.z));
        Math::mma(eight + 4, second, widen(bytes.w));
      });
    });
    products[0].scale_rows(units_);
  }

  // Of each 16 columns of `out`, the first eight are the even features.
  template <int kColumns, int kSlots>
  static JK_DEVICE void add_values(Fragment<kColumns> (&out)[1], const Fragment<kSlots>& weights,
                                   const Tile<float8, kSlots, kColumns>& values) {
    repeat<kSlots / 16>([&](int k) {
      const uint4 left = sm80::left_words<float16>(weights, 16 * k);
      // Transposed in pairs of bytes, a word has two features of one slot and then of the next.
      const auto add = [&](float* eight, uint32_t upper_slots, uint32_t lower_slots) {
        const uint2 upper = widen(__byte_perm(upper_slots, 0, 0x3120));
        const uint2 lower = widen(__byte_perm(lower_slots, 0, 0x3120));
        Math::mma(eight, left, {upper.x, lower.x});
        Math::mma(eight + 4, left, {upper.y, lower.y});
      };
      repeat<kColumns / 32>([&](int i) {
        const uint4 bytes =
            load_matrices</*kTransposes=*/true>(values.square_address(16 * k, 32 * i));
        add(out[0].values + 16 * i, bytes.x, bytes.y);
        add(out[0].values + 16 * i + 8, bytes.z, bytes.w);
      });
    });
  }

  template <int kColumns>
  static JK_DEVICE void store_out(const Fragment<kColumns>& out, MatrixView<float> target) {
    repeat<kColumns / 8>([&](int i) {
      const int row = fragment_row(i % 2), column = i / 2 * 16 + 4 * lane_in_quad();
      const float* even = out.values + i / 2 * 8 + i % 2 * 2;
      store_if(row < target.rows && column < target.columns, target.vector_at<float4>(row, column),
               {even[0], even[4], even[1], even[5]});
    });
    __syncwarp();
  }

 private:
  using Math = sm80::Native<float16>;

  static JK_DEVICE uint2 widen(uint32_t bytes) {
    return {widen_float8_pair(bytes), widen_float8_pair(bytes >> 16)};
  }

  RowValues units_;
};

}  // namespace jaxkern::kv_cache

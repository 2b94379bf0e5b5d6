// What one warp of the decode kernel keeps in shared memory, and its two GEMMs.
#pragma once

#include <functional>

#include "common/fp8.cuh"
#include "kv_cache/split_kv.h"
#include "sm80/mma.cuh"

namespace jaxkern::kv_cache {

// T is what the tensor cores multiply, and Cached what the tiles of keys and values hold. A step
// has 8 KB as a rule, so a multiprocessor keeps 64 to 128 KB in flight.
template <class T, class Cached, int kHeadSize>
struct HeadTiles {
  static constexpr bool kIsLatent = false;
  static constexpr int kStages = 2;
  static constexpr int kStepSlots =
      std::clamp<int>(4096 / sizeof(Cached[kHeadSize]), kFewestStepSlots, kWarpSize);
  static constexpr int kWarps = std::min<int>(1024 / sizeof(T[kHeadSize]), 4);  // In a block.
  static constexpr int kWarpsPerMultiprocessor = 8, kFewestBlocks = 1;
  // The widest float32 heads take two warps, as one lacks the registers for all of the output.
  static constexpr int kSharers = std::max<int>(sizeof(T[kHeadSize]) / 512, 1);
  static constexpr int kValueColumns = kHeadSize / kSharers;

  Tile<T, kTileRows, kHeadSize> queries;
  Tile<Cached, kStepSlots, kHeadSize> keys[kStages];
  Tile<Cached, kStepSlots, kValueColumns> values[kStages];

  JK_DEVICE const auto& values_of(int stage) const { return values[stage]; }
};

// A wide latent cache (MLA). The warps of a block each take some of a slot's features, as keys and
// as values, and add up their products.
template <class T, class Cached>
struct LatentTiles {
  static constexpr bool kIsLatent = true;
  static constexpr int kStages = 6 / sizeof(Cached), kStepSlots = kFewestStepSlots;
  static constexpr int kWarps = kLatentWarps, kWarpsPerMultiprocessor = 2 * kWarps;
  static constexpr int kFewestBlocks = sizeof(T) == 2 ? 2 : 1;  // That the registers must allow.
  static constexpr int kSharers = kWarps, kValueColumns = kLatentColumns;

  Tile<T, kTileRows, kLatentColumns> queries;
  Tile<Cached, kStepSlots, kLatentColumns> keys[kStages];
  float4 products[kStepSlots / 8][kWarpSize];

  JK_DEVICE const auto& values_of(int stage) const { return keys[stage]; }

  // In the same order for every warp, so that all find the same softmax.
  static JK_DEVICE void sum_over_warps(LatentTiles* all, Fragment<kStepSlots>& own) {
    repeat<kStepSlots / 8>(
        [&](int i) { all[warp_index()].products[i][lane_index()] = own.vector(i); });
    __syncthreads();
    own.clear();
    repeat<kWarps>([&](int warp) {
      Fragment<kStepSlots> part;
      repeat<kStepSlots / 8>(
          [&](int i) { part.set_vector(i, all[warp].products[i][lane_index()]); });
      own.combine(part, std::plus());
    });
    __syncthreads();
  }
};

// The GEMMs on a cache in the queries' own type. fp8_gemms.cuh has the others.
template <class T>
struct PlainGemms {
  // The memory sets the pace, so float32 can afford its full accuracy.
  using Math = std::conditional_t<sizeof(T) == 4, sm80::SplitTf32, sm80::Native<T>>;

  JK_DEVICE void prepare(auto& queries, ElementType) {}

  template <int kSlots>
  JK_DEVICE void find_products(Fragment<kSlots> (&products)[1], const auto& queries,
                               const auto& keys) const {
    gemm_nt(Math(), products, queries, 0, keys);
  }

  template <int kColumns, int kSlots>
  static JK_DEVICE void add_values(Fragment<kColumns> (&out)[1], const Fragment<kSlots>& weights,
                                   const auto& values) {
    gemm_nn(Math(), out, [&](int, int k) { return sm80::left_words<T>(weights, k); }, values);
  }

  template <int kColumns>
  static JK_DEVICE void store_out(const Fragment<kColumns>& out, MatrixView<float> target) {
    store(out, {1, 1}, target);
  }
};

}  // namespace jaxkern::kv_cache

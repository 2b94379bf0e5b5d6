// The fifth GEMM of the portable backward pass, which spares it a second pass over the scores:
//
//   query_sums += score_grads.T @ keys
#pragma once

#include "attention/backward/sums.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

// The score gradients of two steps side by side, a row for each key, so that a warp may store one
// step's while others still read those of the step before.
template <class T, int kKeys, int kQueries>
class ScoreGradTile {
 public:
  JK_DEVICE void store(int step, int first_key, const Fragment<kQueries>& score_grads) {
    const auto packed = score_grads.template pack<T>();
    const uint32_t lane = fresh_thread_index() % kWarpSize;
    repeat<kQueries / 4>([&](int i) {
      const uint32_t address = tile_.address(first_key + i % 2 * 8, first_column(step) + i / 2 * 8,
                                             lane / 4, lane % 4 * 2);
      *static_cast<uint32_t*>(shared_pointer(address)) = packed.pairs[i];
    });
  }

  // Each warp takes up to 32 queries, and a stripe of their features. It also adds up their score
  // gradients over a share of the keys, for the correction in query_grad_epilogue.cuh.
  template <int kWarps, int kHeadSize>
  JK_DEVICE void add_to_query_sums(int step, const Tile<T, kKeys, kHeadSize>& keys,
                                   const Workspace& workspace, int sequence, int first_query,
                                   int head_size) const {
    using Math = sm80::Native<T>;
    constexpr int kRows = std::min(kQueries, 32), kSlabs = kRows / kSlabRows;
    constexpr int kStripes = kWarps * kRows / kQueries;
    constexpr int kFeatures = kHeadSize / kStripes, kOwnKeys = kKeys / kStripes;
    const unsigned warp = warp_uniform(fresh_thread_index() / kWarpSize);
    const int stripe = warp % kStripes, first_row = warp / kStripes * kRows;
    const auto query_of = [&](int slab) { return first_query + first_row + slab * kSlabRows; };
    const auto left_of = [&](int slab, int key) {
      return sm80::left_words</*kTransposes=*/true>(
          tile_, first_column(step) + first_row + slab * kSlabRows, key);
    };

    if (const int feature = stripe * kFeatures; feature < head_size) {
      Fragment<kFeatures> sums[kSlabs];
      clear(sums);
      sm80::gemm_nn(Math(), sums, left_of, keys, feature);
      repeat<kSlabs>([&](int slab) {
        add_atomically(workspace.query_sums.at(sequence, query_of(slab), feature), sums[slab]);
      });
    }

    if (!workspace.excess.data) return;
    repeat<kSlabs>([&](int slab) {
      Fragment<8> row_sums;
      row_sums.clear();
      repeat<kOwnKeys / 16>([&](int i) {
        sm80::add_row_sums(Math(), row_sums, left_of(slab, stripe * kOwnKeys + 16 * i));
      });
      add_to_excess(*workspace.excess.at(sequence, query_of(slab)), row_sums);
    });
  }

 private:
  static JK_DEVICE int first_column(unsigned step) { return step % 2 * kQueries; }

  Tile<T, kKeys, 2 * kQueries> tile_;
};

}  // namespace jaxkern::attention

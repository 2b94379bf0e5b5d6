// The fifth GEMM of the portable backward pass, which spares it a second pass over the scores:
//
//   query_sums += score_grads.T @ keys
#pragma once

#include "attention/backward/sums.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {

// Two buffers for a step's score gradients or weights, side by side, with a row for each key.
template <class T, int kKeys, int kQueries>
class ScoreBuffers {
 public:
  template <int kColumns>
  JK_DEVICE void store(unsigned buffer, int key, unsigned query, const Fragment<kColumns>& scores) {
    const auto packed = scores.template pack<T>();
    const uint32_t lane = fresh_thread_index() % kWarpSize;
    repeat<kColumns / 4>([&](int i) {
      const uint32_t address = tile_.address(key + i % 2 * 8, buffer * kQueries + query + i / 2 * 8,
                                             lane / 4, lane % 4 * 2);
      *static_cast<uint32_t*>(shared_pointer(address)) = packed.pairs[i];
    });
  }

  JK_DEVICE uint4 left_words(unsigned buffer, int key, int query) const {
    return load_matrices(tile_.square_address(key, buffer * kQueries + query));
  }

  // The lanes name the quarters in the MMA's order. Any other would take a move for each register.
  JK_DEVICE uint4 transposed_left_words(unsigned buffer, unsigned query, int key) const {
    const uint32_t lane = lane_index();
    return load_matrices</*kTransposes=*/true>(
        tile_.address(key, buffer * kQueries + query, lane / 16 * 8 + lane % 8, lane & 8));
  }

 private:
  Tile<T, kKeys, 2 * kQueries> tile_;
};

// A warp's share of one step: up to 32 queries, and a stripe of their features. It also adds up
// their score gradients over a share of the keys, for the correction in query_grad_epilogue.cuh.
template <int kWarps, int kQueries, int kHeadSize>
class QuerySums {
 public:
  template <class T, int kKeys>
  JK_DEVICE QuerySums(const ScoreBuffers<T, kKeys, kQueries>& score_grads, unsigned buffer,
                      const Tile<T, kKeys, kHeadSize>& keys, int sequence, int first_query)
      : sequence_(sequence) {
    using Math = sm80::Native<T>;
    constexpr int kOwnKeys = kKeys / kStripes;
    const unsigned warp = unsigned(warp_uniform(fresh_thread_index() / kWarpSize)) % kWarps;
    const int stripe = warp % kStripes, first_row = warp / kStripes * kRows;
    query_ = first_query + first_row, feature_ = stripe * kFeatures;
    const auto left_of = [&](int slab, int key) {
      return score_grads.transposed_left_words(buffer, first_row + slab * kSlabRows, key);
    };

    clear(sums_);
    sm80::gemm_nn(Math(), sums_, left_of, keys, feature_);
    clear(row_sums_);
    repeat<kOwnKeys / 16>([&](int i) {
      repeat<kSlabs>([&](int slab) {
        sm80::add_row_sums(Math(), row_sums_[slab], left_of(slab, stripe * kOwnKeys + 16 * i));
      });
    });
  }

  JK_DEVICE bool is_padding(int head_size) const { return feature_ >= head_size; }

  // Adds one of kParts equal parts.
  template <int kParts = 1>
  JK_DEVICE void add_to(const Sums& target, int part = 0) const {
    constexpr int kSize = Fragment<kFeatures>::kSize, kCount = kSlabs * kSize / kParts;
    float* own[kSlabs];
    repeat<kSlabs>([&](int slab) { own[slab] = first_sum(target, slab); });
    repeat<kCount>([&](int j) {
      const int slab = (part * kCount + j) / kSize, i = (part * kCount + j) % kSize;
      atomicAdd(own[slab] + i * kWarpSize, sums_[slab].values[i]);
    });
  }

  JK_DEVICE void add_to(const Excess& excess) const {
    if (!excess.data) return;
    repeat<kSlabs>([&](int slab) {
      add_to_excess(*excess.at(sequence_, query_ + slab * kSlabRows), row_sums_[slab]);
    });
    __syncwarp();  // Or the loop would count as divergent.
  }

 private:
  static constexpr int kRows = std::min(kQueries, 32), kSlabs = kRows / kSlabRows;
  static constexpr int kStripes = kWarps * kRows / kQueries, kFeatures = kHeadSize / kStripes;

  // This lane's. Slabs past the last add their zeros to that one, since ptxas would make a branch
  // of each predicate on an atomic.
  JK_DEVICE float* first_sum(const Sums& sums, int slab) const {
    const int own = min(unsigned(query_) / kSlabRows + slab, sums.slabs - 1);
    const int64_t index = int64_t{sequence_} * sums.slabs + own;
    return reinterpret_cast<float*>(sums.data) + index * (sums.columns * kSlabRows) +
           (feature_ * kSlabRows + lane_index());
  }

  Fragment<kFeatures> sums_[kSlabs];
  Fragment<8> row_sums_[kSlabs];
  int sequence_, query_, feature_;
};

}  // namespace jaxkern::attention

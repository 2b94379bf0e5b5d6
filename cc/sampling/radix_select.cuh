// Finds where the top k of a row end, by counting one digit of the ranks at a time.
#pragma once

#include <cooperative_groups.h>

#include "common/warp.cuh"
#include "sampling/row.cuh"

namespace jaxkern::sampling {

// Lies in shared memory. Every thread of the cluster makes the same call.
class RadixSelect {
 public:
  // The k best tokens have this rank or more, and no other has. 0 if there are no more than k.
  template <class T>
  JK_DEVICE uint64_t threshold(const Row<T>& row, Ranking ranking, int k) {
    uint64_t prefix = 0;
    for (int known_bits = 0;; known_bits += kDigitBits) {
      repeat<kBinsEach>([&](int i) { counts_[i * kThreads + threadIdx.x] = 0; });
      if (threadIdx.x == 0) found_ = {};
      __syncthreads();
      const uint64_t mask = ~(~uint64_t{0} >> known_bits);
      row.for_each([&](float logit, int index) {
        const uint64_t rank = ranking.rank(logit, index);
        if ((rank & mask) == prefix && logit != -kInfinity)
          atomicAdd(counts_ + (rank << known_bits >> kRestBits), 1);
      });
      const Bin bin = find_bin(k, row.blocks);
      if (bin.count == 0) return 0;
      prefix |= uint64_t(bin.digit) << kRestBits >> known_bits;
      k -= bin.above;
      if (bin.count == k) return prefix;  // At the latest with the last digit, as ranks differ.
    }
  }

 private:
  static constexpr int kDigitBits = 11, kRestBits = 64 - kDigitBits, kBins = 1 << kDigitBits;
  static constexpr int kBinsEach = kBins / kThreads;

  struct Bin {
    int digit, count, above;
  };

  // The one with the k-th best token. The first threads take the highest digits.
  JK_DEVICE Bin find_bin(int k, int blocks) {
    const int highest = kBins - 1 - threadIdx.x * kBinsEach;
    auto own = Vector<int, kBinsEach>::all(0);
    synchronize(blocks);
    for (int block = 0; block < blocks; ++block) {
      const int* counts = counts_of(block, blocks);
      repeat<kBinsEach>([&](int i) { own[i] += counts[highest - i]; });
    }
    const int through = warp_prefix_sum(own.sum());
    if (lane_index() == kWarpSize - 1) warp_sums_[threadIdx.x / kWarpSize] = through;
    synchronize(blocks);
    int above = through - own.sum();
    for (int warp = 0; warp < threadIdx.x / kWarpSize; ++warp) above += warp_sums_[warp];
    repeat<kBinsEach>([&](int i) {
      if (above < k && k <= above + own[i]) found_ = {highest - i, own[i], above};
      above += own[i];
    });
    __syncthreads();
    const Bin bin = found_;
    __syncthreads();
    return bin;
  }

  static JK_DEVICE void synchronize(int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  JK_DEVICE const int* counts_of(int block, int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) return cooperative_groups::this_cluster().map_shared_rank(counts_, block);
#endif
    return counts_;
  }

  int counts_[kBins];
  int warp_sums_[kThreads / kWarpSize];
  Bin found_;
};

}  // namespace jaxkern::sampling

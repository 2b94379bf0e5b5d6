// Activates rows of a preactivation in shared memory, and rounds them into a block by rows.
#pragma once

#include "common/activation.cuh"
#include "gemm/fp8/rounding.cuh"

namespace jaxkern::gemm::fp8 {

// A quad takes a row. With no other warp to hide a scale's latency, few long rounds are best.
inline constexpr int kLanesPerRow = 4, kRunsPerLane = kBlockSize / kRunLength / kLanesPerRow;
inline constexpr int kRowsPerWarp = kWarpSize / kLanesPerRow;

// Two quads read together. Where each row is padded by a run, those four apart share no bank.
JK_DEVICE int own_row() { return quad_index() / 2 + quad_index() % 2 * 4; }

// For one row of `block`, of which `room` columns exist. Without a gate, `ups` is null.
template <class T>
JK_DEVICE void activate_row(Activation activation, const uint16_t* gates, const uint16_t* ups,
                            int room, Block& block, int row) {
  const int lane = lane_in_quad();
  const auto column = [=](int i) { return (i * kLanesPerRow + lane) * kRunLength; };
  Run<T> runs[kRunsPerLane], up_runs[kRunsPerLane];
  repeat<kRunsPerLane>([&](int i) {
    runs[i] = Run<T>::load_shared(gates + column(i));
    up_runs[i] =
        ups ? Run<T>::load_shared(ups + column(i)) : Run<T>{decltype(Run<T>::words)::all(kOnes<T>)};
  });
  with_gate(activation, [&]<class G>() {
    repeat<kRunsPerLane>([&](int i) {
      auto values = widened(runs[i]);
      const auto up = widened(up_runs[i]);
      repeat<kRunLength>([&](int j) { values[j] = G::value(values[j], up[j]); });
      runs[i] = Run<T>::from(values.values);
    });
  });

  uint32_t pair = 0;
  repeat<kRunsPerLane>([&](int i) {
    if (column(i) >= room) runs[i] = Run<T>{};
    pair = Bits<T>::larger(pair, Bits<T>::magnitudes_of(runs[i]).largest_word());
  });
  uint32_t largest = max(pair >> 16, pair & 0xffff);
#pragma unroll
  for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  const Scale scale = Scale::for_largest(unpack_pair<T>(largest).x);
  store_if(lane == 0, block.scales + row, scale.scale);
  repeat<kRunsPerLane>([&](int i) {
    store_codes(block, row, column(i), [&](int j) { return scale.divide(widened(runs[i])[j]); });
  });
}

}  // namespace jaxkern::gemm::fp8

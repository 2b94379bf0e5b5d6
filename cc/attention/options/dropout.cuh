// The dropout pattern that jaxkern/_ops/common/dropout.py defines.
#pragma once

#include "attention/options/patch.cuh"
#include "common/hash.cuh"

namespace jaxkern::attention {

JK_DEVICE uint32_t dropout_word(uint32_t seed, uint32_t index) {
  return mix(seed + index * kHashStride) | 1;
}

// Calls visit(index in the Fragment).
template <int kColumns, Rows kRows, class Visit>
JK_DEVICE void for_each_dropped(const Problem& problem, Patch<kRows> patch, Visit visit) {
  const Dropout& dropout = problem.dropout;
  if (!dropout.seeds) return;
  const uint2 seeds = __ldg(reinterpret_cast<const uint2*>(dropout.seeds) +
                            problem.sequence(patch.batch, patch.head));
  patch.template for_each_with_words<kColumns>(
      [=](int query) { return dropout_word(seeds.x, query); },
      [=](int key) { return dropout_word(seeds.y, key); },
      [&](int i, uint32_t a, uint32_t b) {
        if (a * b < dropout.threshold) visit(i);
      });
}

// Clears the dropped elements. The gain on the others is left to the caller.
template <Rows kRows, int kColumns>
JK_DEVICE void drop(const Problem& problem, Patch<kRows> patch, Fragment<kColumns>& weights) {
  for_each_dropped<kColumns>(problem, patch, [&](int i) { weights.values[i] = 0; });
}

}  // namespace jaxkern::attention

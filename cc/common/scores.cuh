// What attention and decoding both do to the products of queries and keys.
#pragma once

#include "common/fragment.cuh"

namespace jaxkern {

// Replaces products by tanh(scale * product / softcap).
template <int kColumns>
JK_DEVICE void saturate(float scale, float softcap, Fragment<kColumns>& scores) {
  const float factor = rough_quotient(scale, softcap);
  RowValues largest = {0, 0};
  scores.for_each([&](float& score, int half, int) {
    score *= factor;
    largest.of[half] = fmaxf(largest.of[half], fabsf(score));
  });
  // As a rule, scores stay well below their cap.
  if (__all_sync(kAllLanes, fmaxf(largest.of[0], largest.of[1]) <= kSmallTanh)) {
    scores.for_each([](float& score, int, int) { score = small_tanh(score); });
  } else {
    scores.for_each([](float& score, int, int) { score = any_tanh(score); });
  }
}

// Scaled, and with ALiBi's bias for a query that lies this far ahead of its key.
JK_DEVICE float with_alibi(float product, float factor, float slope, float ahead) {
  return fmaf(fabsf(ahead), -slope, product * factor);
}

}  // namespace jaxkern

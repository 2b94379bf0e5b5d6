// Which features of a head rotary embeddings rotate together, and how fast.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/element.h"
#include "common/require.h"

namespace jaxkern {

struct Rotation {
  int pairs = 0;  // Half of `rotary_dim`.
  bool interleaved = false;
  double ratio = 1;   // Of each pair's frequency to the one before. The first is 1.
  Array frequencies;  // [pairs], float32 or float64. If present, they replace `ratio`.

  JK_HOST_DEVICE int first_feature(int pair) const { return interleaved ? 2 * pair : pair; }
  JK_HOST_DEVICE int second_feature(int pair) const {
    return interleaved ? 2 * pair + 1 : pair + pairs;
  }
};

inline Rotation checked_rotation(int64_t rotary_dim, int64_t head_size, bool interleaved,
                                 double base, Array frequencies = {}) {
  require(rotary_dim >= 0 && rotary_dim % 2 == 0 && rotary_dim <= head_size,
          "rotary_dim must be even and at most the head size");
  require(!frequencies || size_of(frequencies.type) >= 4, "frequencies must be float32 or float64");
  const double ratio = rotary_dim > 0 ? std::pow(base, -2.0 / rotary_dim) : 1;
  return {int(rotary_dim / 2), interleaved, ratio, frequencies};
}

}  // namespace jaxkern

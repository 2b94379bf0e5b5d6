// Rotary angles. A float32 product would be off by up to 0.004 at position 100,000, so an angle
// stays in float64 until its whole revolutions are gone. Compute one once for all heads.
#pragma once

#include "common/rotation.h"
#include "common/vector.cuh"

namespace jaxkern {

// In radians for each position.
JK_DEVICE double frequency_of(const Rotation& rotation, int pair) {
  if (rotation.frequencies) return load_wide<double>(rotation.frequencies, pair);
  double frequency = 1;
  JK_NO_UNROLL
  for (double power = rotation.ratio; pair > 0; pair /= 2, power *= power) {
    if (pair % 2) frequency *= power;
  }
  return frequency;
}

struct Angle {
  float cosine, sine;

  static JK_DEVICE Angle by(double position, double frequency) {
    const double revolutions = position * (frequency * 0.15915494309189535);  // 1 / (2 pi)
    Angle angle;
    sincospif(2 * float(revolutions - rint(revolutions)), &angle.sine, &angle.cosine);
    return angle;
  }

  JK_DEVICE float2 operator()(float first, float second) const {
    return {fmaf(first, cosine, -second * sine), fmaf(second, cosine, first * sine)};
  }
};

}  // namespace jaxkern

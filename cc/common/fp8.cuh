// float8_e4m3fn on the device. float16 holds every such number exactly.
#pragma once

#include <cuda_fp8.h>

#include "common/vector.cuh"

namespace jaxkern {

using float8 = __nv_fp8_e4m3;

// Two bytes as a pair of float16.
JK_DEVICE uint32_t widen_float8_pair(uint16_t bytes) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
  // In float16's fields a number is 256 times too small. A NaN carries into the exponent's top.
  const uint32_t spread = __byte_perm(bytes, 0, 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  asm("mul.rn.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"((spread & 0x80008000) | magnitudes | nans), "r"(0x5c005c00));
#endif
  return pair;
}

// The first kLength of these bytes.
template <class T, int kLength>
JK_DEVICE Stored<T, kLength> widen_float8(uint64_t bytes) {
  float values[kLength];
  repeat<kLength / 2>([&](int i) {
    const float2 pair = unpack_pair<float16>(widen_float8_pair(bytes >> 16 * i));
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  });
  return Stored<T, kLength>::from(values);
}

// x / scale, saturated and rounded to nearest.
template <class T, int kLength>
JK_DEVICE Vector<float8, kLength> quantize_float8(const Stored<T, kLength>& x, float scale) {
  float values[kLength];
  x.to(values);
  Vector<float8, kLength> bytes;
  repeat<kLength>([&](int i) { bytes[i] = float8(values[i] / scale); });
  return bytes;
}

}  // namespace jaxkern

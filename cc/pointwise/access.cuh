// The two ways in which a thread reaches its elements of a line, from the address of the first.
//
// Types are run-time values, at the price of a uniform branch for each vector. Loading and widening
// are separate steps, so that several loads are under way before anything waits for one.
#pragma once

#include "common/divisor.h"
#include "common/vector.cuh"

namespace jaxkern::pointwise {

template <int kLength>
using Floats = Vector<float, kLength>;

JK_DEVICE Array advanced(Array array, int64_t elements) {
  const int log2_size = array.type == ElementType::kFloat32 ? 2 : 1;
  return {static_cast<char*>(array.data) + (elements << log2_size), array.type};
}

JK_DEVICE uint32_t load_bits(Array array, int index) {
  if (array.type == ElementType::kFloat32) return __ldg(static_cast<uint32_t*>(array.data) + index);
  return __ldg(static_cast<uint16_t*>(array.data) + index);
}

JK_DEVICE float float_from(uint32_t bits, ElementType type) {
  if (type == ElementType::kFloat16) return unpack_pair<float16>(bits).x;
  return __uint_as_float(bits << (type == ElementType::kFloat32 ? 0 : 16));
}

JK_DEVICE void store_float(Array array, int index, float value) {
  with_floating_type<4>(array.type, [&]<class T>() { static_cast<T*>(array.data)[index] = value; });
}

// Up to kCount elements that lie kDistance apart, each with an access of its own. They may be in
// different rows, which lie `pitch` apart. Per token, a row has one element for all its columns.
template <int kCount, int kDistance>
class Separate {
 public:
  static constexpr int kLength = kCount, kStride = kDistance;
  using Bits = Vector<uint32_t, kLength>;

  JK_DEVICE Separate(const Divisor& width, int column, int count) : count_(count) {
    repeat<kLength>(
        [&](int i) { rows_[i] = i == 0 ? 0 : width.divide(column + i * kStride).quotient; });
    width_ = width.value();
  }

  JK_DEVICE bool has(int i) const { return i < count_; }

  JK_DEVICE Bits load(Array first, int pitch, bool per_token) const {
    Bits bits = {};
    repeat<kLength>([&](int i) {
      if (has(i)) bits[i] = load_bits(first, per_token ? rows_[i] : offset(i, pitch));
    });
    return bits;
  }

  static JK_DEVICE Floats<kLength> widen(Bits bits, ElementType type, bool /*per_token*/) {
    Floats<kLength> values;
    repeat<kLength>([&](int i) { values[i] = float_from(bits[i], type); });
    return values;
  }

  JK_DEVICE void store(Array first, int pitch, Floats<kLength> values) const {
    repeat<kLength>([&](int i) {
      if (has(i)) store_float(first, offset(i, pitch), values[i]);
    });
  }

  // From one row that stands for all.
  JK_DEVICE Floats<kLength> read_columns(Array first) const {
    return widen(load(first, 0, false), first.type, false);
  }

 private:
  JK_DEVICE int offset(int i, int pitch) const { return i * kStride + rows_[i] * (pitch - width_); }

  int rows_[kLength];  // After that of the first element.
  int width_, count_;
};

// Adjacent elements, with one access: 8 of 16 bits, or 4 of any type. They may run on into the next
// row only where all arrays are dense.
template <int kCount>
class Together {
 public:
  static constexpr int kLength = kCount, kStride = 1;
  using Bits = Vector<uint32_t, 4>;

  JK_DEVICE Together(const Divisor& width, int column, int /*count*/)
      : width_(width), column_(column) {}

  JK_DEVICE bool has(int) const { return true; }

  JK_DEVICE Bits load(Array first, int /*pitch*/, bool per_token) const {
    if (per_token) return {load_bits(first, 0)};
    if (kLength == 8 || first.type == ElementType::kFloat32) {
      return Stored<uint32_t, 4>::load_global(first.data).words;
    }
    const auto words = Stored<uint32_t, 2>::load_global(first.data).words;
    return {words[0], words[1]};
  }

  static JK_DEVICE Floats<kLength> widen(Bits bits, ElementType type, bool per_token) {
    if (per_token) return Floats<kLength>::all(float_from(bits[0], type));
    return widened<kLength>(bits, type);
  }

  JK_DEVICE void store(Array first, int /*pitch*/, Floats<kLength> values) const {
    store_rounded<16 / kLength>(first, 0, values);
  }

  JK_DEVICE Floats<kLength> read_columns(Array first) const {
    if (width_.value() % kLength != 0) {
      return Separate<kLength, 1>(width_, column_, kLength).read_columns(first);
    }
    Floats<kLength> values;
    with_floating_type<4>(first.type, [&]<class T>() {
      Stored<T, kLength>::load_global(first.data).to(values.values);
    });
    return values;
  }

 private:
  const Divisor& width_;
  int column_;
};

}  // namespace jaxkern::pointwise

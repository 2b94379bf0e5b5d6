// Short arrays in registers, and their way to and from memory of any floating type.
#pragma once

#include "common/numeric.cuh"

namespace jaxkern {

// Calls body(0) to body(kCount - 1), unrolled, so that registers can be indexed.
template <int kCount, class Body>
JK_DEVICE void repeat(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <class Element, int kLength>
struct alignas(sizeof(Element) * kLength < 16 ? sizeof(Element) * kLength : 16) Vector {
  Element values[kLength];

  JK_DEVICE Element& operator[](int i) { return values[i]; }
  JK_DEVICE const Element& operator[](int i) const { return values[i]; }

  static JK_DEVICE Vector all(Element value) {
    Vector vector;
    repeat<kLength>([&](int i) { vector[i] = value; });
    return vector;
  }

  JK_DEVICE Element sum() const {
    Element total = values[0];
    repeat<kLength - 1>([&](int i) { total += values[i + 1]; });
    return total;
  }
};

JK_DEVICE void store_unsplit(uint4* target, uint4 bits) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(bits.x), "r"(bits.y),
               "r"(bits.z), "r"(bits.w));
}
JK_DEVICE void store_unsplit(uint2* target, uint2 bits) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(bits.x), "r"(bits.y));
}
template <class Word>
JK_DEVICE void store_unsplit(Word* target, Word bits) {
  *target = bits;
}

// Elements as they lie in memory. Those of 16 bits stay in pairs, a register for each.
template <class T, int kLength>
struct Stored {
  static constexpr bool kInPairs = sizeof(T) == 2 && kLength > 1;
  std::conditional_t<kInPairs, Vector<uint32_t, ceil_div(kLength, 2)>, Vector<T, kLength>> words;

  template <class Real>
  static JK_DEVICE Stored from(const Real* source) {
    Stored stored;
    if constexpr (kInPairs) {
      repeat<kLength / 2>(
          [&](int i) { stored.words[i] = pack_pair<T>(source[2 * i], source[2 * i + 1]); });
    } else {
      repeat<kLength>([&](int i) { stored.words[i] = T(source[i]); });
    }
    return stored;
  }

  template <class Real>
  JK_DEVICE void to(Real* target) const {
    if constexpr (kInPairs) {
      repeat<kLength / 2>([&](int i) {
        const float2 pair = unpack_pair<T>(words[i]);
        target[2 * i] = pair.x, target[2 * i + 1] = pair.y;
      });
    } else {
      repeat<kLength>([&](int i) { target[i] = Real(words[i]); });
    }
  }

  // Reads element i from source[i * stride], for the i in `part`. The others are zero.
  static JK_DEVICE Stored load_part(const T* source, int stride, Range part) {
    Stored stored = {};
    repeat<kLength>([&](int i) {
      if (!part.contains(i)) return;
      if constexpr (kInPairs) {
        stored.words[i / 2] |= reinterpret_cast<const uint16_t*>(source)[i * stride] << i % 2 * 16;
      } else {
        stored.words[i] = source[i * stride];
      }
    });
    return stored;
  }

  JK_DEVICE void store_part(T* target, Range part) const {
    repeat<kLength>([&](int i) {
      if (!part.contains(i)) return;
      if constexpr (kInPairs) {
        reinterpret_cast<uint16_t*>(target)[i] = words[i / 2] >> i % 2 * 16;
      } else {
        target[i] = words[i];
      }
    });
  }

  // Whole vectors, at addresses aligned to their size or to 16 bytes. The global forms go through
  // intrinsics: the compiler would merge plain ones with the partial forms above, and split them.
  static JK_DEVICE Stored load_shared(const void* source) {
    return load_with(source, [](const Access* at) { return *at; });
  }
  static JK_DEVICE Stored load_global(const void* source) {
    return load_with(source, [](const Access* at) { return __ldg(at); });
  }
  JK_DEVICE void store_shared(void* target) const {
    store_with(target, [](Access* at, Access bits) { *at = bits; });
  }
  JK_DEVICE void store_global(void* target) const {
    store_with(target, [](Access* at, Access bits) { store_unsplit(at, bits); });
  }

 private:
  static constexpr int kBytes = sizeof(T) * kLength;
  using Access = std::conditional_t<
      kBytes >= 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;
  using Accesses = Vector<Access, kBytes / sizeof(Access)>;

  static JK_DEVICE Stored load_with(const void* source, auto load) {
    Accesses bits;
    repeat<kBytes / sizeof(Access)>(
        [&](int i) { bits[i] = load(static_cast<const Access*>(source) + i); });
    Stored stored;
    memcpy(&stored, &bits, kBytes);
    return stored;
  }

  JK_DEVICE void store_with(void* target, auto store) const {
    Accesses bits;
    memcpy(&bits, this, kBytes);
    repeat<kBytes / sizeof(Access)>(
        [&](int i) { store(static_cast<Access*>(target) + i, bits[i]); });
  }
};

// The elements at the start of `bits`. Only types of which kLength fit there may occur.
template <int kLength, class Bits>
JK_DEVICE Vector<float, kLength> widened(const Bits& bits, ElementType type) {
  Vector<float, kLength> values;
  with_floating_type<sizeof(Bits) / kLength>(type, [&]<class T>() {
    Stored<T, kLength> stored;
    memcpy(&stored, &bits, sizeof stored);
    stored.to(values.values);
  });
  return values;
}

// Writes vector `index` of an array of up to kMaxSize bytes an element, and gives what it wrote.
template <int kMaxSize, int kLength>
JK_DEVICE Vector<float, kLength> store_rounded(Array array, int index,
                                               Vector<float, kLength> values) {
  with_floating_type<kMaxSize>(array.type, [&]<class T>() {
    const auto stored = Stored<T, kLength>::from(values.values);
    stored.store_global(static_cast<T*>(array.data) + index * kLength);
    stored.to(values.values);
  });
  return values;
}

// For numbers of which a row has one. Their type is float32 or float64.
template <class Real>
JK_DEVICE Real load_wide(Array array, int64_t index) {
  if (sizeof(Real) == 8 && array.type == ElementType::kFloat64) {
    return static_cast<const double*>(array.data)[index];
  }
  return static_cast<const float*>(array.data)[index];
}

template <class Real>
JK_DEVICE void store_wide(Array array, int64_t index, Real value) {
  if (sizeof(Real) == 8 && array.type == ElementType::kFloat64) {
    static_cast<double*>(array.data)[index] = value;
  } else {
    static_cast<float*>(array.data)[index] = value;
  }
}

}  // namespace jaxkern

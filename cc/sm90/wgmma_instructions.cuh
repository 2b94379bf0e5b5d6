// The wgmma instruction for each width in use. PTX wants every accumulator register spelled out,
// hence the macros; nothing outside this file sees them.
#pragma once

#include "common/fp8.cuh"
#include "common/fragment.cuh"

namespace jaxkern::sm90 {

// d (+)= a * b for 64 rows, kColumns columns and a K of 16. `a` is a descriptor or four registers.
template <class T, int kColumns>
struct Wgmma;

// clang-format off
#define JK_NAMES_4 "%0, %1, %2, %3"
#define JK_NAMES_8 JK_NAMES_4 ", %4, %5, %6, %7"
#define JK_NAMES_16 JK_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JK_NAMES_24 JK_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define JK_NAMES_32 JK_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define JK_NAMES_36 JK_NAMES_32 ", %32, %33, %34, %35"
#define JK_NAMES_40 JK_NAMES_36 ", %36, %37, %38, %39"
#define JK_NAMES_48 JK_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define JK_NAMES_56 JK_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define JK_NAMES_64 JK_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define JK_NAMES_72 JK_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define JK_NAMES_80 JK_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define JK_NAMES_88 JK_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define JK_NAMES_96 JK_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define JK_NAMES_104 JK_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define JK_NAMES_112 JK_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define JK_NAMES_120 JK_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define JK_NAMES_128 JK_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define JK_BIND_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JK_BIND_EIGHT(i) JK_BIND_FOUR(i), JK_BIND_FOUR(i + 4)
#define JK_BIND_4 JK_BIND_FOUR(0)
#define JK_BIND_8 JK_BIND_EIGHT(0)
#define JK_BIND_16 JK_BIND_8, JK_BIND_EIGHT(8)
#define JK_BIND_24 JK_BIND_16, JK_BIND_EIGHT(16)
#define JK_BIND_32 JK_BIND_24, JK_BIND_EIGHT(24)
#define JK_BIND_36 JK_BIND_32, JK_BIND_FOUR(32)
#define JK_BIND_40 JK_BIND_32, JK_BIND_EIGHT(32)
#define JK_BIND_48 JK_BIND_40, JK_BIND_EIGHT(40)
#define JK_BIND_56 JK_BIND_48, JK_BIND_EIGHT(48)
#define JK_BIND_64 JK_BIND_56, JK_BIND_EIGHT(56)
#define JK_BIND_72 JK_BIND_64, JK_BIND_EIGHT(64)
#define JK_BIND_80 JK_BIND_72, JK_BIND_EIGHT(72)
#define JK_BIND_88 JK_BIND_80, JK_BIND_EIGHT(80)
#define JK_BIND_96 JK_BIND_88, JK_BIND_EIGHT(88)
#define JK_BIND_104 JK_BIND_96, JK_BIND_EIGHT(96)
#define JK_BIND_112 JK_BIND_104, JK_BIND_EIGHT(104)
#define JK_BIND_120 JK_BIND_112, JK_BIND_EIGHT(112)
#define JK_BIND_128 JK_BIND_120, JK_BIND_EIGHT(120)

#define JK_OPENING(TYPE, COLUMNS, SIZE, ADDS) \
  "{\n.reg .pred adds;\nsetp.ne.b32 adds, %" #ADDS ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" JK_NAMES_##SIZE "}, "

// SIZE accumulators are operands 0 to SIZE - 1; the later arguments number the operands after them.
#define JK_WGMMA_OF(T, TYPE, COLUMNS, SIZE, B, B_FLAG, A0, A1, A2, A3) \
  template <> \
  struct Wgmma<T, COLUMNS> { \
    template <bool kSumsRowsOfA, bool kSumsRowsOfB> \
    static JK_DEVICE void issue(float (&d)[SIZE], uint64_t a, uint64_t b, bool adds) { \
      asm volatile(JK_OPENING(TYPE, COLUMNS, SIZE, SIZE) \
                   "%" #A0 ", %" #B ", adds, 1, 1, %" #A1 ", %" #B_FLAG ";\n}" \
                   : JK_BIND_##SIZE \
                   : "r"(int{adds}), "l"(b), "n"(int{kSumsRowsOfB}), \
                     "l"(a), "n"(int{kSumsRowsOfA})); \
    } \
    template <bool kSumsRowsOfB> \
    static JK_DEVICE void issue(float (&d)[SIZE], const uint32_t* a, uint64_t b, bool adds) { \
      asm volatile(JK_OPENING(TYPE, COLUMNS, SIZE, SIZE) \
                   "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", adds, 1, 1, %" #B_FLAG ";\n}" \
                   : JK_BIND_##SIZE \
                   : "r"(int{adds}), "l"(b), "n"(int{kSumsRowsOfB}), \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    } \
  };

#define JK_WGMMA(...) \
  JK_WGMMA_OF(bfloat16, "bf16", __VA_ARGS__) JK_WGMMA_OF(float16, "f16", __VA_ARGS__)

JK_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
JK_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
JK_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
JK_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
JK_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
JK_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
JK_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
JK_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
JK_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
JK_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// With a K of 32, which is as many bytes. Neither operand can be transposed.
template <>
struct Wgmma<float8, 128> {
  template <bool kSumsRowsOfA, bool kSumsRowsOfB>
  static JK_DEVICE void issue(float (&d)[64], uint64_t a, uint64_t b, bool adds) {
    static_assert(!kSumsRowsOfA && !kSumsRowsOfB);
    asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %64, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" JK_NAMES_64 "}, "
                 "%65, %66, adds, 1, 1;\n}"
                 : JK_BIND_64
                 : "r"(int{adds}), "l"(a), "l"(b));
  }
};
// clang-format on

}  // namespace jaxkern::sm90

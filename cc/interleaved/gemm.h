// Batched GEMMs that read and write strided matrices where they lie.
#pragma once

#include <cstdint>
#include <span>

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern::interleaved {

// Rows, columns and the K dimension are counted in 32 bits.
inline constexpr int64_t kTooLong = 1 << 30;

// One row-major matrix for each pair of an outer and an inner index. Every row starts a multiple of
// its own length past a 16-byte boundary, so that length alone decides how it can be accessed.
struct Matrices {
  void* data;
  int64_t outer_stride;
  int64_t inner_stride;
  int64_t row_stride;
};

// The operand that is stored as the transpose of what is multiplied.
enum class Transposed { kNeither, kLeft, kRight };

// result[rows, columns] = scale * left[rows, depth] @ right[depth, columns]
struct Gemm {
  Matrices result, left, right;
  Transposed transposed;
  int rows, columns, depth;
  float scale = 1;
  // Matrices of the result's shape that lie side by side with it. It is part 0; the others get 0.
  Range parts = {0, 1};
};

struct Batch {
  int64_t outer;
  int64_t inner;
  ElementType type;        // Of all matrices, and of at most 32 bits.
  bool highest_precision;  // For float32, which is otherwise multiplied as TF32.
};

inline constexpr int kMaxGemms = 2;

// One launch, in which the GEMMs of a batch entry run together and share operands in L2.
void launch_gemms(const Batch& batch, std::span<const Gemm> gemms, cudaStream_t stream);

}  // namespace jaxkern::interleaved

// GEMMs on e4m3 operands with a scale for each run of 128 along K, and the pass that makes those.
//
// A matrix is cut into blocks of 128 x 128, and each is stored as the tensor cores read it, so a
// GEMM copies plain bytes. By rows, a block has a scale for each row and serves sums over the
// matrix's columns. By columns it is transposed first, and serves sums over the rows.
#pragma once

#include "gemm/tile_scheduler.h"

namespace jaxkern::gemm::fp8 {

inline constexpr int kBlockSize = 128;

struct Block {
  uint8_t codes[kBlockSize][kBlockSize];  // Swizzled as in a Tile, and zero past the edges.
  float scales[kBlockSize];               // A weight's are all the same.
};

// A band is a row of blocks, and each group starts a new one. Where sizes vary, the bands of a
// group follow from its first row alone, with room to spare.
JK_HOST_DEVICE int band_of(const Groups& groups, const WorkTile& tile, int row) {
  if (groups.sizes) return row / kBlockSize + tile.group;
  const int entry = tile.group / 2;
  return entry * ceil_div(groups.rows, kBlockSize) + (row - entry * groups.rows) / kBlockSize;
}

inline int64_t bands_for(const Groups& groups) {
  const int64_t entries = groups.entries;
  return groups.sizes ? entries * groups.rows / kBlockSize + entries * (groups.count + 1)
                      : entries * ceil_div(groups.rows, kBlockSize);
}

// The activation of a product of 16 bits, as the next GEMM takes it. Beside one, a Store's `out` is
// optional. For a gate, that and the bias are pairs, like b.
struct Hidden {
  Activation activation = Activation::kIdentity;
  Block* by_rows = nullptr;
};

// The operands are Blocks, with strides in those. Under kNN `b` is by columns, under kTN both are,
// and all others are by rows. `type` is the output's.
void launch_gemm(const Problem& problem, const Store& epilogue, Launch where, Hidden hidden = {});

// A block's columns have this many partial sums of a factor's gradient.
inline constexpr int kDotsPerBlock = 2;

// Rounds to `type`, and then to e4m3: x, or what the epilogues of the same names make of it.
struct Quantize {
  enum class Kind { kPlain, kWeight, kActivate, kActivationGrad };

  // Any of these may be absent.
  struct Target {
    Block *by_rows, *by_columns;
    int band_stride;
    Matrices floats;
  };

  Kind kind;
  ElementType type;
  Groups groups;
  int columns;
  Operand x;  // Its row indices are those of the factors too.
  Activation activation = Activation::kIdentity;
  Matrices out_grad = {};
  const float* factors = nullptr;
  float* factors_grad = nullptr;
  // Under kActivationGrad, for the gradients of the gate and of up, and for the activation.
  Target targets[3] = {};
};

void launch_quantize(const Quantize& job, Launch where);

}  // namespace jaxkern::gemm::fp8

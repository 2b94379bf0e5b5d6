// One step's operands in shared memory, and where they come from.
#pragma once

#include <type_traits>

#include "gemm/tile_scheduler.h"

namespace jaxkern::gemm {

// Operands lie in shared memory as in global memory. b comes in two sides, one after the other.
template <Layout kLayout, template <class, int, int> class Tile, class T, int kRows, int kColumns,
          int kDepth>
struct Stage {
  static constexpr int kSideColumns = kColumns / 2;
  using A =
      std::conditional_t<kLayout == Layout::kTN, Tile<T, kDepth, kRows>, Tile<T, kRows, kDepth>>;
  using Side = std::conditional_t<kLayout == Layout::kNT, Tile<T, kSideColumns, kDepth>,
                                  Tile<T, kDepth, kSideColumns>>;
  A a;
  Side b[2];

  JK_DEVICE const auto& both_sides() const {
    using B = std::conditional_t<kLayout == Layout::kNT, Tile<T, kColumns, kDepth>,
                                 Tile<T, kDepth, kColumns>>;
    return reinterpret_cast<const B&>(b);
  }

  // Of a pair that is summed, the parts take turns.
  struct Step {
    int part, k;  // The latter counts from the tile's first.

    JK_DEVICE Step(const Problem& problem, int index) {
      const bool has_parts = kLayout == Layout::kNT && problem.a.is_pair();
      part = has_parts ? index % 2 : 0;
      k = (has_parts ? index / 2 : index) * kDepth;
    }
  };

  struct SideSource {
    int part, first_n;

    JK_DEVICE SideSource(const Problem& problem, const WorkTile& tile, Step step, int side) {
      const bool is_gated = kLayout == Layout::kNN && problem.b.is_pair();
      part = is_gated ? side : step.part;
      first_n = tile.first_n + (is_gated ? 0 : side * kSideColumns);
    }
  };
};

}  // namespace jaxkern::gemm

// An activation or a gate in the epilogue.
//
// It starts from the rounded preactivation, as it would in a kernel of its own. So it can be
// deferred, and the backward pass finds the very same values again.
#pragma once

#include "common/activation.cuh"
#include "gemm/epilogue/deferred.cuh"

namespace jaxkern::gemm {

template <class T, int kColumns>
class Epilogue<Activate, T, kColumns> {
 public:
  using Rounded = T;
  static constexpr int kSides = 2;  // The gate's columns, and the same of up.

  JK_DEVICE explicit Epilogue(const Activate& options) : options_(options) {}

  JK_DEVICE const int* row_indices() const { return options_.row_indices; }

  JK_DEVICE bool prepare(Fragment<kColumns>& sums, Patch patch, const int (&)[2]) const {
    if (!options_.bias.parts[0] || patch.matrix < 0) return true;
    repeat<kSides>([&](int side) {
      const int column = patch.first_column + offset_of(side);
      add_bias<kSideColumns>(sums, side * kSideColumns,
                             options_.bias.at<float>(part_of(side), patch.matrix, column),
                             patch.n - column);
    });
    return true;
  }

  JK_DEVICE void finish(Cell cell, const Run<T> (&runs)[kSides]) const {
    if (options_.preactivation.parts[0]) {
      repeat<kSides>([&](int side) {
        const int column = cell.column + offset_of(side);
        store_run(offset_of(side) < cell.room,
                  options_.preactivation.at<T>(part_of(side), cell.indexed_row, column),
                  runs[side]);
      });
    }
    // Without a gate, each side meets ones in its turn.
    const auto up = options_.is_gated ? widened(runs[1]) : Vector<float, kRunLength>::all(1);
    Run<T> input = runs[0];
#pragma unroll 1
    for (int offset = 0; offset <= offset_of(1); offset += kSideColumns, input = runs[1]) {
      auto values = widened(input);
      with_gate(options_.activation, [&]<class G>() {
        repeat<kRunLength>([&](int i) { values[i] = G::value(values[i], up[i]); });
      });
      store_run(offset < cell.room, options_.out.at<T>(0, cell.row, cell.column + offset),
                Run<T>::from(values.values));
    }
  }

 private:
  static constexpr int kSideColumns = kColumns / 2;

  JK_DEVICE int part_of(int side) const { return options_.is_gated ? side : 0; }
  JK_DEVICE int offset_of(int side) const { return options_.is_gated ? 0 : side * kSideColumns; }

  const Activate& options_;
};

}  // namespace jaxkern::gemm

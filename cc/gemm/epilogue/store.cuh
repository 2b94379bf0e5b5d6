// The plain epilogue: a bias, and rows that may be scattered.
#pragma once

#include "gemm/epilogue/deferred.cuh"

namespace jaxkern::gemm {

template <class T, int kColumns>
class Epilogue<Store, T, kColumns> {
 public:
  using Rounded = T;
  static constexpr int kSides = 2;

  JK_DEVICE explicit Epilogue(const Store& options) : options_(options) {}

  JK_DEVICE const int* row_indices() const { return options_.row_indices; }

  JK_DEVICE bool prepare(Fragment<kColumns>& sums, Patch patch, const int (&)[2]) const {
    const int columns = patch.n - patch.first_column;
    if (options_.bias.parts[0] && patch.matrix >= 0) {
      add_bias<kColumns>(sums, 0, options_.bias.at<float>(0, patch.matrix, patch.first_column),
                         columns);
    }
    if (sizeof(T) == 4 || !options_.is_float32) return true;
    // These take too many registers to wait.
    store(sums, {1, 1},
          MatrixView<float>{options_.out.at<float>(0, patch.first_row, patch.first_column),
                            options_.out.row_stride, patch.rows, columns});
    return false;
  }

  JK_DEVICE void finish(Cell cell, const Run<T> (&runs)[kSides]) const {
    T* target = options_.out.at<T>(0, cell.indexed_row, cell.column);
    repeat<kSides>([&](int side) {
      const int offset = side * kColumns / 2;
      store_run(offset < cell.room, target + offset, runs[side]);
    });
  }

 private:
  const Store& options_;
};

}  // namespace jaxkern::gemm

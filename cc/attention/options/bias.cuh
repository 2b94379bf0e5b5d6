// Reads a patch of the bias from global memory, straight into the layout of a Fragment.
#pragma once

#include "attention/options/patch.cuh"
#include "common/vector.cuh"

namespace jaxkern::attention {

// One head's bias. Indices are clamped, which serves broadcast axes and ragged edges alike.
template <class Element>
class BiasMatrix {
 public:
  JK_DEVICE BiasMatrix(const Problem& problem, int sequence)
      : bias_(problem.bias),
        keys_(problem.sizes.keys),
        data_(static_cast<const Element*>(bias_.data) +
              int64_t{bias_.of_sequence(sequence)} * bias_.rows * bias_.columns) {}

  // Calls visit(score, bias), at least for the keys that exist.
  template <int kColumns, class Visit>
  JK_DEVICE void for_each(Patch<Rows::kQueries> patch, Fragment<kColumns>& scores,
                          Visit visit) const {
    const Element* rows[2] = {row_of(patch.row(0)), row_of(patch.row(1))};
    const auto visit_pair = [&](int half, int column, float2 pair) {
      if (column >= kColumns) return;
      visit(scores.values[column / 2 + 2 * half], pair.x);
      visit(scores.values[column / 2 + 2 * half + 1], pair.y);
    };
    // The branch keeps the compiler from starting more loads at once than registers can hold.
    constexpr int kAtOnce = (kColumns < 128 ? 128 : 256) / sizeof(Element);
#pragma unroll
    for (int first = 0; first < kColumns; first += kAtOnce) {
      if (first > 0 && patch.first_column + first >= keys_) break;
#pragma unroll
      for (int column = first; column < std::min(first + kAtOnce, kColumns); column += 32) {
        repeat<2>([&](int half) {
          if constexpr (sizeof(Element) == 4) {
            repeat<4>([&](int i) {
              const int own = column + 8 * i;
              visit_pair(half, own, load<float2>(rows[half], patch.column(own)));
            });
          } else {
            const int key = patch.first_column + column + 8 * lane_in_quad();
            const uint4 pairs = quad_transpose(load<uint4>(rows[half], key));
            visit_pair(half, column, unpack_pair<Element>(pairs.x));
            visit_pair(half, column + 8, unpack_pair<Element>(pairs.y));
            visit_pair(half, column + 16, unpack_pair<Element>(pairs.z));
            visit_pair(half, column + 24, unpack_pair<Element>(pairs.w));
          }
        });
      }
    }
  }

  template <int kColumns, class Visit>
  JK_DEVICE void for_each(Patch<Rows::kKeys> patch, Fragment<kColumns>& scores, Visit visit) const {
    scores.for_each([&](float& score, int half, int column) {
      visit(score, float(load<Element>(row_of(patch.column(column)), patch.row(half))));
    });
  }

  // Touches each line of a patch, so that it is near by the time that the scores are ready.
  template <int kColumns, Rows kRows>
  JK_DEVICE void prefetch(Patch<kRows> patch) const {
    constexpr int kQueries = patch.kIsTransposed ? kColumns : kSlabRows;
    constexpr int kKeysPerLine = 128 / sizeof(Element);
    constexpr int kLines = patch.kIsTransposed ? 1 : ceil_div(kColumns, kKeysPerLine);
#pragma unroll
    for (int first = 0; first < kQueries * kLines; first += kWarpSize) {
      const uint32_t line = (first + lane_index()) % uint32_t{kQueries * kLines};
      const int key = min(patch.first_key() + line / kQueries * kKeysPerLine, bias_.columns - 1);
      asm volatile(
          "prefetch.global.L1 [%0];" ::"l"(row_of(patch.first_query() + line % kQueries) + key));
    }
  }

 private:
  JK_DEVICE const Element* row_of(int query) const {
    return data_ + int64_t{min(query, bias_.rows - 1)} * bias_.columns;
  }

  template <class Vector>
  JK_DEVICE Vector load(const Element* row, int key) const {
    constexpr int kLength = sizeof(Vector) / sizeof(Element);
    return __ldg(reinterpret_cast<const Vector*>(row + min(key, bias_.columns - kLength)));
  }

  const Matrices& bias_;
  const int keys_;
  const Element* data_;
};

// The bias, if there is one, where the caller left it. It has the inputs' type T, or float32.
class GlobalBias {
 public:
  static JK_DEVICE bool is_given(const Problem& problem) { return bool(problem.bias); }

  template <class T, Rows kRows, int kColumns, class Visit>
  static JK_DEVICE void for_each(const Problem& problem, Patch<kRows> patch,
                                 Fragment<kColumns>& scores, Visit visit) {
    with_matrix<T>(problem, patch, [&](const auto& bias) { bias.for_each(patch, scores, visit); });
  }

  template <class T, int kColumns, Rows kRows>
  static JK_DEVICE void prefetch(const Problem& problem, Patch<kRows> patch) {
    if (!problem.bias) return;
    with_matrix<T>(problem, patch,
                   [&](const auto& bias) { bias.template prefetch<kColumns>(patch); });
  }

 private:
  template <class T, Rows kRows, class Run>
  static JK_DEVICE void with_matrix(const Problem& problem, Patch<kRows> patch, Run run) {
    const int sequence = problem.sequence(patch.batch, patch.head);
    if (sizeof(T) == 4 || problem.bias_is_float32) {
      run(BiasMatrix<float>(problem, sequence));
    } else {
      run(BiasMatrix<T>(problem, sequence));
    }
  }
};

// For a kernel that never has one.
struct NoBias {
  static JK_DEVICE bool is_given(const Problem&) { return false; }

  template <class T>
  JK_DEVICE void for_each(const Problem&, auto, auto&, auto) const {}
};

}  // namespace jaxkern::attention

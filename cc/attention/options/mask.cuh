// Masking: puts `filler` in the place of the scores that a query does not see, whatever they hold.
#pragma once

#include "attention/options/patch.cuh"

namespace jaxkern::attention {

// The columns that all rows of a patch see, counted from its first.
template <Rows kRows>
JK_DEVICE Range common_columns(const Band& band, Patch<kRows> patch) {
  return band.common_columns({patch.first_row, patch.first_row + kSlabRows})
      .relative_to(patch.first_column);
}

template <int kColumns, Rows kRows>
JK_DEVICE bool is_on_edge(const Band& band, Patch<kRows> patch) {
  const Range common = common_columns(band, patch);
  return common.end < kColumns || common.begin > 0;
}

template <Rows kRows, int kColumns>
JK_DEVICE void apply_band_mask(const Band& band, Patch<kRows> patch, Fragment<kColumns>& scores,
                               float filler) {
  const auto visible = [&](int half) {
    return band.columns_of(patch.row(half)).relative_to(patch.column());
  };
  const Range common = common_columns(band, patch);
  if (common.end < kColumns) {
    scores.for_each([&](float& score, int half, int column) {
      if (column >= visible(half).end) score = filler;
    });
  }
  if (common.begin > 0) {
    scores.for_each([&](float& score, int half, int column) {
      if (column < visible(half).begin) score = filler;
    });
  }
}

template <Rows kRows, int kColumns>
JK_DEVICE void apply_dense_mask(const MaskBits& bits, int matrix, Patch<kRows> patch,
                                Fragment<kColumns>& scores, float filler) {
  // Two words of each square, shifted so that this lane's bits have fixed places.
  uint32_t words[kColumns / kSlabRows][2];
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    const int column = patch.first_column + i / 2 * kSlabRows;
    if constexpr (patch.kIsTransposed) {
      const auto* pairs = reinterpret_cast<uint32_t*>(bits.square(matrix, column, patch.first_row));
      words[i / 2][i % 2] = __ldg(pairs + i % 2 * 4 + lane_in_quad()) >> quad_index();
    } else {
      const uint16_t* rows = bits.square(matrix, patch.first_row, column);
      words[i / 2][i % 2] = __ldg(rows + fragment_row(i % 2)) >> fragment_first_column();
    }
  }
  scores.for_each([&](float& score, int half, int column) {
    const uint32_t* square = words[column / kSlabRows];
    const bool is_visible = patch.kIsTransposed
                                ? square[column / 8 % 2] & 1u << (column % 2 * 16 + half * 8)
                                : square[half] & 1u << column % kSlabRows;
    if (!is_visible) score = filler;
  });
}

template <Rows kRows, int kColumns>
JK_DEVICE void apply_segment_mask(const Problem& problem, Patch<kRows> patch,
                                  Fragment<kColumns>& scores, float filler) {
  const auto ids = [&](const int* segments, int length) {
    const int* own = segments + int64_t{patch.batch} * length;
    return [=](int token) -> uint32_t { return __ldg(own + min(token, length - 1)); };
  };
  patch.for_each_with_words(scores, ids(problem.query_segments, problem.sizes.queries),
                            ids(problem.key_segments, problem.sizes.keys),
                            [=](float& score, uint32_t a, uint32_t b) {
                              if (a != b) score = filler;
                            });
}

// For a Block that is mixed.
template <Rows kRows, int kColumns>
JK_DEVICE void apply_sparse_masks(const Problem& problem, const MaskBits& bits, Patch<kRows> patch,
                                  Fragment<kColumns>& scores, float filler) {
  if (problem.mask) {
    const int matrix = problem.mask.of_sequence(problem.sequence(patch.batch, patch.head));
    apply_dense_mask(bits, matrix, patch, scores, filler);
  }
  if (problem.query_segments) apply_segment_mask(problem, patch, scores, filler);
}

}  // namespace jaxkern::attention

// Masking: puts `filler` in the place of the scores that a query does not see, whatever they hold.
#pragma once

#include <numeric>
#include <type_traits>

#include "attention/options/block_mask.cuh"
#include "attention/options/patch.cuh"
#include "common/vector.cuh"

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

// For kCount squares from the `first` on. load(square, index) gives one of a square's words: of 16
// bits, or for transposed scores of 32.
template <bool kIsTransposed, int kCount, int kColumns>
JK_DEVICE void apply_squares(Fragment<kColumns>& scores, int first, float filler, auto load) {
  // Two words of each square, shifted so that this lane's bits have fixed places.
  uint32_t words[kCount][2];
  repeat<2 * kCount>([&](int i) {
    words[i / 2][i % 2] = kIsTransposed
                              ? load(i / 2, i % 2 * 4 + lane_in_quad()) >> quad_index()
                              : load(i / 2, fragment_row(i % 2)) >> fragment_first_column();
  });
  scores.for_each([&](float& score, int half, int column) {
    if (!Range{first, first + kCount}.contains(column / kSlabRows)) return;
    const uint32_t* square = words[column / kSlabRows - first];
    const bool is_visible = kIsTransposed
                                ? square[column / 8 % 2] & 1u << (column % 2 * 16 + half * 8)
                                : square[half] & 1u << column % kSlabRows;
    if (!is_visible) score = filler;
  });
}

// The branches do not meet before the scores, since the widest kernels would then spill.
template <Rows kRows, int kColumns>
JK_DEVICE void apply_mask_bits(const Problem& problem, const MaskBits& packed, Patch<kRows> patch,
                               Fragment<kColumns>& scores, float filler) {
  constexpr int kSquares = kColumns / kSlabRows, kDown = patch.kIsTransposed, kAcross = 1 - kDown;
  using Word = std::conditional_t<kDown, uint32_t, uint16_t>;
  const int matrix = problem.mask.of_sequence(problem.sequence(patch.batch, patch.head));
  const auto query = [&](int square) { return patch.first_query() + kDown * square * kSlabRows; };
  const auto key = [&](int square) { return patch.first_key() + kAcross * square * kSlabRows; };
  if (!problem.block_mask) {
    return apply_squares<kDown, kSquares>(scores, 0, filler, [&](int square, int index) {
      return __ldg(reinterpret_cast<Word*>(packed.square(matrix, query(square), key(square))) +
                   index);
    });
  }
  // A patch starts at a multiple of its width, so a run of this many squares lies in one block.
  constexpr int kRun = std::gcd(kSquares, MaskBlock::kSquares);
  repeat<kSquares / kRun>([&](int run) {
    const int first = run * kRun;
    const MaskBlock block(problem.block_mask, fresh(matrix), fresh(query(first)),
                          fresh(key(first)));
    apply_squares<kDown, kRun>(scores, first, filler, [&](int square, int index) {
      return block.load<Word>(index, kDown * square, kAcross * square);
    });
  });
}

// For a problem with segments.
template <int kColumns, Rows kRows>
JK_DEVICE TokenWords<kColumns> segment_ids(const Problem& problem, Patch<kRows> patch) {
  const auto ids = [&](const int* segments, int length) {
    const int* own = segments + int64_t{patch.batch} * length;
    return [=](int token) -> uint32_t { return __ldg(own + min(token, length - 1)); };
  };
  return patch.template words<kColumns>(ids(problem.query_segments, problem.sizes.queries),
                                        ids(problem.key_segments, problem.sizes.keys));
}

// Calls visit(index in the Fragment) where the query's and the key's ids differ.
template <int kColumns, Rows kRows, class Visit>
JK_DEVICE void for_each_across_segments(const Problem& problem, Patch<kRows> patch, Visit visit) {
  if (!problem.query_segments) return;
  segment_ids<kColumns>(problem, patch).for_each([&](int i, uint32_t a, uint32_t b) {
    if (a != b) visit(i);
  });
}

template <Rows kRows, int kColumns>
JK_DEVICE void apply_segment_mask(const Problem& problem, Patch<kRows> patch,
                                  Fragment<kColumns>& scores, float filler) {
  for_each_across_segments<kColumns>(problem, patch, [&](int i) { scores.values[i] = filler; });
}

// Touches the ids of a patch, so that they are near by the time that the scores are ready.
JK_DEVICE void prefetch_segments(const Problem& problem, Patch<Rows::kQueries> patch) {
  if (!problem.query_segments) return;
  const auto touch = [&](const int* segments, int length, int token) {
    const int* id = segments + int64_t{patch.batch} * length + min(token, length - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(id));
  };
  const int lane = fresh_thread_index() % kWarpSize;
  touch(problem.query_segments, problem.sizes.queries, patch.first_row + lane / 2);
  touch(problem.key_segments, problem.sizes.keys, patch.first_column + 4 * lane);
}

// For a Block that is mixed.
template <Rows kRows, int kColumns>
JK_DEVICE void apply_sparse_masks(const Problem& problem, const MaskBits& bits, Patch<kRows> patch,
                                  Fragment<kColumns>& scores, float filler) {
  if (problem.mask) apply_mask_bits(problem, bits, patch, scores, filler);
  apply_segment_mask(problem, patch, scores, filler);
}

}  // namespace jaxkern::attention

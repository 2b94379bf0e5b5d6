// Runs an epilogue in two parts, so that most of it can hide behind the next tile's MMAs.
//
// The first part works on the float32 accumulators and rounds them, which frees their registers
// for half as many. The second comes a piece at a time, and sees runs: 16 bytes of a row of 16-bit
// numbers in each lane. An epilogue is a class with:
//
//   Rounded                        the type to round to
//   kSides                         1, or 2 for a run from each half of the tile in every piece
//   row_indices()                  null, or an array with a number for each row
//   prepare(accumulators, patch, those numbers)   the first part. False if nothing is left to do
//   Input, fetch(cell, input)      optional: what a piece reads, and the start of its copies
//   finish(cell, runs)             the second part; or finish(locate, runs, input)
//
// Inputs come through shared memory. ptxas would make the next MMA wait for a load into registers.
#pragma once

#include "common/fragment.cuh"
#include "common/vector.cuh"
#include "gemm/tile_scheduler.h"
#include "sm80/async_copy.cuh"

namespace jaxkern::gemm {

inline constexpr int kRunLength = 8;
inline constexpr int kQuadColumns = 4 * kRunLength;

template <class T>
using Run = Stored<T, kRunLength>;

// A warp's 16 rows of the output. Of its rows and columns, as many exist as `rows` and `n` say.
struct Patch {
  int first_row, rows, first_column, n, matrix;

  static JK_DEVICE Patch of(const Problem& problem, const WorkTile& tile, int row_in_tile) {
    const int first_of_matrix = problem.layout == Layout::kTN ? tile.matrix * problem.m : 0;
    return {first_of_matrix + tile.first_m + row_in_tile, tile.rows - row_in_tile, tile.first_n,
            problem.n, tile.matrix};
  }

  // That row or, if it does not exist, the group's last.
  JK_DEVICE int nearest_row(int row) const { return first_row + min(row, rows - 1); }

  // In uniform registers, which are not scarce.
  JK_DEVICE Patch uniform() const {
    return {warp_uniform(first_row), warp_uniform(rows), warp_uniform(first_column), n, matrix};
  }
};

// Where a lane's run of the tile's first side lies.
struct Cell {
  int lane, row, indexed_row, column;
  int room;  // Columns from here to the end of the row, or none if the row does not exist.
  bool ends_segment;
};

template <class T>
JK_DEVICE void store_run(bool condition, T* target, const Run<T>& run) {
  uint4 words[sizeof run / sizeof(uint4)];
  memcpy(words, &run, sizeof run);
  repeat<sizeof run / sizeof(uint4)>(
      [&](int i) { store_if(condition, reinterpret_cast<uint4*>(target) + i, words[i]); });
}

template <class T>
JK_DEVICE Vector<float, kRunLength> widened(const Run<T>& run) {
  Vector<float, kRunLength> values;
  run.to(values.values);
  return values;
}

// For a side or all of a tile, from `first` on. `bias` starts there and has `count` columns.
template <int kWidth, int kColumns>
JK_DEVICE void add_bias(Fragment<kColumns>& sums, int first, const float* bias, int count) {
  repeat<kWidth / 8>([&](int i) {
    const int column = 8 * i + fragment_first_column();
    const float2 pair =
        column < count ? __ldg(reinterpret_cast<const float2*>(bias + column)) : float2{};
    float* four = sums.values + first / 2 + 4 * i;
    four[0] += pair.x, four[1] += pair.y, four[2] += pair.x, four[3] += pair.y;
  });
}

template <class Epilogue>
struct InputOf {
  struct Type {};
};

template <class Epilogue>
  requires requires { typename Epilogue::Input; }
struct InputOf<Epilogue> {
  using Type = typename Epilogue::Input;
};

// For each tile in turn: expect(), the MMAs, take(), and then advance() until nothing is pending.
template <class Epilogue, int kColumns>
class Deferred {
  using T = typename Epilogue::Rounded;
  using Input = typename InputOf<Epilogue>::Type;
  static constexpr int kSides = Epilogue::kSides;
  static constexpr int kPiecesPerRow = kColumns / kQuadColumns / kSides;
  static constexpr bool kFetches = !std::is_empty_v<Input>;

 public:
  static constexpr int kPieces = 2 * kPiecesPerRow;

  // A warp's shared memory. Each lane reads only what it has copied.
  struct Inbox {
    Input inputs[2];
    int indexed_rows[2][2][kWarpSize];  // Of two tiles, for each half.
  };

  template <class Options>
  JK_DEVICE Deferred(const Options& options, const Problem& problem, Inbox& inbox)
      : epilogue_(options), n_(problem.n), inbox_(inbox) {}

  JK_DEVICE bool is_pending() const { return next_ < kPieces; }

  JK_DEVICE void expect(Patch patch) {
    const int* indices = epilogue_.row_indices();
    if (!indices) return;
    repeat<2>([&](int half) {
      sm80::copy_async<sizeof(int)>(inbox_.indexed_rows[tile_parity_ ^ 1][half] + lane_index(),
                                    indices + patch.nearest_row(fragment_row(half)));
    });
  }

  // Nothing may be pending.
  JK_DEVICE void take(Fragment<kColumns>& sums, Content content, Patch patch) {
    patch_ = patch;
    sm80::wait_for_copies();
    tile_parity_ ^= 1;
    fetch(0);
    if (content != Content::kProduct) {
      const float fill = content == Content::kZeros ? 0 : NAN;
      sums.for_each([=](float& sum, int, int) { sum = fill; });
      patch.matrix = -1;  // So no bias applies.
    }
    const int indexed_rows[] = {indexed_row(0, lane_index()), indexed_row(1, lane_index())};
    next_ = epilogue_.prepare(sums, patch, indexed_rows) ? 0 : kPieces;
    repeat<kPieces * kSides>([&](int i) {
      const int piece = i / kSides, half = piece / kPiecesPerRow;
      const int column = i % kSides * (kColumns / 2) + piece % kPiecesPerRow * kQuadColumns;
      float values[kRunLength];
      repeat<kRunLength>(
          [&](int j) { values[j] = sums.values[column / 2 + j / 2 * 4 + 2 * half + j % 2]; });
      runs_[i] = Run<T>::from(values);
    });
  }

  // One piece. Moving the others up lets a loop run this, although registers have no index.
  JK_DEVICE void advance() {
    fetch(next_ + 1);
    Run<T> piece[kSides];
    repeat<kSides>([&](int side) { piece[side] = adjacent(runs_[side]); });
    if constexpr (kFetches) {
      sm80::wait_for_groups<1>();
      // The cell is worked out after the arithmetic, which needs its registers.
      epilogue_.finish([&] { return cell(next_); }, piece, inbox_.inputs[next_ & 1]);
    } else {
      epilogue_.finish(cell(next_), piece);
    }
    __syncwarp();
    repeat<(kPieces - 1) * kSides>([&](int i) { runs_[i] = runs_[i + kSides]; });
    ++next_;
  }

  JK_DEVICE void drain() {
#pragma unroll 1
    while (is_pending()) advance();
  }

 private:
  JK_DEVICE void fetch(int piece) {
    if constexpr (kFetches) {
      if (piece < kPieces) epilogue_.fetch(cell(piece), inbox_.inputs[piece & 1]);
      sm80::commit_copies();
    }
  }

  // From a pair in each 8 of the quad's columns to 8 columns in a row.
  static JK_DEVICE Run<T> adjacent(Run<T> run) {
    constexpr int kWords = sizeof(T) / 2;  // Of a pair.
    uint32_t words[4 * kWords];
    memcpy(words, &run, sizeof run);
    repeat<kWords>([&](int i) {
      uint32_t &x = words[i], &y = words[i + kWords], &z = words[i + 2 * kWords],
               &w = words[i + 3 * kWords];
      const uint4 row = quad_transpose({x, y, z, w});
      x = row.x, y = row.y, z = row.z, w = row.w;
    });
    memcpy(&run, words, sizeof run);
    return run;
  }

  JK_DEVICE int indexed_row(int half, int lane) const {
    return epilogue_.row_indices() ? inbox_.indexed_rows[tile_parity_][half][lane]
                                   : patch_.nearest_row(lane / 4 + 8 * half);
  }

  JK_DEVICE Cell cell(unsigned piece) const {
    const int half = piece >= kPiecesPerRow, offset = piece % kPiecesPerRow * kQuadColumns;
    const int lane = fresh_thread_index() % kWarpSize, row = lane / 4 + 8 * half;
    const int column = patch_.first_column + offset + lane % 4 * kRunLength;
    return {.lane = lane,
            .row = patch_.first_row + row,
            .indexed_row = indexed_row(half, lane),
            .column = column,
            .room = row < patch_.rows ? n_ - column : INT_MIN / 2,
            .ends_segment = (offset + kQuadColumns) % kSegmentColumns == 0};
  }

  Epilogue epilogue_;
  const int& n_;
  Inbox& inbox_;
  Run<T> runs_[kPieces * kSides];
  Patch patch_;
  int tile_parity_ = 0;
  int next_ = kPieces;
};

// The class that runs these options, for operands of type T and tiles of that width.
template <class Options, class T, int kColumns>
class Epilogue;

}  // namespace jaxkern::gemm

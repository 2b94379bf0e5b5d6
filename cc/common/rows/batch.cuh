// One thread's share of a batch of rows: every few vectors of each, parked in shared memory.
//
// Vectors are aligned in memory, wherever a row starts. So arrays of one shape share a layout and
// take 16-byte accesses at any width, and only a row's first and last vector can be partial. The
// rows of a batch start at the same place within a vector, so they also share their weights.
#pragma once

#include "common/rows/broadcast.h"
#include "common/rows/format.cuh"
#include "common/warp.cuh"
#include "sm80/async_copy.cuh"

namespace jaxkern::rowwise {

// An array that is streamed, and a thread's place for it in shared memory. No other thread touches
// that place, so it needs no barrier.
struct Input {
  Array array;
  char* slots;
};

// One of a thread's vectors.
template <class F>
struct Spot {
  using Values = typename F::Values;
  static constexpr int kLength = F::kLength;

  int index;
  int column;   // Of its first element; negative if that belongs to the row before.
  Range shown;  // The elements that lie in the span. It may reach past them on both sides.

  JK_DEVICE bool is_whole() const {
    return F::kIsPlain || (shown.begin <= 0 && shown.end >= kLength);
  }
  JK_DEVICE int count() const {
    return F::kIsPlain ? kLength : min(shown.end, kLength) - max(shown.begin, 0);
  }

  JK_DEVICE void hide(Values& values, typename F::Real filler) const {
    if (is_whole()) return;
    repeat<kLength>([&](int i) { values[i] = shown.contains(i) ? values[i] : filler; });
  }

  // The filler is the last element that is shown.
  JK_DEVICE void hide_behind_last(Values& values) const {
    if (is_whole()) return;
    typename F::Real last = values[0];
    repeat<kLength>([&](int i) { last = i < shown.end ? values[i] : last; });
    hide(values, last);
  }

  // These columns of a floating operand's row that starts at `offset`; 0 outside the span.
  JK_DEVICE Values gather(const Broadcast& operand, int64_t offset) const {
    Values values;
    with_floating_type<sizeof(typename F::Real)>(
        operand.array.type, [&]<class T>() { load<T>(operand, offset).to(&values[0]); });
    return values;
  }

  // Brings the first of them to the cache.
  JK_DEVICE void prefetch(const Broadcast& operand, int64_t offset) const {
    const int64_t byte = (offset + max(column, 0)) * size_of(operand.array.type);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<char*>(operand.array.data) + byte));
  }

  // Calls hide_element(i) wherever a boolean operand is false.
  template <class Hide>
  JK_DEVICE void for_each_masked(const Broadcast& mask, int64_t offset, Hide hide_element) const {
    const auto flags = load<uint8_t>(mask, offset);
    repeat<kLength>([&](int i) {
      if (!flags.words[i]) hide_element(i);
    });
  }

 private:
  template <class T>
  JK_DEVICE Stored<T, kLength> load(const Broadcast& operand, int64_t offset) const {
    const int stride = F::kIsPlain ? 1 : operand.column_stride;
    const int64_t first = offset + column * stride;
    const T* source = static_cast<const T*>(operand.array.data) + first;
    if (stride == 1 && is_whole()) {
      if (F::kIsPlain || first % kLength == 0) return Stored<T, kLength>::load_global(source);
      return Stored<T, kLength>::load_part(source, 1, {0, kLength});
    }
    return Stored<T, kLength>::load_part(source, stride, shown);
  }
};

template <class F, int kRows>
struct Batch {
  using Values = typename F::Values;
  static constexpr int kLength = F::kLength;

  int64_t size;  // Of the whole array.
  int64_t first_row;
  int row_step;
  int rows;  // That exist. The others are neither read nor written.
  int width;
  int first_column, step, end_column;  // Of this thread's vectors.
  Range span;                          // The columns that are read.

  JK_DEVICE int64_t row_index(int row) const { return first_row + row * row_step; }

  template <class Visit>
  JK_DEVICE void for_each_row(Visit visit) const {
    repeat<kRows>([&](int row) {
      if (row < rows) visit(row);
    });
  }

  // Calls visit(spot) for the thread's vectors that touch the span.
  template <class Visit>
  JK_DEVICE void for_each_spot(Visit visit) const {
    const int end = F::kIsPlain ? end_column : min(end_column, span.end);
#pragma unroll 1
    for (int index = 0, column = first_column; column < end; ++index, column += step) {
      if (F::kIsPlain || column + kLength > span.begin)
        visit(Spot<F>{index, column, span.relative_to(column)});
    }
  }

  // And for the others within the row.
  template <class Visit>
  JK_DEVICE void for_each_hidden_spot(Visit visit) const {
    const int end = F::kIsPlain || span.size() == width ? first_column : end_column;
#pragma unroll 1
    for (int column = first_column; column < end; column += step) {
      if (column >= span.end || column + kLength <= span.begin) visit(Spot<F>{0, column, {}});
    }
  }

  JK_DEVICE void fetch(Input input) const {
    F::with_type(input.array.type, [&]<class T>() {
      const auto copy = [&](int row, Spot<F> spot) {
        sm80::copy_async<kLength * sizeof(T)>(slot<T>(input, row, spot),
                                              element<T>(input.array, row, spot));
      };
      // A partial vector is copied with its neighbours, which exist except at the array's end.
      if (rows == kRows && (F::kIsPlain || (row_index(kRows - 1) + 1) * width + kLength <= size)) {
        return for_each_spot(
            [&](Spot<F> spot) { repeat<kRows>([&](int row) { copy(row, spot); }); });
      }
      for_each_spot([&](Spot<F> spot) {
#pragma unroll 1
        for (int row = 0; row < rows; ++row) {
          const int inside = width - spot.column;
          if (inside >= kLength) {
            copy(row, spot);
            continue;
          }
#pragma unroll 1
          for (int i = 0; i < inside; ++i) {
            slot<T>(input, row, spot)[i] = element<T>(input.array, row, spot)[i];
          }
        }
      });
    });
  }

  // Outside the span the values are arbitrary until hidden.
  JK_DEVICE Values read(Input input, int row, Spot<F> spot) const {
    Values values;
    F::with_type(input.array.type, [&]<class T>() {
      Stored<T, kLength>::load_shared(slot<T>(input, row, spot)).to(&values[0]);
    });
    return values;
  }

  // The same vector of a row that started where a vector does. It may then have no elements.
  JK_DEVICE Spot<F> from_row_start(Spot<F> spot) const {
    const int column = round_up(spot.column + kLength, kLength) - kLength;
    return {spot.index, column, span.relative_to(column)};
  }

  // For such a vector, from the caches, by elements.
  JK_DEVICE Values read_again(Array array, int row, Spot<F> spot) const {
    Values values;
    F::with_type(array.type, [&]<class T>() {
      const T* source = element<T>(array, min(row, rows - 1), spot);
      Stored<T, kLength>::load_part(source, 1, spot.shown).to(&values[0]);
    });
    return values;
  }

  // Replaces what was fetched, for later reads.
  JK_DEVICE void replace(Input input, int row, Spot<F> spot, const Values& values) const {
    F::with_type(input.array.type, [&]<class T>() {
      Stored<T, kLength>::from(&values[0]).store_shared(slot<T>(input, row, spot));
    });
  }

  // Writes all of the vector that lies in the row, in the span or not.
  JK_DEVICE void write(Array array, int row, Spot<F> spot, const Values& values) const {
    F::with_type(array.type, [&]<class T>() {
      const auto stored = Stored<T, kLength>::from(&values[0]);
      T* const target = element<T>(array, row, spot);
      if (F::kIsPlain || (spot.column >= 0 && spot.column + kLength <= width)) {
        stored.store_global(target);
      } else {
        stored.store_part(target, Range{0, width}.relative_to(spot.column));
      }
    });
  }

 private:
  template <class T>
  static JK_DEVICE T* slot(Input input, int row, Spot<F> spot) {
    return reinterpret_cast<T*>(input.slots) + (spot.index * kRows + row) * (kWarpSize * kLength);
  }

  template <class T>
  JK_DEVICE T* element(Array array, int row, Spot<F> spot) const {
    return static_cast<T*>(array.data) + row_index(row) * width + spot.column;
  }
};

}  // namespace jaxkern::rowwise

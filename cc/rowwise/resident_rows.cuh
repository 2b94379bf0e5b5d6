// A thread's way through rows of 16-bit elements, in which it keeps its columns.
//
// Each warp copies its strips to a ring in shared memory, some steps ahead, by vectors that are
// aligned in memory. A thread's columns count from the start of the row, so neither its weights nor
// the order of a sum depend on where the row stands. At odd widths it therefore picks single
// elements from the ring, and its results take the same way back.
#pragma once

#include "common/rows/team.cuh"
#include "common/tile.cuh"
#include "rowwise/resident_plan.h"
#include "sm80/async_copy.cuh"

namespace jaxkern::rowwise {

struct Weight {
  Array array;
  int64_t group_stride;
};

// The first inputs are present, and the others null.
template <int kCount>
struct Streams {
  const void* data[kCount];
  int count;
};

JK_DEVICE void store_low_half(void* shared, uint32_t pair) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(shared_address(shared)), "r"(pair) : "memory");
}

template <class T, int kColumns, int kStages, int kInputs>
class ResidentRows {
 public:
  using Values = Vector<float, kColumns>;

  // The first rows are under way when it returns.
  JK_DEVICE ResidentRows(const ResidentPlan& plan, const Streams<kInputs>& inputs, char* shared)
      : plan_(plan), inputs_(inputs), shared_(shared) {
    const auto [cluster, piece] = plan.pieces.divide(blockIdx.x);
    const auto [group, block] = plan.blocks_per_group.divide(cluster);
    const int warp = warp_index();
    const auto [team_set, position] = plan.warps.divide(warp);
    group_ = group, piece_ = piece, first_warp_ = warp - position;
    const int lane_bits = 31 - __clz(lanes());
    row_in_warp_ = lane_index() >> lane_bits;
    warp_row_ = team_set * plan.rows_in_warp;
    rows_left_ = plan.rows - block * plan.teams - warp_row_;

    strip_column_ = (piece * plan.warps.value() + position) * plan.strip;
    strip_columns_ = max(min(plan.width - strip_column_, plan.strip), 0);
    column_ = (lane_index() & (lanes() - 1)) * kRun;
    columns_ = ((strip_columns_ - column_ + lanes() * kRun - 1) >> lane_bits) / kRun * kRun;
    first_ = (int64_t{group + 1} * plan.rows - rows_left_) * plan.width + strip_column_;
    // Without the shuffle, the compiler works this address out anew for each access.
    ring_ = warp_uniform(shared_address(shared) + kResidentExchangeBytes +
                         warp * kStages * inputs.count * kStripBytes);
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(ahead, ahead);
  }

  template <class Statistic>
  JK_DEVICE Team<Statistic> team() const {
    static_assert(sizeof(Exchange<Statistic>) <= kResidentExchangeBytes);
    return {shared_, plan_.lanes, plan_.pieces.value(), first_warp_};
  }

  // The thread's columns of its group's weight.
  JK_DEVICE Values load(Weight weight, float absent) const {
    Values values = Values::all(absent);
    if (!weight.array) return values;
    with_floating_type<4>(weight.array.type, [&]<class W>() {
      const W* const source = element<const W>(
          weight.array.data, group_ * weight.group_stride + strip_column_ + column_);
      Stored<W, kRun> runs[kColumns / kRun] = {};
      for_each_run([&](int i) {
        if (i < columns_)
          runs[i / kRun] = Stored<W, kRun>::load_global(source + unsigned(i * lanes()));
      });
      for_each_run([&](int i) { runs[i / kRun].to(&values[i]); });
    });
    return values;
  }

  // Calls step() once the inputs have arrived. All threads of a cluster make the same number of
  // steps, since they share barriers, so a thread's last row may not exist.
  template <class Step>
  JK_DEVICE void for_each_row(Step step) {
#pragma unroll 1
    do {
      __syncwarp();
      fetch(kStages - 1, stage_ == 0 ? kStages - 1 : stage_ - 1);
      sm80::wait_for_groups<kStages - 1>();
      __syncwarp();
      step();
      stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
      rows_left_ -= plan_.row_step, first_ += plan_.element_step;
    } while (rows_left_ + warp_row_ > 0);
  }

  // The thread's row, now or some steps ahead.
  JK_DEVICE bool has_row(int ahead = 0) const { return row_in_warp_ < rows_left(ahead); }
  JK_DEVICE int64_t row(int ahead = 0) const {
    return int64_t{group_ + 1} * plan_.rows + (row_in_warp_ - rows_left(ahead));
  }
  JK_DEVICE bool leads_row() const { return strip_column_ + column_ == 0 && has_row(); }

  // Calls visit(i) for the values that are elements. The others are arbitrary.
  template <class Visit>
  JK_DEVICE void for_each_element(Visit visit) const {
    const auto is_element = elements();
    repeat<kColumns>([&](int i) {
      if (is_element(i)) visit(i);
    });
  }

  // The lanes of this warp that share the row, and how many elements they have together.
  JK_DEVICE int lanes() const { return min(plan_.lanes, kWarpSize); }
  JK_DEVICE int strip_columns() const { return strip_columns_; }

  JK_DEVICE Values read(int input) const {
    Values values;
    for_each_own_run(input, [&](int i, const T* run) { Run::load_shared(run).to(&values[i]); });
    return values;
  }

  // This uses up what was fetched of `input`.
  JK_DEVICE void write(void* array, const Values& values, int input) const {
    const Strip at = strip(0);
    const auto is_element = elements();
    if constexpr (kIsAligned) {
      T* const target = element<T>(array, at.start + place_in(at));
      for_each_run([&](int i) {
        if (is_element(i)) Run::from(&values[i]).store_global(target + unsigned(i * lanes()));
      });
    } else {
      __syncwarp();
      for_each_own_run(input, [&](int i, T* run) {
        if (is_element(i)) store_low_half(run, pack_pair<T>(values[i], 0));
      });
      __syncwarp();
      const int own = lane_index() * kVectorLength;
      const T* const staged = in_ring(stage_, input, own);
      T* const target = element<T>(array, at.start + own);
      for_each_vector([&](int by) {
        if ((by > 0 || own >= at.elements.begin) && own + by + kVectorLength <= at.elements.end) {
          Stored<T, kVectorLength>::load_shared(staged + by).store_global(target + by);
        }
      });
      // Eight lanes take the first vector, and eight the last. Either may be partial.
      const int last = at.elements.end & -kVectorLength, lane = lane_index();
      const int edge = lane < kVectorLength ? lane : last + lane - kVectorLength;
      if (at.elements.contains(edge)) target[edge - own] = staged[edge - own];
    }
  }

  // After the last row: adds up the teams' sums in the rings' memory, in a fixed order. Each target
  // is [group, block, column], or null.
  template <int kCount>
  JK_DEVICE void write_sums(const Values (&sums)[kCount], float* const (&targets)[kCount]) const {
    const int pitch = plan_.lanes * kColumns, piece_columns = plan_.warps.value() * plan_.strip;
    const int piece_column = piece_ * piece_columns;
    float* const table = reinterpret_cast<float*>(shared_ + kResidentExchangeBytes);
    float* const own = table + (warp_row_ + row_in_warp_) * kCount * pitch +
                       (strip_column_ - piece_column + column_);
    __syncthreads();
    repeat<kCount>([&](int sum) {
      for_each_run([&](int i) {
        if (i >= columns_) return;
        Stored<float, kRun>::from(&sums[sum][i]).store_shared(own + sum * pitch + i * lanes());
      });
    });
    __syncthreads();

    auto* const quads = reinterpret_cast<Vector<float, 4>*>(table);
    const int quads_per_team = kCount * pitch / 4;
#pragma unroll 1
    for (int teams = plan_.teams; teams > 1; teams -= teams / 2) {
#pragma unroll 1
      for (int at = threadIdx.x; at < teams / 2 * quads_per_team; at += blockDim.x) {
        auto total = quads[at];
        const auto other = quads[at + (teams - teams / 2) * quads_per_team];
        repeat<4>([&](int i) { total[i] += other[i]; });
        quads[at] = total;
      }
      __syncthreads();
    }

    const int64_t first = int64_t{plan_.pieces.divide(blockIdx.x).quotient} * plan_.width;
    const int columns = min(plan_.width - piece_column, piece_columns);
#pragma unroll 4
    for (int at = threadIdx.x; at < columns; at += blockDim.x) {
      repeat<kCount>([&](int sum) {
        if (targets[sum]) targets[sum][first + piece_column + at] = table[sum * pitch + at];
      });
    }
  }

 private:
  static constexpr bool kIsAligned = are_vectors(kColumns);
  static constexpr int kVectorLength = 8, kStripBytes = strip_bytes(kColumns);
  // Adjacent columns of a thread. The lanes' runs take turns.
  static constexpr int kRun = kIsAligned ? kVectorLength : 1;
  using Run = Stored<T, kRun>;

  struct Strip {
    int64_t start;   // In the array, of the first vector.
    Range elements;  // From there.
  };

  template <class Visit>
  static JK_DEVICE void for_each_run(Visit visit) {
    repeat<kColumns / kRun>([&](int run) { visit(run * kRun); });
  }

  // Calls visit(i, run) with the place in the ring of each run, from value i on.
  template <class Visit>
  JK_DEVICE void for_each_own_run(int input, Visit visit) const {
    T* const first = in_ring(stage_, input, place_in(strip(0)));
    const auto with_lanes = [&](int lanes) {
      for_each_run([&](int i) { visit(i, first + i * lanes); });
    };
    // Constant strides save an instruction for each element.
    if constexpr (kIsAligned) {
      with_lanes(lanes());
    } else {
      if (plan_.lanes >= 32) return with_lanes(32);
      if (plan_.lanes == 16) return with_lanes(16);
      if (plan_.lanes == 8) return with_lanes(8);
      with_lanes(kFewestOddLanes);
    }
  }

  // Calls visit(by) with the distance from this lane's first vector of a strip to each of them.
  template <class Visit>
  static JK_DEVICE void for_each_vector(Visit visit) {
    repeat<ceil_div(kStripBytes, kWarpSize * 16)>(
        [&](int i) { visit(i * kWarpSize * kVectorLength); });
  }

  // Tells whether value i is an element. Fresh, or the compiler would hold on to predicates.
  JK_DEVICE auto elements() const {
    constexpr int kBits = 28;  // One instruction turns seven into predicates.
    const int runs = columns_ / kRun;
    const int mask = fresh(has_row() ? (1 << min(runs, kBits)) - 1 : 0);
    const int count = kColumns / kRun > kBits ? fresh(has_row() ? runs : 0) : 0;
    return [=](int i) -> bool {
      const int run = i / kRun;
      return run < kBits ? mask & 1 << run : run < count;
    };
  }

  JK_DEVICE int rows_left(int ahead) const { return rows_left_ - ahead * plan_.row_step; }

  JK_DEVICE Strip strip(int ahead) const {
    const int64_t first = first_ + ahead * plan_.element_step;
    const int size = max(min(rows_left(ahead), plan_.rows_in_warp), 0) * strip_columns_;
    const int shift = kIsAligned || size == 0 ? 0 : int(first) & (kVectorLength - 1);
    return {first - shift, {shift, shift + size}};
  }

  // Of the thread's first element.
  JK_DEVICE int place_in(Strip at) const {
    return at.elements.begin + row_in_warp_ * plan_.width + column_;
  }

  // These two are fresh as well, so that accesses nearby only add constants to them.
  JK_DEVICE T* in_ring(int stage, int input, int index) const {
    const int offset = (input * kStages + stage) * kStripBytes + index * int(sizeof(T));
    return static_cast<T*>(shared_pointer(fresh(ring_ + offset)));
  }
  template <class Element>
  static JK_DEVICE Element* element(auto* array, int64_t index) {
    Element* pointer = static_cast<Element*>(array) + index;
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }

  // A vector, or its first `count` elements if those are fewer.
  static JK_DEVICE void copy_front(T* target, const T* source, int count) {
    if (count >= kVectorLength) return sm80::copy_async<16>(target, source);
    Stored<T, kVectorLength>::load_part(source, 1, {0, count}).store_shared(target);
  }

  JK_DEVICE void fetch(int ahead, int stage) const {
    const Strip at = strip(ahead);
    const int own = lane_index() * kVectorLength, left = at.elements.end - own;
    // A partial vector is copied with its neighbours, which exist except at the array's end.
    const bool is_inside = kIsAligned || at.start <= plan_.last_whole_strip;
    repeat<kInputs>([&](int input) {
      if (input > 0 && input >= inputs_.count) return;
      const T* const source = element<const T>(inputs_.data[input], at.start + own);
      T* const target = in_ring(stage, input, own);
      if (is_inside) {
        for_each_vector([&](int by) {
          if (by < left) sm80::copy_async<16>(target + by, source + by);
        });
      } else {
#pragma unroll 1
        for (int by = 0; by < left; by += kWarpSize * kVectorLength) {
          copy_front(target + by, source + by, left - by);
        }
      }
    });
    sm80::commit_copies();
  }

  const ResidentPlan& plan_;
  const Streams<kInputs>& inputs_;
  char* shared_;
  int ring_;       // The warp's address in shared memory.
  int64_t first_;  // In the array, the warp's first element at this step.
  int rows_left_;  // In the group, from the warp's first at this step.
  int group_, piece_, first_warp_;
  int warp_row_, row_in_warp_;        // The warp's first within the block, and the thread's.
  int strip_column_, strip_columns_;  // The warp's first within the row, and their number.
  int column_, columns_;              // The thread's first within the warp's, and their number.
  int stage_ = 0;
};

}  // namespace jaxkern::rowwise

// What the decode kernels share: their walk along the line, their scores, and their results.
#pragma once

#include "common/link.cuh"
#include "common/online_softmax.cuh"
#include "common/runtime.h"
#include "common/scores.cuh"
#include "kv_cache/row_copy.cuh"
#include "kv_cache/split_kv.h"

namespace jaxkern::kv_cache {

struct DecodeParams {
  Decode decode;
  SplitKv split;
  Partials partials;
  Link link;
};

// A long call leaves room for a collective. A short one needs every block to load the memory, and a
// batch-invariant one for its whole chunks to come out even.
inline int usable_blocks(const Decode& decode, int resident) {
  const DecodeSizes& sizes = decode.sizes;
  const double slots = double(sizes.batch) * sizes.key_heads * decode.caches.capacity();
  return slots >= 1 << 20 && !sizes.is_batch_invariant ? leaving_room(resident) : resident;
}

// The line of all sequences' steps. The lanes read 32 sequences at a time.
template <int kStepSlots>
struct Line {
  struct Place {
    int sequence, first_step;
  };

  const Decode& decode;

  JK_DEVICE int length() const {
    int steps = 0;
    for (int sequence = lane_index(); sequence < decode.sizes.batch; sequence += kWarpSize) {
      steps += steps_of(sequence);
    }
    return __shfl_sync(kAllLanes, warp_prefix_sum(steps), kWarpSize - 1);
  }

  // The sequence that has this step, which exists.
  JK_DEVICE Place find(int step) const {
    for (Place place = {0, 0};;) {
      const int sequence = place.sequence + lane_index();
      const int own = sequence < decode.sizes.batch ? steps_of(sequence) : 0;
      const int end = place.first_step + warp_prefix_sum(own);
      const int passed = __popc(__ballot_sync(kAllLanes, end <= step));
      if (passed > 0) place = {place.sequence + passed, __shfl_sync(kAllLanes, end, passed - 1)};
      if (passed < kWarpSize) return place;
    }
  }

 private:
  JK_DEVICE int steps_of(int sequence) const {
    return Live::of(decode, sequence).steps(kStepSlots);
  }
};

// Calls visit(sequence, live, steps, partial) for each partial result of a part. One warp of it
// `reports` to the combine kernel where they are.
template <int kStepSlots>
JK_DEVICE void for_each_partial(const DecodeParams& params, int part, bool reports, auto visit) {
  const Line<kStepSlots> line = {params.decode};
  const int all_steps = line.length(), share = params.split.steps_per_part(all_steps);
  if (part >= ceil_div(all_steps, share)) return;
  const Range own = {part * share, std::min((part + 1) * share, all_steps)};

  for (auto place = line.find(own.begin); place.first_step < own.end; ++place.sequence) {
    const Live live = Live::of(params.decode, place.sequence);
    const Range steps = {place.first_step, place.first_step + live.steps(kStepSlots)};
    const Cuts cuts = params.split.cuts(place.sequence, steps, share);
    const Range partials = cuts.starting_in(own.relative_to(steps.begin));
#pragma unroll 1
    for (int partial = partials.begin; partial < partials.end; ++partial) {
      visit(place.sequence, live, cuts.steps_of(partial), partial);
    }
    if (reports && own.contains(steps.begin) && lane_index() == 0) {
      wait_for_previous();
      params.partials.of_sequence[place.sequence] = cuts.all();
    }
    place.first_step = steps.end;
  }
}

// A warp's piece of one sequence's output. The rows are those of the key head's group.
struct OutputTile {
  int sequence, key_head, first_row, first_column;
};

// Turns the products of a thread's two queries into scores, with -inf for hidden slots.
class ScoreMod {
 public:
  JK_DEVICE ScoreMod(const Decode& decode, const Live& live, OutputTile tile)
      : decode_(decode),
        sequence_(tile.sequence),
        first_new_slot_(live.position),
        scale_((decode.traced_scale ? *decode.traced_scale[tile.sequence] : decode.scale) *
               decode.caches.keys.scale(tile.sequence, tile.key_head)) {
    const int group = decode.sizes.gqa_group_size();
    repeat<2>([&](int half) {
      const int row = tile.first_row + fragment_row(half);
      const int head = tile.key_head * group + row % group;
      own_slot_[half] = live.position + row / group;
      seen_[half] = live.seen_by(row / group, decode.window_left, /*is_causal=*/!decode.new_mask);
      slope_[half] = decode.alibi_slopes ? decode.alibi_slopes[tile.sequence][head] : 0;
    });
  }

  template <int kSlots>
  JK_DEVICE void apply(Fragment<kSlots>& products, int first_slot) const {
    float factor = scale_;
    if (decode_.softcap != 0) {
      saturate(scale_, decode_.softcap, products);
      factor = decode_.softcap;
    }
    const int own_first = first_slot + fragment_first_column();
    products.for_each([&](float& score, int half, int column) {
      const int slot = own_first + column;
      score = with_alibi(score, factor, slope_[half], own_slot_[half] - slot);
      score = seen_[half].contains(slot) ? score : -kInfinity;
    });
    if (decode_.new_mask && first_slot + kSlots > first_new_slot_) {
      apply_new_mask(products, own_first - first_new_slot_);
    }
  }

 private:
  template <int kSlots>
  JK_DEVICE void apply_new_mask(Fragment<kSlots>& scores, int first_token) const {
    const int tokens = decode_.sizes.tokens;
    uint64_t hidden[2];
    repeat<2>([&](int half) {
      const int token = min(own_slot_[half] - first_new_slot_, tokens - 1);
      hidden[half] = ~decode_.new_mask[sequence_ * tokens + token];
    });
    scores.for_each([&](float& score, int half, int column) {
      const unsigned token = first_token + column;
      if (token < 64 && hidden[half] >> token & 1) score = -kInfinity;
    });
  }

  const Decode& decode_;
  int sequence_, first_new_slot_;
  float scale_;
  int own_slot_[2];
  Range seen_[2];
  float slope_[2];
};

// Replaces scores by their weights, and returns the factors for all earlier ones.
template <int kSlots>
JK_DEVICE RowValues to_weights(OnlineSoftmax& softmax, Fragment<kSlots>& scores) {
  constexpr Exponents kExponents = {.scale = 1, .exact_above = 0};
  const RowValues correction = softmax.raise_maximum(scores, kExponents);
  softmax.shift(scores, kExponents);
  softmax.exponentiate(scores);
  return correction;
}

// Where a warp's piece of a partial result goes.
class PartialTile {
 public:
  JK_DEVICE PartialTile(const DecodeParams& params, OutputTile tile, int partial)
      : partials_(params.partials),
        rows_(params.decode.sizes.group_rows() - tile.first_row),
        column_(tile.first_column),
        first_(partials_.index(
            partial, tile.key_head * params.decode.sizes.group_rows() + tile.first_row)) {}

  // A sum of NaN tells of a bad sequence.
  JK_DEVICE void write(Denominators own, bool is_bad) const {
    Denominator* denominators = partials_.denominators + first_;
    store(own.maximum, &denominators->maximum, 2, rows_);
    store(is_bad ? RowValues{NAN, NAN} : own.sum, &denominators->sum, 2, rows_);
  }

  JK_DEVICE MatrixView<float> values() const {
    const int width = partials_.width;
    return {partials_.values + first_ * width + column_, width, rows_, width - column_};
  }

 private:
  const Partials& partials_;
  int rows_, column_;
  int64_t first_;
};

// With this lane naming the tile's `own_row`.
template <class T>
JK_DEVICE ScatteredRows<T> query_rows(const Decode& decode, const Live& live, OutputTile tile,
                                      int own_row, int column) {
  const DecodeSizes& sizes = decode.sizes;
  const int group = sizes.gqa_group_size(), row = tile.first_row + own_row, token = row / group;
  const int64_t first = decode.first_token(tile.sequence) * sizes.heads + tile.key_head * group;
  const T* origin = static_cast<const T*>(decode.query) + first * sizes.head_size + column;
  const int from = token < live.queries ? token * sizes.heads + row % group : Caches::kNoRow;
  return {origin, sizes.head_size, sizes.head_size - column, from};
}

}  // namespace jaxkern::kv_cache

// Decoding's main kernel. Each warp works alone, with tiles and copies of its own and no barrier:
// it holds up to 16 queries of one key head, and streams its part of the live slots past them.
// Only the warps that share a wide latent slot wait for each other.
#pragma once

#include "common/online_softmax.cuh"
#include "kv_cache/row_copy.cuh"
#include "kv_cache/warp_tiles.cuh"
#include "sm80/pipeline.cuh"

namespace jaxkern::kv_cache {

struct DecodeParams {
  Decode decode;
  SplitKv split;
  Partials partials;
};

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
      const float inner = rough_quotient(scale_, decode_.softcap);
      products.for_each([&](float& product, int, int) { product = any_tanh(product * inner); });
      factor = decode_.softcap;
    }
    const int own_first = first_slot + fragment_first_column();
    products.for_each([&](float& score, int half, int column) {
      const int slot = own_first + column;
      const float distance = fabsf(own_slot_[half] - slot);
      score = seen_[half].contains(slot) ? score * factor - slope_[half] * distance : -kInfinity;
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

// The softmax-weighted sum of the values so far.
template <class Gemms, int kColumns>
struct Accumulator {
  Fragment<kColumns> out[1];
  OnlineSoftmax softmax;

  JK_DEVICE Accumulator() { out[0].clear(); }

  template <int kSlots>
  JK_DEVICE void add(Fragment<kSlots> scores, const auto& values) {
    constexpr Exponents kExponents = {.scale = 1, .exact_above = 0};
    out[0].scale_rows(softmax.raise_maximum(scores, kExponents));
    softmax.shift(scores, kExponents);
    softmax.exponentiate(scores);
    Gemms::add_values(out, scores, values);
  }

  // A sum of NaN tells of a bad sequence.
  JK_DEVICE void write(const Partials& partials, int64_t first, int rows, int column,
                       bool is_bad) const {
    auto [maximum, sum] = softmax.denominators();
    if (is_bad) sum = {NAN, NAN};
    Denominator* denominators = partials.denominators + first;
    store(maximum, &denominators->maximum, 2, rows);
    store(sum, &denominators->sum, 2, rows);
    float* values = partials.values + first * partials.width + column;
    Gemms::store_out(out[0], {values, partials.width, rows, partials.width - column});
  }
};

template <class T, int kColumns>
JK_DEVICE void copy_queries(Tile<T, kTileRows, kColumns>& target, const Decode& decode,
                            const Live& live, OutputTile tile, int column) {
  const DecodeSizes& sizes = decode.sizes;
  const int group = sizes.gqa_group_size(), row = tile.first_row + lane_index();
  const int64_t first = decode.first_token(tile.sequence) * sizes.heads + tile.key_head * group;
  const T* origin = static_cast<const T*>(decode.query) + first * sizes.head_size + column;
  const int token = row / group;
  const int from = token < live.queries ? token * sizes.heads + row % group : Caches::kNoRow;
  copy_rows(target, {origin, sizes.head_size, sizes.head_size - column, from});
}

// Copies the keys and values of consecutive steps. Each lane finds one slot of a step, and reads
// its page number a step early to hide the wait.
template <class Tiles>
class StepLoader {
 public:
  JK_DEVICE StepLoader(const Caches& caches, OutputTile tile, Range slots)
      : caches_(caches),
        tile_(tile),
        owner_(caches.owner_of(tile.sequence)),
        slot_(slots.begin + own_slot()),
        end_(slots.end) {
    look_up_page();
  }

  JK_DEVICE void load_next(Tiles& tiles, int stage) {
    const int row = slot_ < end_ ? caches_.row_in(page_, slot_) : Caches::kNoRow;
    missed_ += slot_ < end_ && row == Caches::kNoRow;
    if constexpr (Tiles::kIsLatent) {
      copy(tiles.keys[stage], caches_.keys, row, tile_.first_column);
    } else {
      copy(tiles.keys[stage], caches_.keys, row, 0);
      copy(tiles.values[stage], caches_.values, row, tile_.first_column);
    }
    slot_ += Tiles::kStepSlots;
    look_up_page();
  }

  JK_DEVICE bool met_bad_page() const { return __any_sync(kAllLanes, missed_); }

 private:
  static JK_DEVICE int own_slot() { return lane_index() % Tiles::kStepSlots; }

  JK_DEVICE void look_up_page() {
    if (slot_ < end_) page_ = caches_.page_of(owner_, slot_);
  }

  template <class T, int kRows, int kColumns>
  JK_DEVICE void copy(Tile<T, kRows, kColumns>& tile, const Cache& cache, int row,
                      int column) const {
    if constexpr (sizeof(T) == 4) {
      if (caches_.is_fp8) return copy_elements(tile, rows_of<float8>(cache, row, column));
    }
    copy_rows(tile, rows_of<T>(cache, row, column));
  }

  template <class T>
  JK_DEVICE ScatteredRows<T> rows_of(const Cache& cache, int row, int column) const {
    const T* origin = static_cast<const T*>(cache.data) + tile_.key_head * cache.head_size;
    return {origin + column, caches_.row_size(cache), cache.head_size - column, row};
  }

  const Caches& caches_;
  OutputTile tile_;
  int owner_, slot_, end_, page_ = 0, missed_ = 0;
};

// Leaves the partial result of some of a sequence's steps.
template <class Gemms, class Tiles>
JK_DEVICE void attend(const DecodeParams& params, Tiles* all_tiles, OutputTile tile,
                      const Live& live, Range steps, int partial) {
  constexpr int kStepSlots = Tiles::kStepSlots, kStages = Tiles::kStages;
  Tiles& tiles = all_tiles[warp_index()];
  const Decode& decode = params.decode;
  const int first_slot = live.slots.begin + steps.begin * kStepSlots;

  // The memory gets its work before anything else is set up.
  StepLoader<Tiles> loader(decode.caches, tile, {first_slot, live.slots.end});
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    if (step < steps.size()) loader.load_next(tiles, step);
    if (step == 0) {
      copy_queries(tiles.queries, decode, live, tile, Tiles::kIsLatent ? tile.first_column : 0);
    }
    sm80::commit_copies();
  }

  const ScoreMod score_mod(decode, live, tile);
  Gemms gemms;
  Accumulator<Gemms, Tiles::kValueColumns> accumulator;
#pragma unroll 1
  for (int step = 0; step < steps.size(); ++step) {
    const int stage = step % kStages;
    sm80::wait_for_groups<kStages - 1>();
    __syncwarp();
    if (step == 0) gemms.prepare(tiles.queries, decode.caches.type);
    Fragment<kStepSlots> scores[1];
    scores[0].clear();
    gemms.find_products(scores, tiles.queries, tiles.keys[stage]);
    if constexpr (Tiles::kIsLatent) Tiles::sum_over_warps(all_tiles, scores[0]);
    score_mod.apply(scores[0], first_slot + step * kStepSlots);
    accumulator.add(scores[0], tiles.values_of(stage));
    __syncwarp();
    if (step + kStages < steps.size()) loader.load_next(tiles, stage);
    sm80::commit_copies();
  }

  const int group_rows = decode.sizes.group_rows();
  accumulator.write(
      params.partials, params.partials.index(partial, tile.key_head * group_rows + tile.first_row),
      group_rows - tile.first_row, tile.first_column, loader.met_bad_page() || live.is_bad);
}

template <class Gemms, class Tiles>
__global__ void __launch_bounds__(Tiles::kWarps* kWarpSize, 1)
    decode_parts(const __grid_constant__ DecodeParams params) {
  Tiles* all_tiles = sm80::dynamic_shared<Tiles[Tiles::kWarps]>();
  const SplitKv& split = params.split;
  const int warp = blockIdx.x * Tiles::kWarps + warp_index();
  const int first_column = warp % Tiles::kSharers * Tiles::kValueColumns;
  const int part = warp / Tiles::kSharers / split.warps_per_part;
  const int within = warp / Tiles::kSharers % split.warps_per_part;

  const Line<Tiles::kStepSlots> line = {params.decode};
  const int all_steps = line.length(), share = split.steps_per_part(all_steps);
  if (part >= ceil_div(all_steps, share)) return;
  const Range own = {part * share, std::min((part + 1) * share, all_steps)};

  for (auto place = line.find(own.begin); place.first_step < own.end; ++place.sequence) {
    const Live live = Live::of(params.decode, place.sequence);
    const Range steps = {place.first_step, place.first_step + live.steps(Tiles::kStepSlots)};
    const OutputTile tile = {place.sequence, within / split.tiles, within % split.tiles * kTileRows,
                             first_column};
    const Cuts cuts = split.cuts(place.sequence, steps, share);
    const Range partials = cuts.starting_in(own.relative_to(steps.begin));
#pragma unroll 1
    for (int partial = partials.begin; partial < partials.end; ++partial) {
      attend<Gemms>(params, all_tiles, tile, live, cuts.steps_of(partial), partial);
    }
    if (own.contains(steps.begin) && within == 0 && lane_index() == 0) {
      params.partials.of_sequence[place.sequence] = cuts.all();
    }
    place.first_step = steps.end;
  }
}

template <class Gemms, class Tiles>
void launch_parts(const Decode& decode, const Partials& partials, cudaStream_t stream) {
  const auto kernel = decode_parts<Gemms, Tiles>;
  LaunchShape shape = {1, Tiles::kWarps * kWarpSize, Tiles::kWarps * sizeof(Tiles)};
  const int resident = leaving_room(resident_blocks(reinterpret_cast<const void*>(kernel), shape));
  const int warps =
      std::min(resident * Tiles::kWarps, multiprocessor_count() * Tiles::kWarpsPerMultiprocessor);
  const SplitKv split = SplitKv::over(warps / Tiles::kSharers, decode.sizes);
  shape.blocks =
      ceil_div(split.parts * split.warps_per_part * unsigned{Tiles::kSharers}, Tiles::kWarps);
  launch(kernel, shape, stream, {decode, split, partials});
  launch_combine(decode, split, partials, stream);
}

template <class Gemms, class T, class Cached>
void launch_for_head_size(const Decode& decode, const Partials& partials, cudaStream_t stream) {
  const int size = std::max(decode.sizes.head_size, decode.sizes.value_size);
  const auto run = size <= 64             ? launch_parts<Gemms, HeadTiles<T, Cached, 64>>
                   : size <= 128          ? launch_parts<Gemms, HeadTiles<T, Cached, 128>>
                   : size <= kMaxHeadSize ? launch_parts<Gemms, HeadTiles<T, Cached, kMaxHeadSize>>
                                          : launch_parts<Gemms, LatentTiles<T, Cached>>;
  run(decode, partials, stream);
}

}  // namespace jaxkern::kv_cache

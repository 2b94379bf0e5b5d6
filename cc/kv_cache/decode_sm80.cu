// Decoding's main kernel. Each warp works alone, with tiles and copies of its own and no barrier:
// it holds up to 16 queries of one key head, and streams its part of the live slots past them.
#include "common/online_softmax.cuh"
#include "kv_cache/row_copy.cuh"
#include "kv_cache/split_kv.h"
#include "sm80/mma.cuh"
#include "sm80/pipeline.cuh"

namespace jaxkern::kv_cache {
namespace {

using namespace sm80;

// A step has 8 KB or more, so a multiprocessor keeps 64 to 128 KB in flight.
constexpr int kStages = 2;
constexpr int kWarpsPerMultiprocessor = 8;

struct Params {
  Decode decode;
  SplitKv split;
  Partials partials;
};

template <class T, int kHeadSize>
struct WarpTiles {
  static constexpr int kRowBytes = sizeof(T) * kHeadSize;
  static constexpr int kStepSlots = std::max(4096 / kRowBytes, kFewestStepSlots);
  static constexpr int kWarps = std::min(1024 / kRowBytes, 4);  // In a block.
  // The widest float32 heads take two warps, as one lacks the registers for all of the output.
  static constexpr int kSharers = std::max(kRowBytes / 512, 1);
  static constexpr int kValueColumns = kHeadSize / kSharers;

  Tile<T, kTileRows, kHeadSize> queries;
  Tile<T, kStepSlots, kHeadSize> keys[kStages];
  Tile<T, kStepSlots, kValueColumns> values[kStages];
};

// The memory sets the pace, so float32 can afford its full accuracy.
template <class T>
using Arithmetic = std::conditional_t<sizeof(T) == 4, SplitTf32, Native<T>>;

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
    return __shfl_sync(kAllLanes, running_sum(steps), kWarpSize - 1);
  }

  // The sequence that has this step, which exists.
  JK_DEVICE Place find(int step) const {
    for (Place place = {0, 0};;) {
      const int sequence = place.sequence + lane_index();
      const int own = sequence < decode.sizes.batch ? steps_of(sequence) : 0;
      const int end = place.first_step + running_sum(own);
      const int passed = __popc(__ballot_sync(kAllLanes, end <= step));
      if (passed > 0) place = {place.sequence + passed, __shfl_sync(kAllLanes, end, passed - 1)};
      if (passed < kWarpSize) return place;
    }
  }

 private:
  JK_DEVICE int steps_of(int sequence) const {
    return Live::of(decode, sequence).steps(kStepSlots);
  }

  // Over the lanes up to and with this one.
  static JK_DEVICE int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += before;
    }
    return value;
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
      : scale_(decode.traced_scale ? *decode.traced_scale[tile.sequence] : decode.scale),
        softcap_(decode.softcap) {
    const int group = decode.sizes.gqa_group_size();
    repeat<2>([&](int half) {
      const int row = tile.first_row + fragment_row(half);
      const int head = tile.key_head * group + row % group;
      seen_[half] = live.seen_by(row / group, decode.window_left);
      slope_[half] = decode.alibi_slopes ? decode.alibi_slopes[tile.sequence][head] : 0;
    });
  }

  template <int kSlots>
  JK_DEVICE void apply(Fragment<kSlots>& products, int first_slot) const {
    float factor = scale_;
    if (softcap_ != 0) {
      const float inner = rough_quotient(scale_, softcap_);
      products.for_each([&](float& product, int, int) { product = tanhf(product * inner); });
      factor = softcap_;
    }
    products.for_each([&](float& score, int half, int column) {
      const int slot = first_slot + fragment_first_column() + column;
      const float distance = seen_[half].end - 1 - slot;
      score = seen_[half].contains(slot) ? score * factor - slope_[half] * distance : -kInfinity;
    });
  }

 private:
  float scale_, softcap_;
  Range seen_[2];
  float slope_[2];
};

// The softmax-weighted sum of the values so far.
template <int kColumns>
struct Accumulator {
  Fragment<kColumns> out[1];
  OnlineSoftmax softmax;

  JK_DEVICE Accumulator() { out[0].clear(); }

  template <class T, int kSlots>
  JK_DEVICE void add(Fragment<kSlots> scores, const Tile<T, kSlots, kColumns>& values) {
    constexpr Exponents kExponents = {.scale = 1, .exact_above = 0};
    out[0].scale_rows(softmax.raise_maximum(scores, kExponents));
    softmax.shift(scores, kExponents);
    softmax.exponentiate(scores);
    const auto weights = [&](int, int k) { return left_words<T>(scores, k); };
    gemm_nn(Arithmetic<T>(), out, weights, values);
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
    store(out[0], {1, 1}, MatrixView<float>{values, partials.width, rows, partials.width - column});
  }
};

template <class T, int kHeadSize>
JK_DEVICE void copy_queries(Tile<T, kTileRows, kHeadSize>& target, const Decode& decode,
                            OutputTile tile) {
  const DecodeSizes& sizes = decode.sizes;
  const int group = sizes.gqa_group_size(), row = tile.first_row + lane_index();
  const int64_t first = int64_t{tile.sequence} * sizes.tokens * sizes.heads + tile.key_head * group;
  const T* origin = static_cast<const T*>(decode.query) + first * sizes.head_size;
  const int from =
      row < sizes.group_rows() ? row / group * sizes.heads + row % group : Caches::kNoRow;
  copy_rows(target, {origin, sizes.head_size, sizes.head_size, from});
}

// Copies the keys and values of consecutive steps. Each lane finds one slot of a step, and reads
// its page number a step early to hide the wait.
template <class T, int kHeadSize>
class StepLoader {
 public:
  using Tiles = WarpTiles<T, kHeadSize>;

  JK_DEVICE StepLoader(const Caches& caches, OutputTile tile, Range slots)
      : caches_(caches), tile_(tile), slot_(slots.begin + own_slot()), end_(slots.end) {
    look_up_page();
  }

  JK_DEVICE void load_next(Tiles& tiles, int stage) {
    const int row = slot_ < end_ ? caches_.row_in(page_, slot_) : Caches::kNoRow;
    missed_ += slot_ < end_ && row == Caches::kNoRow;
    copy_rows(tiles.keys[stage], rows_of(caches_.keys, row, 0));
    copy_rows(tiles.values[stage], rows_of(caches_.values, row, tile_.first_column));
    slot_ += Tiles::kStepSlots;
    look_up_page();
  }

  JK_DEVICE bool met_bad_page() const { return __any_sync(kAllLanes, missed_); }

 private:
  static JK_DEVICE int own_slot() { return lane_index() % Tiles::kStepSlots; }

  JK_DEVICE void look_up_page() {
    if (slot_ < end_) page_ = caches_.page_of(tile_.sequence, slot_);
  }

  JK_DEVICE ScatteredRows<T> rows_of(const void* cache, int row, int column) const {
    const T* origin = static_cast<const T*>(cache) + tile_.key_head * caches_.head_size;
    return {origin + column, caches_.row_size(), caches_.head_size - column, row};
  }

  const Caches& caches_;
  OutputTile tile_;
  int slot_, end_, page_ = 0, missed_ = 0;
};

// Leaves the partial result of some of a sequence's steps.
template <class T, int kHeadSize>
JK_DEVICE void attend(const Params& params, WarpTiles<T, kHeadSize>& tiles, OutputTile tile,
                      const Live& live, Range steps, int partial) {
  using Tiles = WarpTiles<T, kHeadSize>;
  constexpr int kStepSlots = Tiles::kStepSlots;
  const Decode& decode = params.decode;
  const int first_slot = live.slots.begin + steps.begin * kStepSlots;

  // The memory gets its work before anything else is set up.
  StepLoader<T, kHeadSize> loader(decode.caches, tile, {first_slot, live.slots.end});
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    if (step < steps.size()) loader.load_next(tiles, step);
    if (step == 0) copy_queries(tiles.queries, decode, tile);
    commit_copies();
  }

  const ScoreMod score_mod(decode, live, tile);
  Accumulator<Tiles::kValueColumns> accumulator;
#pragma unroll 1
  for (int step = 0; step < steps.size(); ++step) {
    const int stage = step % kStages;
    wait_for_groups<kStages - 1>();
    __syncwarp();
    Fragment<kStepSlots> scores[1];
    scores[0].clear();
    gemm_nt(Arithmetic<T>(), scores, tiles.queries, 0, tiles.keys[stage]);
    score_mod.apply(scores[0], first_slot + step * kStepSlots);
    accumulator.add(scores[0], tiles.values[stage]);
    __syncwarp();
    if (step + kStages < steps.size()) loader.load_next(tiles, stage);
    commit_copies();
  }

  const int group_rows = decode.sizes.group_rows();
  accumulator.write(
      params.partials, params.partials.index(partial, tile.key_head * group_rows + tile.first_row),
      group_rows - tile.first_row, tile.first_column, loader.met_bad_page() || live.is_bad);
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(WarpTiles<T, kHeadSize>::kWarps* kWarpSize, 1)
    decode_parts(const __grid_constant__ Params params) {
  using Tiles = WarpTiles<T, kHeadSize>;
  Tiles& tiles = dynamic_shared<Tiles[Tiles::kWarps]>()[warp_index()];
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
    const Range overlap = {std::max(steps.begin, own.begin), std::min(steps.end, own.end)};
    const OutputTile tile = {place.sequence, within / split.tiles, within % split.tiles * kTileRows,
                             first_column};
    attend(params, tiles, tile, live, overlap.relative_to(steps.begin),
           SplitKv::partial_index(part, place.sequence));
    if (own.contains(steps.begin) && within == 0 && lane_index() == 0) {
      params.partials.of_sequence[place.sequence] =
          SplitKv::partials_of(place.sequence, steps, share);
    }
    place.first_step = steps.end;
  }
}

template <class T, int kHeadSize>
SplitKv launch_parts(const Decode& decode, const Partials& partials, cudaStream_t stream) {
  using Tiles = WarpTiles<T, kHeadSize>;
  const auto kernel = decode_parts<T, kHeadSize>;
  LaunchShape shape = {1, Tiles::kWarps * kWarpSize, Tiles::kWarps * sizeof(Tiles)};
  const int resident = leaving_room(resident_blocks(reinterpret_cast<const void*>(kernel), shape));
  const int warps =
      std::min(resident * Tiles::kWarps, multiprocessor_count() * kWarpsPerMultiprocessor);
  const SplitKv split = SplitKv::over(warps / Tiles::kSharers, decode.sizes);
  shape.blocks =
      ceil_div(split.parts * split.warps_per_part * unsigned{Tiles::kSharers}, Tiles::kWarps);
  launch(kernel, shape, stream, {decode, split, partials});
  return split;
}

}  // namespace

void launch_decode(const Decode& decode, void* workspace, cudaStream_t stream) {
  const Partials partials = Partials::in(workspace, decode.sizes);
  with_floating_type<4>(decode.caches.type, [&]<class T>() {
    const int size = decode.sizes.head_size;
    const auto launch_sized = size <= 64    ? launch_parts<T, 64>
                              : size <= 128 ? launch_parts<T, 128>
                                            : launch_parts<T, kMaxHeadSize>;
    launch_combine(decode, launch_sized(decode, partials, stream), partials, stream);
  });
}

}  // namespace jaxkern::kv_cache

// How decoding divides its work. Lengths are known only on the device, so the division is made
// there.
//
// A step is a few adjacent live slots of one sequence. The steps of all sequences form one line,
// which is cut into equal parts. A part goes to one warp for each key head and tile of queries, so
// those warps read whole slots side by side. Where a part and a sequence overlap, they leave one
// partial result. For batch invariance, a sequence is cut by its own length instead, and a part
// takes the chunks that start in it.
#pragma once

#include <algorithm>

#include "common/denominator.h"
#include "kv_cache/decode.h"

namespace jaxkern::kv_cache {

inline constexpr int kTileRows = 16;
inline constexpr int kFewestStepSlots = 16;
// A constant, so that the workspace is one too.
inline constexpr int kMaxWarps = 2048;
// The features of a wide latent slot that one warp takes, and the warps that share one.
inline constexpr int kLatentColumns = 128, kLatentWarps = ceil_div(kMaxLatentSize, kLatentColumns);

// What counts of a sequence. A bad one has no queries and no slots.
struct Live {
  Range slots;   // Those that some query sees.
  int position;  // The slot of the first query.
  int queries;
  bool is_bad;

  static JK_HOST_DEVICE Live of(const Decode& decode, int sequence) {
    const int length = decode.lengths[sequence];
    const int queries = decode.new_lengths ? decode.new_lengths[sequence] : decode.sizes.tokens;
    const int start = decode.starts ? decode.starts[sequence] : 0;
    if (length < 0 || length > decode.caches.capacity() || queries < 0 ||
        queries > decode.sizes.tokens) {
      return {{0, 0}, 0, 0, true};
    }
    const int position = length - queries, end = queries > 0 ? length : 0;
    const int first = std::max(std::max(start, 0), position - decode.window_left);
    return {{std::min(first, end), end}, position, queries, false};
  }

  JK_HOST_DEVICE Range seen_by(int token, int window_left, bool is_causal = true) const {
    if (token >= queries) return {0, 0};
    return {std::max(slots.begin, position + token - window_left),
            is_causal ? position + token + 1 : slots.end};
  }

  // Even an empty sequence takes one, so that some warp reports on it.
  JK_HOST_DEVICE int steps(int step_slots) const {
    return std::max(ceil_div(slots.size(), step_slots), 1);
  }
};

// How a sequence's steps fall into partial results: it is cut every `size` steps from `origin`,
// which is 0 or lies before its first step.
struct Cuts {
  int first_partial, origin, size, steps;

  JK_HOST_DEVICE Range all() const { return starting_in({0, steps}); }

  // For steps that overlap the sequence's.
  JK_HOST_DEVICE Range starting_in(Range some_steps) const {
    const int before = some_steps.begin <= 0 ? 0 : ceil_div(some_steps.begin - origin, size);
    return {first_partial + before,
            first_partial + ceil_div(std::min(some_steps.end, steps) - origin, size)};
  }

  JK_HOST_DEVICE Range steps_of(int partial) const {
    const int begin = origin + (partial - first_partial) * size;
    return {std::max(begin, 0), std::min(begin + size, steps)};
  }
};

struct SplitKv {
  int tiles;  // Of one key head's queries.
  int warps_per_part;
  int parts;
  int fewest_steps;  // A shorter part would cost more in partial results than it saves.
  int most_chunks;   // Of a sequence, for batch invariance. Otherwise 0.
  int fewest_chunk_steps;

  // Warps that share their queries count as one.
  static SplitKv over(int warps, const DecodeSizes& sizes, int tile_rows = kTileRows);

  int most_partials(int batch) const { return most_chunks ? batch * most_chunks : parts + batch; }

  JK_HOST_DEVICE int steps_per_part(int all_steps) const {
    return std::max(ceil_div(all_steps, parts), fewest_steps);
  }

  // For a sequence that has these steps of the line.
  JK_HOST_DEVICE Cuts cuts(int sequence, Range steps, int steps_per_part) const {
    if (most_chunks) {
      const int size = std::max(ceil_div(steps.size(), most_chunks), fewest_chunk_steps);
      return {sequence * most_chunks, 0, size, steps.size()};
    }
    // Neither a part nor a sequence goes back along the line, so their sum names an overlap.
    return {steps.begin / steps_per_part + sequence, -(steps.begin % steps_per_part),
            steps_per_part, steps.size()};
  }
};

// The workspace. The rows of a partial result are [key head, token, head of the group].
struct Partials {
  float* values;  // [partial, row, width], not yet divided by the sum.
  Denominator* denominators;
  Range* of_sequence;
  int rows, width;
  size_t bytes;

  static Partials in(void* workspace, const DecodeSizes& sizes);

  JK_HOST_DEVICE int64_t index(int partial, int row) const { return int64_t{partial} * rows + row; }
};

// For queries of 16 bits.
void launch_decode_fp8(const Decode& decode, const Partials& partials, cudaStream_t stream);
// For float32 queries, or a wide latent cache.
void launch_decode_wide(const Decode& decode, const Partials& partials, cudaStream_t stream);

bool suits_latent_sm90(const Decode& decode);
void launch_latent_sm90(const Decode& decode, const Partials& partials, cudaStream_t stream);

// Combines each sequence's partial results, always in the same order, into its output.
void launch_combine(const Decode& decode, const SplitKv& split, const Partials& partials,
                    cudaStream_t stream);

}  // namespace jaxkern::kv_cache

// How decoding divides its work. Lengths are known only on the device, so the division is made
// there.
//
// A step is a few adjacent live slots of one sequence. The steps of all sequences form one line,
// which is cut into equal parts. A part goes to one warp for each key head and tile of queries, so
// those warps read whole slots side by side. Where a part and a sequence overlap, they leave one
// partial result.
#pragma once

#include <algorithm>

#include "kv_cache/decode.h"

namespace jaxkern::kv_cache {

inline constexpr int kTileRows = 16;
inline constexpr int kFewestStepSlots = 16;
// A constant, so that the workspace is one too.
inline constexpr int kMaxWarps = 2048;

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

  JK_HOST_DEVICE Range seen_by(int token, int window_left) const {
    if (token >= queries) return {0, 0};
    return {std::max(slots.begin, position + token - window_left), position + token + 1};
  }

  // Even an empty sequence takes one, so that some warp reports on it.
  JK_HOST_DEVICE int steps(int step_slots) const {
    return std::max(ceil_div(slots.size(), step_slots), 1);
  }
};

struct SplitKv {
  int tiles;  // Of one key head's queries.
  int warps_per_part;
  int parts;
  int fewest_steps;  // A shorter part would cost more in partial results than it saves.

  static SplitKv over(int warps, const DecodeSizes& sizes) {
    const int tiles = ceil_div(sizes.group_rows(), kTileRows), per_part = sizes.key_heads * tiles;
    const int parts = std::max(std::min(warps, kMaxWarps) / per_part, 1);
    return {tiles, per_part, parts, std::clamp(sizes.group_rows() / 2, 4, kTileRows / 2)};
  }

  JK_HOST_DEVICE int steps_per_part(int all_steps) const {
    return std::max(ceil_div(all_steps, parts), fewest_steps);
  }

  // Neither a part nor a sequence goes back along the line, so their sum names an overlap.
  static JK_HOST_DEVICE int partial_index(int part, int sequence) { return part + sequence; }

  static JK_HOST_DEVICE Range partials_of(int sequence, Range steps, int steps_per_part) {
    return {partial_index(steps.begin / steps_per_part, sequence),
            partial_index((steps.end - 1) / steps_per_part, sequence) + 1};
  }
};

// The softmax's denominator is sum * exp(maximum).
struct alignas(8) Denominator {
  float maximum, sum;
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

// Combines each sequence's partial results, always in the same order, into its output.
void launch_combine(const Decode& decode, const SplitKv& split, const Partials& partials,
                    cudaStream_t stream);

}  // namespace jaxkern::kv_cache

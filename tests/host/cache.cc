// Checks which slots count in decoding, and that its division of the work loses and repeats none.
#include <random>
#include <vector>

#include "expect.h"
#include "kv_cache/split_kv.h"

using namespace jaxkern;
using namespace jaxkern::kv_cache;

namespace {

constexpr int kTokens = 3, kCapacity = 8;

void check_live_slots(int length, int queries, int start, int window) {
  Decode decode = {};
  decode.sizes.tokens = kTokens;
  decode.caches.page_size = kCapacity, decode.caches.table_width = 1;
  decode.lengths = &length, decode.new_lengths = &queries, decode.starts = &start;
  decode.window_left = window;
  const Live live = Live::of(decode, 0);
  const bool is_bad = length < 0 || length > kCapacity || queries < 0 || queries > kTokens;
  EXPECT(live.is_bad == is_bad && live.slots.size() >= 0, length, queries, start, window);

  for (int slot = -1; slot <= kCapacity; ++slot) {
    bool is_seen = false;
    for (int token = 0; token < kTokens; ++token) {
      const int64_t own = int64_t{length} - queries + token;
      const bool sees = !is_bad && token < queries && slot >= 0 && slot >= start && slot <= own &&
                        slot >= own - window;
      EXPECT(live.seen_by(token, window).contains(slot) == sees, length, queries, start, window,
             token, slot);
      is_seen |= sees;
    }
    EXPECT(live.slots.contains(slot) == is_seen, length, queries, start, window, slot);
  }
}

void check_division(const std::vector<int>& steps_of, DecodeSizes sizes, int warps) {
  const SplitKv split = SplitKv::over(warps, sizes);
  const Partials partials = Partials::in(nullptr, sizes);
  const int64_t room = reinterpret_cast<uintptr_t>(partials.denominators) / sizeof(float) /
                       partials.width / partials.rows;
  int all_steps = 0;
  for (int steps : steps_of) all_steps += steps;
  const int share = split.steps_per_part(all_steps);
  EXPECT(int64_t{share} * split.parts >= all_steps, warps, sizes.batch, all_steps);

  int first_step = 0, previous_end = 0;
  for (int sequence = 0; sequence < sizes.batch; ++sequence) {
    const Range steps = {first_step, first_step + steps_of[sequence]};
    const Cuts cuts = split.cuts(sequence, steps, share);
    const Cuts alone = split.cuts(sequence, {0, steps.size()}, 1);
    int next_partial = cuts.all().begin, next_step = 0;
    for (int part = steps.begin / share; part * share < steps.end; ++part) {
      const Range own = {part * share, std::min((part + 1) * share, all_steps)};
      const Range written = cuts.starting_in(own.relative_to(steps.begin));
      for (int partial = written.begin; partial < written.end; ++partial) {
        const Range taken = cuts.steps_of(partial);
        EXPECT(partial == next_partial++ && taken.begin == next_step && taken.size() > 0, warps,
               sequence, partial);
        next_step = taken.end;
        EXPECT(!sizes.is_batch_invariant || alone.steps_of(partial).end == taken.end, sequence);
      }
    }
    EXPECT(next_partial == cuts.all().end && next_step == steps.size(), warps, sequence);
    EXPECT(previous_end <= cuts.all().begin && cuts.all().end <= room, warps, sequence, room);
    previous_end = cuts.all().end, first_step = steps.end;
  }
}

}  // namespace

int main() {
  constexpr int kLeast = INT32_MIN, kMost = INT32_MAX;
  for (int length : {kLeast, -1, 0, 1, 2, 5, kCapacity, kCapacity + 1, kMost}) {
    for (int queries : {kLeast, -1, 0, 1, kTokens, kTokens + 1, kMost}) {
      for (int start : {kLeast, -1, 0, 1, 4, kCapacity, kMost}) {
        for (int window : {0, 1, 3, kTooMany}) check_live_slots(length, queries, start, window);
      }
    }
  }

  std::mt19937 random(0);
  for (int round = 0; round < 500; ++round) {
    const int batch = 1 + random() % 70, key_heads = 1 + random() % 40;
    const DecodeSizes sizes = checked_decode_sizes(
        batch, 1 + random() % 20, key_heads * (1 + random() % 9), key_heads, 8, 8, round % 2);
    std::vector<int> steps(batch);
    for (int& own : steps) own = 1 + random() % (1 << random() % 10);
    for (int warps : {1, 108 * 8, 132 * 8, 2 * kMaxWarps}) check_division(steps, sizes, warps);
  }
}

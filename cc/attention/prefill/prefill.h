// Prefill: the forward pass over a KV cache, whose keys and values it reads where they lie.
//
// The queries are packed, and the caller has cut each sequence's into tiles. A tile is one batch
// entry of the problem, with an offset and lengths of its own.
#pragma once

#include "attention/attention.h"
#include "kv_cache/caches.h"

namespace jaxkern::attention {

struct Prefill : Problem {
  static constexpr int kTileRows = 128;

  kv_cache::Caches caches;  // Its owners are the tiles' sequences.
  const int* tile_count;    // The other tiles are not in use.
  // For each tile: where its queries start, how many rows it writes, and the slot of its key 0.
  const int *first_tokens, *token_counts, *first_slots;

  JK_HOST_DEVICE int key_head(int head) const { return head / sizes.gqa_group_size(); }

  // In a causal sequence the last tiles are the longest, so they go first.
  JK_HOST_DEVICE int tile_of(int work_index) const {
    return *tile_count - 1 - work_index / sizes.heads;
  }

  // One head of one tile as a problem of its own, with the scales of an fp8 cache folded in.
  JK_HOST_DEVICE Problem only(int tile, int head, int element_bytes) const {
    const int64_t first = first_tokens[tile];
    const auto own_rows = [&](HeadArray array) {
      array.data = static_cast<char*>(array.data) + first * array.token_stride * element_bytes;
      array.tokens = token_counts[tile];
      return array;
    };
    const auto own_heads = [&](const float* array) {
      return array ? array + sequence(tile, 0) : nullptr;
    };
    Problem problem = {};
    problem.sizes = sizes, problem.sizes.queries = token_counts[tile];
    problem.query = own_rows(query), problem.out = own_rows(out);
    problem.lse = lse + first * sizes.heads;
    problem.query_offset.constant = query_offset.array[tile];
    problem.window = window;
    problem.query_lengths.capacity = query_lengths.array[tile];
    problem.key_lengths.capacity = key_lengths.array[tile];
    problem.scale.constant = scale[tile] * caches.keys.scale(tile, key_head(head));
    problem.softcap = softcap;
    problem.alibi_slopes = own_heads(alibi_slopes), problem.sinks = own_heads(sinks);
    // There is none, but without its branch ptxas interleaves float32's GEMMs until they spill.
    if (element_bytes == 4) problem.dropout = dropout;
    problem.dropout.gain = caches.values.scale(tile, key_head(head));
    return problem;
  }
};

// Rows of the cache for the keys of one tile of queries.
class SlotFinder {
 public:
  JK_HOST_DEVICE SlotFinder(const Prefill& prefill, int tile, int keys)
      : caches_(prefill.caches),
        owner_(caches_.owners[tile]),
        first_slot_(prefill.first_slots[tile]),
        keys_(keys) {}

  JK_HOST_DEVICE int row_of(int key) const {
    const int slot = first_slot_ + key;
    return key < keys_ ? caches_.row_in(caches_.page_of(owner_, slot), slot) : caches_.kNoRow;
  }

 private:
  const kv_cache::Caches& caches_;
  int owner_, first_slot_, keys_;
};

// `counter` is scratch memory.
void prefill_sm90(const Prefill& prefill, int* counter, cudaStream_t stream);
void prefill_sm80(const Prefill& prefill, cudaStream_t stream);

}  // namespace jaxkern::attention

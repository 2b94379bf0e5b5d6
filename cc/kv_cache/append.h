// Moving keys and values between dense arrays and the caches: what a handler knows of it.
#pragma once

#include "common/rotation.h"
#include "common/runtime.h"
#include "kv_cache/caches.h"

namespace jaxkern::kv_cache {

// Where each sequence's new tokens go.
struct Placement {
  int batch, tokens;
  const int* past_lengths;  // [batch]
  const int* new_lengths;   // [batch], or null if all tokens are real.

  JK_HOST_DEVICE int real_tokens(int sequence) const {
    return new_lengths && new_lengths[sequence] < tokens ? new_lengths[sequence] : tokens;
  }
};

// Both are [batch, token, key head, feature]. A latent cache takes no values.
struct Dense {
  void *keys, *values;
};

// A token whose slot or page is out of range is dropped, here and below.
void launch_append(const Caches& caches, const Placement& placement, Dense source,
                   cudaStream_t stream);

// Copies each sequence's slots from `starts` up to `lengths` to the front of `target`, which has a
// token for every slot of the capacity. The rest of it is left as it is.
void launch_gather(const Caches& caches, int batch, const int* starts, const int* lengths,
                   Dense target, cudaStream_t stream);

// Splits a projection, normalizes and rotates its queries and keys, and appends its keys and
// values.
struct RopeAppend {
  Caches caches;
  Placement placement;
  int heads, groups;
  const void* qkv;       // [batch, token, group, its queries, keys and values, feature]
  void* query;           // [batch, token, heads, feature]
  const int* starts;     // [batch], or null. The slot of position 0.
  const int* positions;  // [batch, token], or null. In place of those that the slots give.
  Rotation rotation;
  int frequency_stride;  // From one sequence's frequencies to the next one's: 0 if they share them.
  PerSequence query_norm, key_norm;  // [feature], the scales of an RMS norm over each head.
  float norm_epsilon;
};

void launch_rope_append(const RopeAppend& problem, cudaStream_t stream);

}  // namespace jaxkern::kv_cache

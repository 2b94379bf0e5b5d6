// Attention of a few new tokens over the caches: what a handler knows of it.
#pragma once

#include <cstddef>

#include "common/runtime.h"
#include "kv_cache/caches.h"

namespace jaxkern::kv_cache {

struct DecodeSizes {
  int batch, tokens, heads, key_heads, head_size, value_size;
  bool is_batch_invariant;

  // As only a latent cache may be.
  bool is_wide() const { return head_size > kMaxHeadSize; }
  JK_HOST_DEVICE int gqa_group_size() const { return heads / key_heads; }
  // The queries of one key head: for each token, the heads of the group.
  JK_HOST_DEVICE int group_rows() const { return tokens * gqa_group_size(); }
};

// Throws std::invalid_argument for sizes that the kernels do not cover.
DecodeSizes checked_decode_sizes(int64_t batch, int64_t tokens, int64_t heads, int64_t key_heads,
                                 int64_t head_size, int64_t value_size, bool is_batch_invariant);

// Options that are absent are null or zero.
struct Decode {
  DecodeSizes sizes;
  Caches caches;
  const void* query;  // [batch, token, head, feature]
  void* out;          // Likewise.
  float* lse;         // [batch, token, head]
  // [batch]. With it those three are packed, and only a sequence's real tokens are its own.
  const int* first_tokens;

  const int *lengths, *new_lengths, *starts;  // [batch]
  int window_left;                            // kTooMany if there is no sliding window.
  const uint64_t* new_mask;  // [batch, token], with a bit for each new token that it sees.

  float scale;
  PerSequence traced_scale;
  float softcap;
  PerSequence alibi_slopes, sinks;

  JK_HOST_DEVICE int64_t first_token(int sequence) const {
    return first_tokens ? first_tokens[sequence] : int64_t{sequence} * sizes.tokens;
  }
};

// The device has no part in this. A workspace needs no initial contents.
size_t decode_workspace_bytes(const DecodeSizes& sizes);

void launch_decode(const Decode& decode, void* workspace, cudaStream_t stream);

}  // namespace jaxkern::kv_cache

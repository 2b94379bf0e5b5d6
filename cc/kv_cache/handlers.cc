#include "ffi/targets.h"
#include "kv_cache/append.h"
#include "kv_cache/buffers.h"
#include "kv_cache/split_kv.h"

namespace jaxkern::ffi {
namespace {

using namespace kv_cache;

// Of `tokens` in all. There are no values for a latent cache.
Dense read_dense(const Call& call, const CacheReader& reader, int64_t tokens,
                 const Caches& caches) {
  return {reader.like_tokens("key", tokens * caches.row_size(caches.keys)),
          call.find("value_cache")
              ? reader.like_tokens("value", tokens * caches.row_size(caches.values))
              : nullptr};
}

Placement read_placement(const CacheReader& reader, int batch, int tokens) {
  return {batch, tokens, reader.integers("past_lengths"), reader.integers_or_null("new_lengths")};
}

void append_kv(const Call& call) {
  const auto [batch, tokens, key_heads, head_size] = call.sizes<4>("key");
  const CacheReader reader(call, batch, "key");
  const Caches caches = reader.caches("new_");
  launch_append(caches, read_placement(reader, batch, tokens),
                read_dense(call, reader, int64_t{batch} * tokens, caches), call.stream());
}

// Only exported programs call this.
void gather_kv(const Call& call) {
  const auto [batch] = call.sizes<1>("lengths");
  const CacheReader reader(call, batch, "key_cache");
  const Caches caches = reader.caches();
  launch_gather(caches, batch, reader.integers("starts"), reader.integers("lengths"),
                read_dense(call, reader, int64_t{batch} * caches.capacity(), caches),
                call.stream());
}

void rope_append_kv(const Call& call) {
  const auto [batch, tokens, heads, head_size] = call.sizes<4>("query");
  const CacheReader reader(call, batch, "qkv");
  const Caches caches = reader.caches("new_");
  require(head_size == caches.keys.head_size && head_size == caches.values.head_size &&
              head_size <= kMaxHeadSize && call.find("value_cache"),
          "query must have the head size of both caches, at most 256");
  const int64_t all_tokens = int64_t{batch} * tokens, query_size = int64_t{heads} * head_size;
  const int64_t width = query_size + 2 * caches.row_size(caches.keys);
  require(std::max(all_tokens, width) < kTooMany,
          "qkv must have fewer than 2^30 tokens, and a token as few elements");
  const int groups = axes_of(call.get("qkv")).size() == 4 ? call.sizes<4>("qkv")[2] : 1;
  require(heads % groups == 0 && caches.key_heads % groups == 0,
          "the groups of qkv must divide the heads");

  const int64_t rotary_dim = call.attribute<int64_t>("rotary_dim");
  const int stride = reader.stride_of("frequencies", rotary_dim / 2);
  const auto rotation = checked_rotation(
      rotary_dim, head_size, call.attribute<bool>("interleaved"), call.attribute<double>("base"),
      call.floats_or_none("frequencies", reader.elements(stride, rotary_dim / 2)));
  launch_rope_append({.caches = caches,
                      .placement = read_placement(reader, batch, tokens),
                      .heads = heads,
                      .groups = groups,
                      .qkv = reader.like_tokens("qkv", all_tokens * width),
                      .query = reader.like_tokens("query", all_tokens * query_size),
                      .starts = reader.integers_or_null("starts"),
                      .positions = reader.integers_or_null("positions", tokens),
                      .rotation = rotation,
                      .frequency_stride = stride,
                      .query_norm = reader.shared_floats("query_norm_scale", head_size),
                      .key_norm = reader.shared_floats("key_norm_scale", head_size),
                      .norm_epsilon = float(call.attribute_or("norm_epsilon", 0.0))},
                     call.stream());
}

void decode_attention(const Call& call) {
  // Packed queries have one token an entry.
  const auto [entries, each, heads, head_size] = call.sizes<4>("query");
  const auto [batch] = call.sizes<1>("lengths");
  const CacheReader reader(call, batch, "query");
  const int* first_tokens = reader.integers_or_null("first_tokens");
  require(first_tokens ? call.find("new_lengths").has_value() : entries == batch,
          "query must have an entry for each sequence, or be packed and have new_lengths");
  const Caches caches = reader.caches();
  // The caller leaves those packed sequences to prefill whose queries exceed one tile.
  const int packed_tokens = std::max(kTileRows / ceil_div(heads, caches.key_heads), 1);
  const DecodeSizes sizes = checked_decode_sizes(
      batch, first_tokens ? packed_tokens : each, heads, caches.key_heads, head_size,
      call.sizes<4>("out")[3], call.attribute_or("batch_invariant", false));
  require(head_size == caches.keys.head_size && sizes.value_size <= caches.values.head_size,
          "query must have the head size of the keys, and out at most that of the values");
  require(!sizes.is_wide() || !call.find("value_cache"), "only a latent cache may be that wide");
  require(int64_t{batch} * (caches.capacity() / kFewestStepSlots + 1) < kTooMany,
          "all sequences together must have fewer than 2^34 slots");
  const int64_t window_left = call.attribute_or<int64_t>("window_left", kTooMany);
  require(window_left >= 0, "window_left must not be negative");
  require(sizes.tokens <= 64 || !call.find("new_mask"), "new_mask takes up to 64 tokens");

  const int64_t rows = int64_t{entries} * each * heads;
  require(rows < kTooMany, "decoding takes fewer than 2^30 queries");
  const PerSequence traced_scale = reader.shared_floats("scale", 1);
  const Decode decode = {
      .sizes = sizes,
      .caches = caches,
      .query = reader.like_tokens("query", rows * head_size),
      .out = reader.like_tokens("out", rows * sizes.value_size),
      .lse = static_cast<float*>(call.data_or_null("residual", DataType::F32, rows)),
      .first_tokens = first_tokens,
      .lengths = reader.integers("lengths"),
      .new_lengths = reader.integers_or_null("new_lengths"),
      .starts = reader.integers_or_null("starts"),
      .window_left = int(std::min<int64_t>(window_left, kTooMany)),
      .new_mask = static_cast<const uint64_t*>(
          call.data_or_null("new_mask", DataType::U32, int64_t{2} * batch * sizes.tokens)),
      .scale = traced_scale ? 0 : float(call.attribute<double>("scale")),
      .traced_scale = traced_scale,
      .softcap = float(call.attribute_or<double>("softcap", 0)),
      .alibi_slopes = reader.shared_floats("alibi_slopes", heads),
      .sinks = reader.shared_floats("sinks", heads)};
  launch_decode(decode, call.workspace(decode_workspace_bytes(sizes)), call.stream());
}

}  // namespace

std::vector<Target> kv_cache_targets() {
  return {target<"jaxkern_append_kv", append_kv>(), target<"jaxkern_gather_kv", gather_kv>(),
          target<"jaxkern_rope_append_kv", rope_append_kv>(),
          target<"jaxkern_decode_attention", decode_attention>()};
}

}  // namespace jaxkern::ffi

#include "attention/prefill/prefill.h"
#include "ffi/targets.h"
#include "kv_cache/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace attention;

// The results may alias those of a call that has decoded the other tokens.
void prefill(const Call& call) {
  const auto [tokens, heads, head_size] = call.sizes<3>("query");
  const auto [tiles] = call.sizes<1>("owners");
  const CacheReader reader(call, tiles, "query");
  Prefill prefill = {};
  const kv_cache::Caches& caches = prefill.caches = reader.caches();
  const int value_size = call.sizes<3>("out")[2];
  require(head_size == caches.keys.head_size && value_size <= caches.values.head_size &&
              caches.values.head_size % 8 == 0,
          "query must have the head size of the keys, and out at most that of the values");
  prefill.type = caches.type;
  prefill.highest_precision = true;
  // No tile of keys is ever counted, so their number need not fit the limit on tiles.
  prefill.sizes =
      checked_sizes(tiles, Prefill::kTileRows, 1, heads, caches.key_heads, head_size, value_size);
  require(!prefill.sizes.is_wide(), "prefill takes head sizes up to 256");
  prefill.sizes.keys = caches.capacity();
  require(caches.capacity() <= kMaxLength, "a sequence must have at most 2^29 slots");

  const int64_t rows = int64_t{tokens} * heads;
  const auto packed = [&, tokens = tokens, heads = heads](const char* name, int features) {
    const int64_t width = int64_t{heads} * features;
    void* data = reader.like_tokens(name, rows * features);
    return HeadArray{data, width * tokens, width, features, 1, tokens, heads, features};
  };
  prefill.query = packed("query", head_size), prefill.out = packed("out", value_size);
  prefill.lse = static_cast<float*>(call.data("residual", DataType::F32, rows));
  for (const auto& [name, result] :
       {std::pair{"decoded_out", prefill.out.data},
        std::pair<const char*, void*>{"decoded_residual", prefill.lse}}) {
    require(!call.find(name) || call.get(name).untyped_data() == result, "a result must alias ",
            name);
  }

  prefill.tile_count = static_cast<const int*>(call.data("tile_count", DataType::S32, 1));
  prefill.first_tokens = reader.integers("first_tokens");
  prefill.token_counts = reader.integers("token_counts");
  prefill.first_slots = reader.integers("first_slots");
  prefill.query_offset.array = reader.integers("query_offset");
  prefill.query_lengths = {Prefill::kTileRows, reader.integers("query_lengths")};
  prefill.key_lengths = {caches.capacity(), reader.integers("key_lengths")};
  prefill.window = {call.attribute_or("window_left", SlidingWindow::kUnbounded), 0};
  require(prefill.window.left >= 0, "window_left must not be negative");

  const auto per_tile = [&, tiles = tiles](const char* name, int64_t each) {
    return static_cast<const float*>(call.data_or_null(name, DataType::F32, tiles * each));
  };
  prefill.scale.array = per_tile("scale", 1);
  if (!prefill.scale.array) prefill.scale.constant = call.attribute<double>("scale");
  prefill.softcap = call.attribute_or("softcap", 0.0);
  prefill.alibi_slopes = per_tile("alibi_slopes", heads), prefill.sinks = per_tile("sinks", heads);

  if (size_of(prefill.type) == 4 || !is_hopper()) return prefill_sm80(prefill, call.stream());
  prefill_sm90(prefill, static_cast<int*>(call.workspace(sizeof(int))), call.stream());
}

}  // namespace

std::vector<Target> prefill_targets() { return {target<"jaxkern_prefill_attention", prefill>()}; }

}  // namespace jaxkern::ffi

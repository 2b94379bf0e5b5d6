#include "ffi/targets.h"
#include "kv_cache/append.h"
#include "kv_cache/split_kv.h"

namespace jaxkern::ffi {
namespace {

using namespace kv_cache;

template <size_t kRank>
std::array<int, kRank> shape_of(const Call& call, const std::string& name) {
  const Buffer buffer = call.get(name);
  const auto sizes = buffer.dimensions();
  const auto fits = [](int64_t size) { return 0 < size && size < kTooMany; };
  require(sizes.size() == kRank && std::all_of(sizes.begin(), sizes.end(), fits), name,
          " must have ", kRank, " axes of 1 to 2^30 - 1 entries");
  std::array<int, kRank> shape;
  std::copy(sizes.begin(), sizes.end(), shape.begin());
  return shape;
}

// Reads the buffers of a call on the caches of `batch` sequences.
class Reader {
 public:
  Reader(const Call& call, int batch) : call_(call), batch_(batch) {}

  // The prefix "new_" names the results that overwrite the operands.
  Caches caches(const std::string& prefix = "") const {
    const auto [pages, page_size, key_heads, head_size] = shape_of<4>(call_, "key_cache");
    const int width = call_.find("page_table") ? shape_of<2>(call_, "page_table")[1] : 1;
    const int* table = integers_or_null("page_table", width);
    const int64_t rows = int64_t{pages} * page_size, row_size = int64_t{key_heads} * head_size;
    require(std::max({rows, row_size, int64_t{width} * page_size}) < kTooMany,
            "a cache or a sequence must have fewer than 2^30 slots, and a slot as few elements");
    require(table || pages == batch_, "without page_table, each sequence must have its own cache");
    const ElementType type = call_.floats("key_cache", rows * row_size).type;
    require(size_of(type) <= 4, "the caches must hold numbers of 16 or 32 bits");

    const auto data = [&](const std::string& name) {
      void* buffer = like_caches(prefix + name, rows * row_size);
      require(buffer == call_.get(name).untyped_data(), prefix, name, " must alias ", name);
      return buffer;
    };
    return {type,      data("key_cache"), data("value_cache"), pages,
            page_size, key_heads,         head_size,           table,
            width};
  }

  void* like_caches(std::string_view name, int64_t elements) const {
    return call_.data(name, call_.get("key_cache").element_type(), elements);
  }

  // [batch, tokens, row_size]
  void* per_token(std::string_view name, int64_t tokens, int64_t row_size) const {
    return like_caches(name, batch_ * tokens * row_size);
  }

  Dense dense(int tokens, const Caches& caches) const {
    return {per_token("key", tokens, caches.row_size()),
            per_token("value", tokens, caches.row_size())};
  }

  const int* integers(std::string_view name, int64_t each = 1) const {
    return static_cast<const int*>(call_.data(name, DataType::S32, batch_ * each));
  }

  const int* integers_or_null(std::string_view name, int64_t each = 1) const {
    return call_.find(name) ? integers(name, each) : nullptr;
  }

  Placement placement(int tokens) const {
    return {batch_, tokens, integers("past_lengths"), integers_or_null("new_lengths")};
  }

  // For an operand with `each` numbers for every sequence, or for all of them together.
  int stride_of(std::string_view name, int each) const {
    const auto buffer = call_.find(name);
    return buffer && buffer->element_count() != size_t(each) ? each : 0;
  }

  int64_t elements(int stride, int each) const { return int64_t{stride} * (batch_ - 1) + each; }

  PerSequence shared_floats(std::string_view name, int each) const {
    const int stride = stride_of(name, each);
    const void* data = call_.data_or_null(name, DataType::F32, elements(stride, each));
    return {static_cast<const float*>(data), stride};
  }

 private:
  const Call& call_;
  int batch_;
};

void append_kv(const Call& call) {
  const auto [batch, tokens, key_heads, head_size] = shape_of<4>(call, "key");
  const Reader reader(call, batch);
  const Caches caches = reader.caches("new_");
  launch_append(caches, reader.placement(tokens), reader.dense(tokens, caches), call.stream());
}

void gather_kv(const Call& call) {
  const auto [batch] = shape_of<1>(call, "lengths");
  const Reader reader(call, batch);
  const Caches caches = reader.caches();
  launch_gather(caches, batch, reader.integers("starts"), reader.integers("lengths"),
                reader.dense(caches.capacity(), caches), call.stream());
}

void rope_append_kv(const Call& call) {
  const auto [batch, tokens, heads, head_size] = shape_of<4>(call, "query");
  const Reader reader(call, batch);
  const Caches caches = reader.caches("new_");
  require(head_size == caches.head_size && head_size <= kMaxHeadSize,
          "query must have the head size of the caches, at most 256");
  const int64_t query_size = int64_t{heads} * head_size, width = query_size + 2 * caches.row_size();
  require(std::max(int64_t{batch} * tokens, width) < kTooMany,
          "qkv must have fewer than 2^30 tokens, and a token as few elements");
  const int groups = axes_of(call.get("qkv")).size() == 4 ? shape_of<4>(call, "qkv")[2] : 1;
  require(heads % groups == 0 && caches.key_heads % groups == 0,
          "the groups of qkv must divide the heads");

  const int64_t rotary_dim = call.attribute<int64_t>("rotary_dim");
  const int stride = reader.stride_of("frequencies", rotary_dim / 2);
  const auto rotation = checked_rotation(
      rotary_dim, head_size, call.attribute<bool>("interleaved"), call.attribute<double>("base"),
      call.floats_or_none("frequencies", reader.elements(stride, rotary_dim / 2)));
  launch_rope_append(
      {caches, reader.placement(tokens), heads, groups, reader.per_token("qkv", tokens, width),
       reader.per_token("query", tokens, query_size), reader.integers_or_null("starts"), rotation,
       stride},
      call.stream());
}

void decode_attention(const Call& call) {
  const auto [batch, tokens, heads, head_size] = shape_of<4>(call, "query");
  const Reader reader(call, batch);
  const Caches caches = reader.caches();
  const DecodeSizes sizes = checked_decode_sizes(batch, tokens, heads, caches.key_heads, head_size);
  require(head_size == caches.head_size, "query must have the head size of the caches");
  require(int64_t{batch} * (caches.capacity() / kFewestStepSlots + 1) < kTooMany,
          "all sequences together must have fewer than 2^34 slots");
  const int64_t window_left = call.attribute_or<int64_t>("window_left", kTooMany);
  require(window_left >= 0, "window_left must not be negative");

  const int64_t query_size = int64_t{heads} * head_size, rows = int64_t{batch} * tokens * heads;
  const PerSequence traced_scale = reader.shared_floats("scale", 1);
  const Decode decode = {
      .sizes = sizes,
      .caches = caches,
      .query = reader.per_token("query", tokens, query_size),
      .out = reader.per_token("out", tokens, query_size),
      .lse = static_cast<float*>(call.data_or_null("residual", DataType::F32, rows)),
      .lengths = reader.integers("lengths"),
      .new_lengths = reader.integers_or_null("new_lengths"),
      .starts = reader.integers_or_null("starts"),
      .window_left = int(std::min<int64_t>(window_left, kTooMany)),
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

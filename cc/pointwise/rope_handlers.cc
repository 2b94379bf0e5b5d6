#include "ffi/targets.h"
#include "pointwise/pointwise.h"

namespace jaxkern::ffi {
namespace {

using namespace pointwise;

// All but the data. After the tokens' axes, the buffer `name` has `head_axes` and the head size.
Rope read_rope(const Call& call, const char* name, size_t head_axes, bool is_inverse) {
  const Buffer x = call.get(name), positions = call.get("positions");
  const Axes axes = axes_of(x);
  const int64_t size = x.element_count();
  require(axes.size() > head_axes && size > 0 && size_of(call.floats(name, size).type) <= 4, name,
          " must be [..., heads, head_size], of 16 or 32 bits, and not empty");
  const Axes tokens = axes.first(axes.size() - head_axes - 1);
  const int64_t heads = product(axes.subspan(tokens.size(), head_axes)), head_size = axes.back();
  require(heads < 1 << 30 && head_size <= kMaxRopeHeadSize, name,
          " must have fewer than 2^30 heads, of size 4096 at most");
  const bool has_axes = call.find("pair_axes").has_value();
  require(axes_of(positions).size() == tokens.size() + has_axes,
          "positions must have the tokens' axes, and one more beside pair_axes");

  Rope rope = {};
  rope.tokens = product(tokens), rope.heads = heads, rope.head_size = head_size;
  rope.x.type = call.floats(name, size).type;
  rope.is_inverse = is_inverse;
  const int64_t count = positions.element_count();
  rope.positions = positions.element_type() == DataType::S32
                       ? Array{call.data("positions", DataType::S32, count), ElementType::kInt32}
                       : call.floats("positions", count);
  require(size_of(rope.positions.type) >= 4, "positions must be int32, float32 or float64");
  const int64_t position_axes = has_axes ? axes_of(positions).back() : 1;
  require(1 <= position_axes && position_axes <= kMaxPositionAxes,
          "a token has 1 to 128 positions");
  rope.position_axes = position_axes;
  rope.position_of_token = {axes_of(positions).first(tokens.size()), tokens, position_axes};

  const int64_t rotary_dim = call.attribute<int64_t>("rotary_dim");
  const int64_t start = call.attribute_or("rotary_start", int64_t{0});
  require(0 <= start && start <= head_size, "rotary_start must lie within a head");
  rope.rotary_start = start;
  rope.pair_axes = static_cast<int*>(call.data_or_null("pair_axes", DataType::S32, rotary_dim / 2));
  Array frequencies;
  if (const std::optional<Buffer> buffer = call.find("frequencies")) {
    require(axes_of(*buffer).size() == tokens.size() + 1, "frequencies must be [..., pairs]");
    const Axes own = axes_of(*buffer).first(tokens.size());
    frequencies = call.floats("frequencies", product(own) * (rotary_dim / 2));
    rope.frequencies_of_token = {own, tokens, rotary_dim / 2};
  }
  rope.rotation =
      checked_rotation(rotary_dim, head_size - start, call.attribute<bool>("interleaved"),
                       call.attribute<double>("base"), frequencies);
  return rope;
}

template <bool kIsBackward>
void rope(const Call& call) {
  const char *source = kIsBackward ? "out_grad" : "x", *target = kIsBackward ? "x_grad" : "out";
  Rope rope = read_rope(call, source, 1, kIsBackward);
  const Buffer x = call.get(source);
  rope.x.data = call.data(source, x.element_type(), x.element_count());
  rope.out = call.data(target, x.element_type(), x.element_count());
  launch(rope, call.stream());
}

// Every array is [..., groups, heads of a group, head_size].
template <bool kIsBackward>
void rope_qkv(const Call& call) {
  const auto named = [](std::string name) { return kIsBackward ? name + "_grad" : name; };
  const std::string name = named("qkv");
  Rope rope = read_rope(call, name.c_str(), 2, kIsBackward);
  const Buffer packed = call.get(name);
  const int64_t size = packed.element_count(), group_heads = axes_of(packed).last(2)[0];
  const int64_t head_elements = size / group_heads;
  const int64_t key_heads = call.get(named("key")).element_count() / head_elements;
  const int64_t query_heads = group_heads - 2 * key_heads;
  require(key_heads > 0 && query_heads > 0, name, " must hold queries, keys and values");

  const auto part = [&](const char* name, int64_t heads) {
    return call.data(named(name), packed.element_type(), heads * head_elements);
  };
  (kIsBackward ? rope.out : rope.x.data) = part("qkv", group_heads);
  launch(rope,
         {int(query_heads), int(key_heads), part("query", query_heads), part("key", key_heads),
          part("value", key_heads)},
         call.stream());
}

}  // namespace

std::vector<Target> rope_targets() {
  return {target<"jaxkern_rope_forward", rope<false>>(),
          target<"jaxkern_rope_backward", rope<true>>(),
          target<"jaxkern_rope_qkv_forward", rope_qkv<false>>(),
          target<"jaxkern_rope_qkv_backward", rope_qkv<true>>()};
}

}  // namespace jaxkern::ffi

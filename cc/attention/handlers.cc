#include <algorithm>
#include <climits>
#include <vector>

#include "attention/attention.h"
#include "ffi/targets.h"

namespace jaxkern::ffi {
namespace {

using namespace attention;
using Shape = std::vector<int64_t>;

// The buffer that holds the queries, the keys or the values: all of it, or one part of each head.
struct Place {
  std::string buffer;
  int part = 0, parts = 1;

  Place grad() const { return {buffer + "_grad", part, parts}; }
};

struct Layout {
  Place query, key, value;
  bool is_time_first;

  static Layout of(const Call& call) {
    if (call.find("qkv")) return {{"qkv", 0, 3}, {"qkv", 1, 3}, {"qkv", 2, 3}, true};
    if (call.find("kv")) return {{"query"}, {"kv", 0, 2}, {"kv", 1, 2}, true};
    return {{"query"}, {"key"}, {"value"}, false};
  }
};

// Reads the buffers of a call, whose sizes all follow from query, key and value.
class Reader {
 public:
  explicit Reader(const Call& call)
      : call_(call),
        layout_(Layout::of(call)),
        type_(call.get(layout_.query.buffer).element_type()) {
    require(type_ == DataType::BF16 || type_ == DataType::F16 || type_ == DataType::F32,
            layout_.query.buffer, " must be bfloat16, float16 or float32");
    const Extents query = extents(layout_.query), key = extents(layout_.key);
    sizes_ = checked_sizes(query.batch, query.tokens, key.tokens, query.heads, key.heads,
                           query.features, extents(layout_.value).features);
    sequence_axes_ = shape("residual", 2);
    sequence_axes_.erase(sequence_axes_.end() - 2);
    require(product(sequence_axes_) == sequences(), "residual must be [..., queries, heads]");
  }

  Problem problem(bool is_backward) const {
    const int batch = sizes_.batch;
    const bool has_segments = call_.find("query_segments") || call_.find("key_segments");
    const auto segments = [&](const char* name, int64_t tokens) {
      return has_segments ? static_cast<int*>(call_.data(name, DataType::S32, batch * tokens))
                          : nullptr;
    };
    const Problem problem = {
        .type = type_ == DataType::F32   ? ElementType::kFloat32
                : type_ == DataType::F16 ? ElementType::kFloat16
                                         : ElementType::kBfloat16,
        .sizes = sizes_,
        .query = like_query(layout_.query),
        .key = like_key(layout_.key),
        .value = like_value(layout_.value),
        .out = like_out({"out"}),
        .out_low = out_low(),
        .lse = static_cast<float*>(call_.data("residual", DataType::F32, rows())),
        .lse_low = floats("residual_low", rows()),
        .query_offset = query_offset(),
        .window = window(),
        .query_lengths = {sizes_.queries, ints("query_lengths", batch)},
        .key_lengths = {sizes_.keys, ints("key_lengths", batch)},
        .query_segments = segments("query_segments", sizes_.queries),
        .key_segments = segments("key_segments", sizes_.keys),
        .mask = mask(),
        .block_mask = block_mask(),
        .scale = scale(),
        .softcap = float(call_.attribute_or("softcap", 0.0)),
        .bias = matrices("bias", own_type("bias"), 8),
        .bias_is_float32 = own_type("bias") == DataType::F32,
        .alibi_slopes = floats("alibi_slopes", sequences()),
        .sinks = floats("sinks", sequences()),
        .dropout = dropout(),
        .highest_precision = call_.attribute_or("highest_precision", false),
        .reproducible = call_.attribute_or("reproducible", false)};
    require(!is_backward || !problem.adds_to_scores() || problem.lse_low,
            "with a bias or ALiBi, the backward pass needs residual_low");
    return problem;
  }

  Gradients gradients() const {
    require(call_.find("sinks") || !call_.find("sinks_grad"), "sinks_grad needs sinks");
    return {.out = like_out({"out_grad"}),
            .lse = floats("residual_grad", rows()),
            .query = like_query(layout_.query.grad()),
            .key = like_key(layout_.key.grad()),
            .value = like_value(layout_.value.grad()),
            .scale = floats("scale_grad", rows()),
            .sinks = floats("sinks_grad", rows()),
            .bias = partial_sums("bias_grad"),
            .alibi_slopes = partial_sums("alibi_slopes_grad"),
            .correction = correction()};
  }

 private:
  struct Extents {
    int64_t batch, tokens, heads, features;
  };

  Shape shape(const std::string& name, size_t least_rank) const {
    const Buffer buffer = call_.get(name);
    const auto axes = buffer.dimensions();
    require(axes.size() >= least_rank && buffer.element_count() > 0, name, " needs ", least_rank,
            " axes or more, none of them empty");
    return Shape(axes.begin(), axes.end());
  }

  Extents extents(const Place& place) const {
    const Shape axes = shape(place.buffer, layout_.is_time_first ? 4 : 3);
    if (layout_.is_time_first) return {axes[1], axes[0], axes[2], axes.back()};
    const size_t batch_rank = axes.size() - 3;
    return {product({axes.data(), batch_rank}), axes[batch_rank], axes[batch_rank + 1],
            axes.back()};
  }

  HeadArray heads(const Place& place, int tokens, int heads, int features) const {
    const int64_t head_stride = place.parts * features, width = heads * head_stride;
    char* data = static_cast<char*>(call_.data(place.buffer, type_, width * tokens * sizes_.batch));
    return {data + place.part * features * (type_ == DataType::F32 ? 4 : 2),
            layout_.is_time_first ? width : width * tokens,
            layout_.is_time_first ? width * sizes_.batch : width,
            head_stride,
            sizes_.batch,
            tokens,
            heads,
            features};
  }
  HeadArray like_query(const Place& place) const {
    return heads(place, sizes_.queries, sizes_.heads, sizes_.head_size);
  }
  HeadArray like_key(const Place& place) const {
    return heads(place, sizes_.keys, sizes_.key_heads, sizes_.head_size);
  }
  HeadArray like_value(const Place& place) const {
    return heads(place, sizes_.keys, sizes_.key_heads, sizes_.value_size);
  }
  HeadArray like_out(const Place& place) const {
    return heads(place, sizes_.queries, sizes_.heads, sizes_.value_size);
  }

  int64_t sequences() const { return int64_t{sizes_.batch} * sizes_.heads; }
  int64_t rows() const { return sequences() * sizes_.queries; }

  float* floats(const char* name, int64_t count) const {
    return static_cast<float*>(call_.data_or_null(name, DataType::F32, count));
  }
  int* ints(const char* name, int64_t count) const {
    return static_cast<int*>(call_.data_or_null(name, DataType::S32, count));
  }

  // For a buffer that may have the inputs' type or float32.
  DataType own_type(const char* name) const {
    const auto buffer = call_.find(name);
    return buffer && buffer->element_type() == DataType::F32 ? DataType::F32 : type_;
  }

  // [..., heads, queries, keys], with the keys padded to a multiple of `step`.
  Matrices matrices(const char* name, DataType type, int step) const {
    if (!call_.find(name)) return {};
    const Shape axes = shape(name, 3);
    const std::span own(axes.data(), axes.size() - 2);
    const int64_t rows = axes[own.size()], columns = axes.back();
    require(own.size() == sequence_axes_.size() && (rows == 1 || rows == sizes_.queries) &&
                (columns == step || columns == round_up(sizes_.keys, step)),
            name, " does not broadcast to the scores");
    return {call_.data(name, type, product(axes)),
            int(product(own)),
            int(rows),
            int(columns),
            own.back() > 1,
            {own, sequence_axes_}};
  }

  Matrices mask() const {
    const BlockMask blocks = block_mask();
    if (!blocks) return matrices("mask", DataType::PRED, 1);
    const Shape axes = shape("mask_blocks", 3);
    const std::span own(axes.data(), axes.size() - 2);
    require(own.size() == sequence_axes_.size(), "mask_blocks does not broadcast to the scores");
    return {blocks.table, int(product(own)), sizes_.queries,
            sizes_.keys,  own.back() > 1,    {own, sequence_axes_}};
  }

  // mask_blocks [..., heads, rows, columns], and mask_bits [partial blocks, 8, 8, 16]
  BlockMask block_mask() const {
    if (!call_.find("mask_blocks")) return {};
    constexpr int kSide = BlockMask::kSide;
    const int rows = ceil_div(sizes_.queries, kSide), columns = ceil_div(sizes_.keys, kSide);
    const Shape axes = shape("mask_blocks", 3);
    const int64_t entries = product({axes.data(), axes.size() - 2}) * rows * columns;
    const int64_t count = shape("mask_bits", 4)[0];
    require(std::max(entries, count) <= INT_MAX, "a mask must have fewer than 2^31 blocks");
    const void* words = call_.data("mask_bits", DataType::U16, count * kSide * kSide / 16);
    return {ints("mask_blocks", entries), rows, columns, static_cast<const uint16_t*>(words),
            unsigned(count)};
  }

  PartialSums partial_sums(const char* name) const {
    if (!call_.find(name)) return {};
    const Shape axes = shape(name, 4);
    const std::span own(axes.data() + 1, axes.size() - 3);
    const int64_t rows = axes[axes.size() - 2], columns = axes.back();
    const auto fits = [](int64_t size, int64_t full, int64_t tile) {
      return size == full || (size == tile && tile < full);
    };
    require(own.size() == sequence_axes_.size() &&
                fits(rows, sizes_.queries, PartialSums::kTileRows) &&
                fits(columns, round_up(sizes_.keys, 8), PartialSums::kTileColumns),
            name, " does not have the shape of partial sums of the scores");
    Shape summed(own.size());
    std::ranges::transform(sequence_axes_, own, summed.begin(), std::divides());
    return {call_.data(name, own_type(name), product(axes)),
            own_type(name) == DataType::F32,
            int(axes[0]),
            int(product(own)),
            int(rows),
            int(columns),
            AxisMap<uint32_t>(own, sequence_axes_).inverse(),
            AxisMap<uint32_t>(summed, sequence_axes_).inverse()};
  }

  void* out_low() const {
    require(type_ != DataType::F32 || !call_.find("out_low"), "out_low needs 16-bit inputs");
    return call_.data_or_null("out_low", DataType::BF16, rows() * sizes_.value_size);
  }

  Correction correction() const {
    if (!call_.find("given_keys")) {
      return {floats("typical_key", int64_t{sizes_.batch} * sizes_.key_heads * sizes_.head_size),
              {},
              nullptr,
              0};
    }
    return {nullptr, heads({"given_keys"}, sizes_.queries, sizes_.key_heads, sizes_.head_size),
            floats("given_sums", rows()), 0};
  }

  PerBatch<float> scale() const {
    if (const float* array = floats("scale", sizes_.batch)) return {0, array};
    return {float(call_.attribute<double>("scale")), nullptr};
  }

  PerBatch<int> query_offset() const {
    if (const int* array = ints("query_offset", sizes_.batch)) return {0, array};
    return {int(std::clamp<int64_t>(call_.attribute<int64_t>("query_offset"), INT_MIN, INT_MAX)),
            nullptr};
  }

  SlidingWindow window() const {
    const auto side = [&](const char* name) {
      const int64_t keys = call_.attribute_or(name, SlidingWindow::kUnbounded);
      require(keys >= 0, name, " must not be negative");
      return std::min(keys, SlidingWindow::kUnbounded);
    };
    return {side("window_left"), call_.attribute<bool>("is_causal") ? 0 : side("window_right"),
            ints("window_left", sizes_.batch), ints("window_right", sizes_.batch)};
  }

  Dropout dropout() const {
    const void* seeds = call_.data_or_null("dropout_seeds", DataType::U32, 2 * sequences());
    if (!seeds) return {};
    const double rate = call_.attribute<double>("dropout_rate");
    require(0 <= rate && rate < 1, "dropout_rate must lie in [0, 1)");
    return {static_cast<const uint32_t*>(seeds), uint32_t(rate * 0x1p32), float(1 / (1 - rate))};
  }

  const Call& call_;
  Layout layout_;
  DataType type_;
  Sizes sizes_;
  Shape sequence_axes_;  // The batch axes and the heads.
};

void forward(const Call& call) {
  const Problem problem = Reader(call).problem(/*is_backward=*/false);
  launch_forward(problem, call.workspace(workspace_bytes(Footprint::of(problem))), call.stream());
}

void backward(const Call& call) {
  const Reader reader(call);
  const Problem problem = reader.problem(/*is_backward=*/true);
  const Gradients gradients = reader.gradients();
  void* workspace = call.workspace(workspace_bytes(Footprint::of(problem, &gradients)));
  launch_backward(problem, gradients, workspace, call.stream());
}

}  // namespace

std::vector<Target> attention_targets() {
  return {target<"jaxkern_attention_forward", forward>(),
          target<"jaxkern_attention_backward", backward>()};
}

}  // namespace jaxkern::ffi

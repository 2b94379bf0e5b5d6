#include <algorithm>
#include <climits>

#include "ffi/targets.h"
#include "rowwise/rowwise.h"

namespace jaxkern::ffi {
namespace {

using namespace rowwise;

// Reads the buffers of a call, whose sizes all follow from those of its main array. That is
// [..., width], or [..., width, inner] if strided.
class Reader {
 public:
  Reader(const Call& call, std::string_view main, bool is_strided = false) : call_(call) {
    const Axes axes = axes_of(call.get(main));
    const size_t trailing = is_strided ? 2 : 1;
    require(axes.size() >= trailing, main, " lacks an axis");
    leading_ = axes.first(axes.size() - trailing);
    shape_ = checked_shape(1, product(leading_), axes[leading_.size()]);
    inner_ = is_strided ? axes.back() : 1;
    is_strided_ = is_strided;
  }

  Shape shape() const { return shape_; }
  int64_t rows() const { return shape_.rows(); }

  Array elements(const char* name) const { return call_.floats(name, size()); }
  Array elements_or_none(const char* name) const { return call_.floats_or_none(name, size()); }

  // One float32 or float64 number for each row.
  Array numbers(const char* name, bool is_required = false) const {
    return is_required || call_.find(name) ? wide(name, rows()) : Array{};
  }

  // An operand that broadcasts to the main array.
  Broadcast broadcast(const char* name, bool is_mask = false) const {
    const std::optional<Buffer> buffer = call_.find(name);
    if (!buffer) return {};
    const Axes axes = checked_axes(name), trailing = axes.subspan(leading_.size());
    const int64_t size = buffer->element_count();
    const Array array = is_mask ? Array{call_.data(name, DataType::PRED, size), ElementType::kBool}
                                : call_.floats(name, size);
    return {array, axes, leading_, product(trailing), trailing.back() > 1};
  }

  // Rows that differ only along leading axes which none of these operands has form a group.
  void group_by(std::initializer_list<const char*> names) {
    size_t group_rank = 0;
    for (const char* name : names) {
      if (!call_.find(name)) continue;
      const Axes axes = checked_axes(name);
      for (size_t axis = group_rank; axis < leading_.size(); ++axis) {
        if (axes[axis] > 1) group_rank = axis + 1;
      }
    }
    group_axes_ = leading_.first(group_rank);
    shape_ = checked_shape(product(group_axes_), rows() / product(group_axes_), shape_.width);
  }

  Broadcast weight(const char* name) const {
    if (!call_.find(name)) return {};
    const Axes axes = checked_axes(name);
    require(axes.back() == shape_.width, name, " must be as wide as a row");
    return {call_.floats(name, product(axes)), axes, group_axes_, shape_.width, true};
  }

  Array weight_grad(const char* name) const {
    return call_.floats_or_none(name, shape_.groups * shape_.width);
  }

  // An operand with one number for each index into the first few leading axes.
  Broadcast per_row(const char* name, bool is_integer = false) const {
    const std::optional<Buffer> buffer = call_.find(name);
    if (!buffer) return {};
    const int64_t size = buffer->element_count();
    const Array array = is_integer
                            ? Array{call_.data(name, DataType::S32, size), ElementType::kInt32}
                            : wide(name, size);
    return {array, axes_of(*buffer), leading_, 1, false};
  }

  Band band() const {
    require(!leading_.empty(), "scores need an axis of queries");
    const auto bounded = [&](const char* name, int64_t absent) {
      return std::clamp(call_.attribute_or(name, absent), -Band::kUnbounded, Band::kUnbounded);
    };
    return {.scale = call_.attribute_or("scale", 1.0),
            .scales = per_row("scale"),
            .query_offset = std::clamp<int64_t>(bounded("query_offset", 0), INT_MIN, INT_MAX),
            .query_offsets = per_row("query_offset", /*is_integer=*/true),
            .queries = leading_.back(),
            .left = bounded("left", Band::kUnbounded),
            .right = bounded("right", Band::kUnbounded)};
  }

  Context context(size_t workspace_bytes) const {
    return {call_.stream(), call_.workspace(workspace_bytes)};
  }
  Context context() const { return context(workspace_bytes(shape_)); }

  template <class Params>
  void launch_softmax(const Params& params) const {
    if (!is_strided_) return launch(params, shape_, context());
    const Axes mask = params.mask ? checked_axes("mask").last(2) : Axes{};
    const Strided strided = {inner_, mask.empty() || mask[0] == 1 ? 0 : mask[1]};
    launch(params, shape_, strided, context(strided_workspace_bytes(shape_, inner_)));
  }

 private:
  int64_t size() const { return rows() * shape_.width * inner_; }

  Array wide(const char* name, int64_t size) const {
    const Array array = call_.floats(name, size);
    require(size_of(array.type) >= 4, name, " must be float32 or float64");
    return array;
  }

  // The axes of an operand that must broadcast to the main array.
  Axes checked_axes(const char* name) const {
    const Axes axes = axes_of(call_.get(name));
    const Axes full = {leading_.data(), leading_.size() + 1 + is_strided_};
    const auto fits = [](int64_t own, int64_t size) { return own == 1 || own == size; };
    require(std::ranges::equal(axes, full, fits), name, " does not broadcast to the main array");
    return axes;
  }

  const Call& call_;
  Axes leading_, group_axes_;
  Shape shape_;
  int64_t inner_;
  bool is_strided_;
};

NormOptions norm_options(const Call& call) {
  return {call.attribute<bool>("centers"), call.attribute<double>("epsilon")};
}

void norm_forward(const Call& call) {
  Reader reader(call, "x");
  reader.group_by({"scale", "bias", "input_bias"});
  const Array residual = reader.elements_or_none("residual");
  require(!residual || reader.elements("total").type == residual.type,
          "total must have the type of residual");
  launch(NormForward{norm_options(call), reader.elements("x"), residual, reader.weight("scale"),
                     reader.weight("bias"), reader.weight("input_bias"), reader.elements("out"),
                     residual ? reader.elements("total") : Array{}, reader.numbers("mean"),
                     reader.numbers("variance")},
         reader.shape(), reader.context());
}

void norm_backward(const Call& call) {
  Reader reader(call, "out_grad");
  reader.group_by({"scale", "scale_grad", "bias_grad", "input_bias_grad"});
  const NormOptions options = norm_options(call);
  const Array variance = reader.numbers("variance", /*is_required=*/true);
  require(size_of(variance.type) >= 8 || !call.has_float64(),
          "variance must be float64 if any other buffer is");
  launch(NormBackward{options, reader.elements(call.find("total") ? "total" : "x"),
                      reader.weight("scale"), reader.numbers("mean", options.centers), variance,
                      reader.elements("out_grad"), reader.elements_or_none("total_grad"),
                      reader.numbers("mean_grad"), reader.numbers("variance_grad"),
                      reader.elements("x_grad"), reader.elements_or_none("residual_grad"),
                      reader.weight_grad("scale_grad"), reader.weight_grad("bias_grad"),
                      reader.weight_grad("input_bias_grad")},
         reader.shape(),
         reader.context(norm_backward_workspace_bytes(reader.shape(), size_of(variance.type))));
}

enum class Kind { kLastAxis, kStrided, kAttention };

Logits read_logits(const Call& call, const Reader& reader, Kind kind) {
  const Array x = reader.elements("x");
  const Broadcast mask = reader.broadcast("mask", /*is_mask=*/true);
  if (kind != Kind::kAttention) return {call.attribute<bool>("log"), x, {}, mask, {}, {}};
  return {false, x, reader.band(), mask, reader.broadcast("bias"), reader.per_row("alibi_slopes")};
}

template <Kind kKind>
void softmax_forward(const Call& call) {
  const Reader reader(call, "x", kKind == Kind::kStrided);
  reader.launch_softmax(SoftmaxForward{read_logits(call, reader, kKind), reader.elements("out")});
}

template <Kind kKind>
void softmax_backward(const Call& call) {
  const Reader reader(call, "x", kKind == Kind::kStrided);
  reader.launch_softmax(SoftmaxBackward{read_logits(call, reader, kKind),
                                        reader.elements("out_grad"), reader.elements("x_grad"),
                                        reader.elements_or_none("logit_grad")});
}

}  // namespace

std::vector<Target> rowwise_targets() {
  return {target<"jaxkern_norm_forward", norm_forward>(),
          target<"jaxkern_norm_backward", norm_backward>(),
          target<"jaxkern_softmax_forward", softmax_forward<Kind::kLastAxis>>(),
          target<"jaxkern_softmax_backward", softmax_backward<Kind::kLastAxis>>(),
          target<"jaxkern_strided_softmax_forward", softmax_forward<Kind::kStrided>>(),
          target<"jaxkern_strided_softmax_backward", softmax_backward<Kind::kStrided>>(),
          target<"jaxkern_attention_softmax_forward", softmax_forward<Kind::kAttention>>(),
          target<"jaxkern_attention_softmax_backward", softmax_backward<Kind::kAttention>>()};
}

}  // namespace jaxkern::ffi

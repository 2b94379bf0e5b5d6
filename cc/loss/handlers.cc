#include "ffi/targets.h"
#include "loss/cross_entropy.h"
#include "loss/logits_grad.h"

namespace jaxkern::ffi {
namespace {

using namespace loss;

template <bool kIsBackward>
void cross_entropy(const Call& call) {
  const Axes axes = axes_of(call.get("logits"));
  require(!axes.empty(), "logits lacks an axis");
  const rowwise::Shape shape =
      rowwise::checked_shape(1, product(axes.first(axes.size() - 1)), axes.back());
  const bool has_gradient = kIsBackward || call.find("logits_grad");
  const auto floats = [&](const char* name, bool is_wanted) {
    return static_cast<float*>(is_wanted ? call.data(name, DataType::F32, shape.rows()) : nullptr);
  };
  const CrossEntropy params = {
      .logits = call.floats("logits", product(axes)),
      .labels = static_cast<const int*>(call.data("labels", DataType::S32, shape.rows())),
      .ignore_index = call.attribute<int64_t>("ignore_index"),
      .label_smoothing = float(call.attribute<double>("label_smoothing")),
      .z_loss = float(call.attribute<double>("z_loss")),
      .softcap = float(call.attribute_or("softcap", 0.0)),
      .loss = floats("loss", !kIsBackward),
      .maximum = floats("maximum", kIsBackward || call.find("maximum")),
      .log_sum = floats("log_sum", kIsBackward || call.find("log_sum")),
      .class_count = floats("class_count", call.find("class_count").has_value()),
      .loss_grad = floats("loss_grad", has_gradient),
      .logits_grad = has_gradient ? call.floats("logits_grad", product(axes)) : Array{}};
  require(size_of(params.logits.type) <= 4 && size_of(params.logits_grad.type) <= 4,
          "logits must have 16 or 32 bits");
  (kIsBackward ? launch_backward : launch_forward)(
      params, shape, {call.stream(), call.workspace(workspace_bytes(shape))});
}

// `offsets` has the dtype of `logits_grad`, so that the two can be one buffer.
void logits_grad(const Call& call) {
  const auto [rows, width] = call.sizes<2>("offsets");
  const int segment = checked_size(call.attribute<int64_t>("segment"));
  require(width % 8 == 0 && segment % 8 == 0, "rows and segments must be multiples of 8 wide");
  const auto floats = [&, rows = int64_t{rows}](const char* name, int columns) {
    return call.data(name, DataType::F32, rows * columns);
  };
  const Array offsets = call.floats("offsets", int64_t{rows} * width);
  const LogitsGrad params = {
      .rows = rows,
      .width = width,
      .segment_columns = segment,
      .offsets = offsets.data,
      .maxima = static_cast<float*>(floats("maxima", ceil_div(width, segment))),
      .labels = static_cast<int*>(call.data("labels", DataType::S32, rows)),
      .terms = static_cast<RowTerms*>(floats("terms", sizeof(RowTerms) / sizeof(float))),
      .inverse_cap = float(call.attribute<double>("inverse_cap")),
      .grad = call.floats("logits_grad", int64_t{rows} * width)};
  require(offsets.type == params.grad.type && !call.has_float64(),
          "offsets and their gradient must have one dtype, of 16 or 32 bits");
  launch_logits_grad(params, call.stream());
}

}  // namespace

std::vector<Target> loss_targets() {
  return {target<"jaxkern_cross_entropy_forward", cross_entropy<false>>(),
          target<"jaxkern_cross_entropy_backward", cross_entropy<true>>(),
          target<"jaxkern_logits_grad", logits_grad>()};
}

}  // namespace jaxkern::ffi

#include "ffi/targets.h"
#include "pointwise/pointwise.h"

namespace jaxkern::ffi {
namespace {

using namespace pointwise;
using Names = std::initializer_list<const char*>;

// Reads the buffers of a sweep. Their sizes follow from the main array, [..., width], and from
// `halves`: a packed array and its bias are [..., 2, width].
class Reader {
 public:
  // Rows that share these buffers form a group. Where nothing tells columns apart, all is flat.
  Reader(const Call& call, const char* main, Names per_feature, bool has_columns = false)
      : call_(call), halves_(call.find("packed") ? 2 : 1) {
    require(!call.has_float64(), "every buffer must have 16 or 32 bits");
    const Axes axes = axes_of(call.get(main));
    for (const char* name : per_feature) has_columns |= call.find(name).has_value();
    if (!has_columns && halves_ == 1) {
      shape_ = checked_shape(1, product(axes), 1);
      return;
    }
    require(!axes.empty(), main, " must have an axis");
    leading_ = axes.first(axes.size() - 1);
    for (const char* name : per_feature) {
      if (!call.find(name)) continue;
      const Axes own = axes_of(call.get(name));
      require(own.size() == leading_.size() + halves_, name,
              " must have as many axes as its array");
      for (size_t axis = group_axes_.size(); axis < leading_.size(); ++axis) {
        if (own[axis] > 1) group_axes_ = leading_.first(axis + 1);
      }
    }
    shape_ = checked_shape(product(group_axes_), product(leading_.subspan(group_axes_.size())),
                           axes.back());
  }

  Shape shape() const { return shape_; }

  Rows rows(const char* name) const { return {call_.floats(name, size()), shape_.width}; }
  Rows rows_or_none(const char* name) const { return call_.find(name) ? rows(name) : Rows{}; }

  Weight weight(const char* name) const {
    if (!call_.find(name)) return {};
    const Axes own = axes_of(call_.get(name)).first(leading_.size());
    const int pitch = halves_ * shape_.width;
    return {{call_.floats(name, product(own) * pitch), pitch}, {own, group_axes_}};
  }

  Array per_token(const char* name) const { return call_.floats(name, shape_.rows()); }

  GateAndUp<Rows> gate_and_up(const char* packed, const char* gate, const char* up) const {
    if (halves_ == 1) return {rows(gate), rows(up)};
    return split({call_.floats(packed, 2 * size()), 2 * shape_.width});
  }

  GateAndUp<Weight> packed_bias() const {
    if (!call_.find("bias")) return {};
    const auto [rows, row_of_group] = weight("bias");
    const auto [gate, up] = split(rows);
    return {{gate, row_of_group}, {up, row_of_group}};
  }

  Sums bias_grad() const {
    if (!call_.find("bias_grad")) return {};
    return {call_.floats("bias_grad", shape_.groups * halves_ * shape_.width),
            static_cast<float*>(call_.workspace(halves_ * column_sums_workspace_bytes(shape_)))};
  }

 private:
  int64_t size() const { return shape_.rows() * shape_.width; }

  GateAndUp<Rows> split(Rows first) const {
    const Rows second = {first.array, first.pitch, shape_.width};
    if (call_.attribute<bool>("gate_first")) return {first, second};
    return {second, first};
  }

  const Call& call_;
  int halves_;
  Axes leading_, group_axes_;
  Shape shape_;
};

Activation activation(const Call& call, bool is_gate = false) {
  return activation_from(call.attribute<int64_t>("activation"), is_gate);
}

template <bool kIsBackward>
void bias_activation(const Call& call) {
  const Reader reader(call, "x", {"bias", "bias_grad"});
  const BiasActivation operands = {reader.shape(), activation(call), reader.rows("x"),
                                   reader.weight("bias")};
  if (!kIsBackward) return launch_forward(operands, reader.rows("out"), call.stream());
  launch_backward(operands, reader.rows("out_grad"), reader.rows("x_grad"), reader.bias_grad(),
                  call.stream());
}

template <bool kIsBackward>
void gated_activation(const Call& call) {
  require(call.find("packed") || !(call.find("bias") || call.find("bias_grad")),
          "a bias must come with a packed array");
  const Reader reader(call, kIsBackward ? "out_grad" : "out", {"bias", "bias_grad"});
  const GatedActivation operands = {reader.shape(), activation(call, /*is_gate=*/true),
                                    reader.gate_and_up("packed", "gate", "up"),
                                    reader.packed_bias()};
  if (!kIsBackward) return launch_forward(operands, reader.rows("out"), call.stream());
  launch_backward(operands, reader.rows("out_grad"),
                  reader.gate_and_up("packed_grad", "gate_grad", "up_grad"), reader.bias_grad(),
                  call.stream());
}

void residual_add_bias(const Call& call) {
  const Reader reader(call, "hidden", {"attention_bias", "bias"});
  launch_forward(ResidualAddBias{reader.shape(), call.attribute<int64_t>("shards"),
                                 call.attribute<bool>("divides_attention"), reader.rows("hidden"),
                                 reader.rows("residual"), reader.rows_or_none("attention"),
                                 reader.weight("attention_bias"), reader.weight("bias")},
                 reader.rows("out"), call.stream());
}

void moe_residual_mix(const Call& call) {
  const Reader reader(call, "residual", {"residual_weight", "mlp_weight"}, /*has_columns=*/true);
  const auto weighted = [&](const char* x, const char* per_feature, const char* per_token) {
    if (!call.find(per_feature)) return Weighted{reader.rows(x), {}, reader.per_token(per_token)};
    return Weighted{reader.rows(x), reader.weight(per_feature), {}};
  };
  launch_forward(
      ResidualMix{reader.shape(), weighted("residual", "residual_weight", "residual_token_weight"),
                  weighted("mlp_output", "mlp_weight", "mlp_token_weight")},
      reader.rows("out"), call.stream());
}

}  // namespace

std::vector<Target> pointwise_targets() {
  return {target<"jaxkern_bias_activation_forward", bias_activation<false>>(),
          target<"jaxkern_bias_activation_backward", bias_activation<true>>(),
          target<"jaxkern_gated_activation_forward", gated_activation<false>>(),
          target<"jaxkern_gated_activation_backward", gated_activation<true>>(),
          target<"jaxkern_residual_add_bias", residual_add_bias>(),
          target<"jaxkern_moe_residual_mix", moe_residual_mix>()};
}

}  // namespace jaxkern::ffi

#include "ffi/targets.h"
#include "gemm/weight_only/gemm.h"

namespace jaxkern::ffi {
namespace {

using namespace matmul;

int checked_size(int64_t size) {
  if (size < 1 || size >= kTooLong) {
    throw std::invalid_argument("an axis must have 1 to 2^30 - 1 entries, not " +
                                std::to_string(size));
  }
  return size;
}

// The size of an axis, counted from the end.
int size_along(const Call& call, const char* name, size_t axis) {
  const auto sizes = call.get(name).dimensions();
  if (sizes.size() < axis) throw std::invalid_argument(std::string(name) + " has too few axes");
  return checked_size(sizes[sizes.size() - axis]);
}

// Without the attribute, the groups are equal.
WeightShape weight_shape(const Call& call) {
  if (call.has_float64()) throw std::invalid_argument("no buffer may be float64");
  const int rows = size_along(call, "values", 2), groups = size_along(call, "scales", 2);
  const int64_t group_size = call.attribute_or<int64_t>("group_size", rows / groups);
  return {rows, size_along(call, "values", 1), checked_size(std::min<int64_t>(group_size, rows))};
}

Conversion conversion(const Call& call) {
  const WeightShape shape = weight_shape(call);
  const int64_t count = call.get("values").element_count(), matrices = count / shape.value_count();
  return {matrices, shape, call.floats("weight", count),
          static_cast<int8_t*>(call.data("values", DataType::S8, count)),
          static_cast<float*>(call.data("scales", DataType::F32, matrices * shape.scale_count()))};
}

void quantize(const Call& call) { launch_quantize(conversion(call), call.stream()); }

void dequantize(const Call& call) { launch_dequantize(conversion(call), call.stream()); }

void quantized_matmul(const Call& call) {
  Product product = {};
  const WeightShape shape = product.shape = weight_shape(call);
  product.entries = size_along(call, "x", 3);
  product.tokens = size_along(call, "x", 2);
  const int64_t all_tokens = int64_t{product.entries} * product.tokens;
  product.x = call.floats("x", all_tokens * shape.rows);
  product.out = call.floats("out", all_tokens * shape.columns);
  require(product.out.type == product.x.type || product.out.type == ElementType::kFloat32, "out",
          "have the dtype of x, or float32");
  product.activation = pointwise::activation_from(call.attribute<int64_t>("activation"));

  // Sets the stride of an array that holds one entry or all, and gives the size that it must have.
  const auto measure = [&](const char* name, int64_t one_entry, int64_t& stride) {
    const std::optional<Buffer> buffer = call.find(name);
    stride = buffer && int64_t(buffer->element_count()) > one_entry ? one_entry : 0;
    return one_entry + stride * (product.entries - 1);
  };
  product.values = static_cast<int8_t*>(call.data(
      "values", DataType::S8, measure("values", shape.value_count(), product.values_stride)));
  product.scales = static_cast<float*>(call.data(
      "scales", DataType::F32, measure("scales", shape.scale_count(), product.scales_stride)));
  product.bias = call.floats_or_none("bias", measure("bias", shape.columns, product.bias_stride));

  const Buffer workspace = call.get("workspace");
  launch_product(product, workspace.untyped_data(), workspace.size_bytes(), call.stream());
}

}  // namespace

std::vector<Target> quantized_targets() {
  return {target<"jaxkern_quantize", quantize>(), target<"jaxkern_dequantize", dequantize>(),
          target<"jaxkern_quantized_matmul", quantized_matmul>()};
}

}  // namespace jaxkern::ffi

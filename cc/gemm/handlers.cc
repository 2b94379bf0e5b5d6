#include "ffi/targets.h"
#include "gemm/weight_only/gemm.h"
#include "quantization/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace gemm;

void quantized_matmul(const Call& call) {
  Product product = {};
  const WeightShape shape = product.shape = weight_shape(call);
  product.entries = size_along(call, "x", 3);
  product.tokens = size_along(call, "x", 2);
  const int64_t all_tokens = int64_t{product.entries} * product.tokens;
  product.x = call.floats("x", all_tokens * shape.rows);
  product.out = call.floats("out", all_tokens * shape.columns);
  require(product.out.type == product.x.type || product.out.type == ElementType::kFloat32,
          "out must have the dtype of x, or float32");
  product.activation = activation_from(call.attribute<int64_t>("activation"));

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

std::vector<Target> gemm_targets() {
  return {target<"jaxkern_quantized_matmul", quantized_matmul>()};
}

}  // namespace jaxkern::ffi

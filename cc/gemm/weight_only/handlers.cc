#include "ffi/targets.h"
#include "gemm/weight_only/gemm.h"
#include "quantization/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace gemm::weight_only;

void quantized_matmul(const Call& call) {
  Gemm problem = {};
  const WeightShape shape = problem.shape = weight_shape(call);
  problem.entries = size_along(call, "x", 3);
  problem.tokens = size_along(call, "x", 2);
  const int64_t all_tokens = int64_t{problem.entries} * problem.tokens;
  problem.x = call.floats("x", all_tokens * shape.rows);
  problem.out = call.floats("out", all_tokens * shape.columns);
  require(problem.out.type == problem.x.type || problem.out.type == ElementType::kFloat32,
          "out must have the dtype of x, or float32");
  problem.activation = activation_from(call.attribute<int64_t>("activation"));

  // Sets the stride of an array that holds one entry or all, and gives the size that it must have.
  const auto measure = [&](const char* name, int64_t one_entry, int64_t& stride) {
    const std::optional<Buffer> buffer = call.find(name);
    stride = buffer && int64_t(buffer->element_count()) > one_entry ? one_entry : 0;
    return one_entry + stride * (problem.entries - 1);
  };
  problem.values = static_cast<int8_t*>(call.data(
      "values", DataType::S8, measure("values", shape.value_count(), problem.values_stride)));
  problem.scales = static_cast<float*>(call.data(
      "scales", DataType::F32, measure("scales", shape.scale_count(), problem.scales_stride)));
  problem.bias = call.floats_or_none("bias", measure("bias", shape.columns, problem.bias_stride));

  const Buffer workspace = call.get("workspace");
  launch_gemm(problem, workspace.untyped_data(), workspace.size_bytes(), call.stream());
}

}  // namespace

std::vector<Target> weight_only_targets() {
  return {target<"jaxkern_quantized_matmul", quantized_matmul>()};
}

}  // namespace jaxkern::ffi

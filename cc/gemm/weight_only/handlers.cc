#include "ffi/targets.h"
#include "gemm/weight_only/gemm.h"
#include "quantization/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace gemm::weight_only;

void quantized_matmul(const Call& call) {
  Gemm problem = {};
  const WeightShape shape = problem.shape = weight_shape(call, size_along(call, "x", 1));
  problem.entries = size_along(call, "x", 3);
  problem.tokens = size_along(call, "x", 2);
  const int64_t all_tokens = int64_t{problem.entries} * problem.tokens;
  problem.x = call.floats("x", all_tokens * shape.rows);
  problem.out = call.floats("out", all_tokens * shape.columns);
  require(problem.out.type == problem.x.type || problem.out.type == ElementType::kFloat32,
          "out must have the dtype of x, or float32");
  problem.activation = activation_from(call.attribute<int64_t>("activation"));

  problem.leaves = weight_leaves(call, shape, problem.entries);
  const std::optional<Buffer> bias = call.find("bias");
  problem.bias_stride = bias && int64_t(bias->element_count()) > shape.columns ? shape.columns : 0;
  problem.bias =
      call.floats_or_none("bias", shape.columns + problem.bias_stride * (problem.entries - 1));

  const Buffer workspace = call.get("workspace");
  launch_gemm(problem, workspace.untyped_data(), workspace.size_bytes(), call.stream());
}

}  // namespace

std::vector<Target> weight_only_targets() {
  return {target<"jaxkern_quantized_matmul", quantized_matmul>()};
}

}  // namespace jaxkern::ffi

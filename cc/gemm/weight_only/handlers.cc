#include "ffi/targets.h"
#include "gemm/weight_only/gemm.h"
#include "quantization/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace gemm::weight_only;

// The fields that all calls have, but for the leaves. `x` is [entries, tokens, rows].
Gemm read_gemm(const Call& call, const char* x, const WeightShape& shape, int entries,
               int matrices) {
  Gemm problem = {.entries = entries, .tokens = size_along(call, x, 2), .shape = shape};
  const int64_t all_tokens = int64_t{entries} * problem.tokens;
  problem.x = call.floats(x, all_tokens * shape.rows);
  problem.is_gated = call.attribute_or("gated", false);
  problem.columns = shape.columns >> problem.is_gated;
  problem.out = call.floats("out", all_tokens * problem.columns);
  require(problem.out.type == problem.x.type || problem.out.type == ElementType::kFloat32,
          "out must have the dtype of ", x, ", or float32");
  const std::optional<Buffer> bias = call.find("bias");
  problem.bias_stride = bias && int64_t(bias->element_count()) > shape.columns ? shape.columns : 0;
  problem.bias = call.floats_or_none("bias", shape.columns + problem.bias_stride * (matrices - 1));
  if (!problem.is_gated) return problem;

  require(shape.columns % 32 == 0, "a gate must have a multiple of 16 columns");
  problem.first_columns[call.attribute<bool>("gate_first")] = problem.columns;
  if (char* biases = static_cast<char*>(problem.bias.data)) {
    problem.bias.data = biases + problem.first_columns[0] * size_of(problem.bias.type);
    problem.up_bias = biases + problem.first_columns[1] * size_of(problem.bias.type);
  }
  return problem;
}

Gemm read_quantized(const Call& call, const char* x, int entries, int matrices) {
  const WeightShape shape = weight_shape(call, size_along(call, x, 1));
  Gemm problem = read_gemm(call, x, shape, entries, matrices);
  problem.leaves = weight_leaves(call, shape, matrices);
  return problem;
}

// Only a chain calls this: alone, XLA's GEMM is as fast.
void small_matmul(const Call& call) {
  const auto [rows, columns] = call.sizes<2>("values");
  Gemm problem = read_gemm(call, "x", {rows, columns, rows, Format::kPlain}, 1, 1);
  problem.leaves.values.data = static_cast<char*>(
      call.data("values", call.get("x").element_type(), int64_t{rows} * columns));
  problem.activation = activation_from(
      call.attribute_or("activation", int64_t(Activation::kIdentity)), problem.is_gated);
  launch_gemm(problem, nullptr, 0, call.stream());
}

void quantized_matmul(const Call& call) {
  const int entries = size_along(call, "x", 3);
  Gemm problem = read_quantized(call, "x", entries, entries);
  problem.activation = activation_from(call.attribute<int64_t>("activation"), problem.is_gated);
  const Buffer workspace = call.get("workspace");
  launch_gemm(problem, workspace.untyped_data(), workspace.size_bytes(), call.stream());
}

void quantized_groups(const Call& call) {
  const int groups = size_along(call, "group_sizes", 1);
  Gemm problem = read_quantized(call, "lhs", 1, groups);
  problem.activation = Activation::kIdentity;
  problem.groups.entries = 1, problem.groups.count = groups, problem.groups.rows = problem.tokens;
  problem.groups.sizes = static_cast<int*>(call.data("group_sizes", DataType::S32, groups));
  problem.out_rows =
      static_cast<int*>(call.data_or_null("out_rows", DataType::S32, problem.tokens));
  // The kernel that adds a workspace's sums knows no groups.
  launch_gemm(problem, nullptr, 0, call.stream());
}

}  // namespace

std::vector<Target> weight_only_targets() {
  return {target<"jaxkern_small_matmul", small_matmul>(),
          target<"jaxkern_quantized_matmul", quantized_matmul>(),
          target<"jaxkern_gemm_quantized", quantized_groups>()};
}

}  // namespace jaxkern::ffi

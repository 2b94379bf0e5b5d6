// The custom calls of fp8 GEMMs. Blocks are bytes, [bands, blocks, 132, 128]. Other buffers, and
// pairs of them, are as in the grouped GEMM's calls.
#include "common/runtime.h"
#include "ffi/targets.h"
#include "gemm/buffers.h"
#include "gemm/fp8/fp8.h"

namespace jaxkern::ffi {
namespace {

using namespace gemm;
using fp8::Block;
using fp8::kBlockSize;
using Kind = fp8::Quantize::Kind;

// Of a matrix with that many columns. Null if the call has no such buffer.
Block* read_blocks(const Call& call, const std::string& name, int64_t bands, int columns) {
  const int64_t bytes = bands * ceil_div(columns, kBlockSize) * sizeof(Block);
  return static_cast<Block*>(call.data_or_null(name, DataType::U8, bytes));
}

void require_hopper() {
  require(is_hopper(), "the fp8 kernels need a GPU of compute capability 9.0 (Hopper)");
}

fp8::Quantize::Target read_target(const Call& call, const Groups& groups, int columns,
                                  const std::string& suffix = "") {
  const int64_t bands = fp8::bands_for(groups);
  return {read_blocks(call, "by_rows" + suffix, bands, columns),
          read_blocks(call, "by_columns" + suffix, bands, columns), ceil_div(columns, kBlockSize)};
}

// x [rows, N], perhaps gathered by x_rows; or weight [matrices, K, N]
void quantize(const Call& call) {
  require_hopper();
  const bool is_weight = call.find("weight").has_value();
  const char* name = is_weight ? "weight" : "x";
  const Axes axes = axes_of(call.get(name));
  require(axes.size() == size_t(2 + is_weight), name, " has the wrong number of axes");
  const int columns = checked_size(axes.back()), rows = checked_size(product(axes) / columns);
  const int taken = call.find("x_rows") ? call.sizes<1>("x_rows")[0] : rows;
  const GemmBuffers buffers(call, name);
  fp8::Quantize job = {.kind = is_weight ? Kind::kWeight : Kind::kPlain,
                       .type = buffers.type(),
                       .groups = is_weight ? Groups{.entries = int(axes[0]), .rows = int(axes[1])}
                                           : buffers.groups(taken),
                       .columns = columns,
                       .x = {buffers.read(name, rows, columns), buffers.integers("x_rows", taken)}};
  job.targets[0] = read_target(call, job.groups, columns);
  launch_quantize(job, buffers.launch_for(job.groups));
}

// preactivation [rows, N], or a pair, perhaps gathered by out_rows
fp8::Quantize read_activation(const Call& call, const GemmBuffers& buffers, Kind kind) {
  require_hopper();
  const bool is_gated = call.attribute<bool>("gated");
  const auto [rows, width] = call.sizes<2>("preactivation");
  const int columns = is_gated && !call.find("preactivation_up") ? width / 2 : width;
  return {.kind = kind,
          .type = buffers.type(),
          .groups = buffers.groups(rows),
          .columns = columns,
          .x = {buffers.read("preactivation", rows, columns, is_gated),
                buffers.integers("out_rows", rows)},
          .activation = activation_from(call.attribute<int64_t>("activation"), is_gated)};
}

void activation(const Call& call) {
  const GemmBuffers buffers(call, "preactivation");
  fp8::Quantize job = read_activation(call, buffers, Kind::kActivate);
  job.targets[0] = read_target(call, job.groups, job.columns);
  launch_quantize(job, buffers.launch_for(job.groups));
}

void activation_grad(const Call& call) {
  const GemmBuffers buffers(call, "preactivation");
  fp8::Quantize job = read_activation(call, buffers, Kind::kActivationGrad);
  const int rows = job.groups.entries * job.groups.rows, columns = job.columns;
  const int blocks = ceil_div(columns, kBlockSize);
  job.out_grad = buffers.read("out_grad", rows, columns);
  job.factors = buffers.floats("factors", rows);
  job.factors_grad = buffers.floats("factors_grad", int64_t{rows} * blocks * fp8::kDotsPerBlock);

  auto& [gate, up, activated] = job.targets;
  activated = {nullptr, read_blocks(call, "activated", fp8::bands_for(job.groups), columns),
               blocks};
  if (job.x.is_pair() && !call.find("preactivation_up")) {
    require(columns % kBlockSize == 0, "the halves of one matrix must be whole blocks");
    gate = up = read_target(call, job.groups, 2 * columns);
    require(gate.by_rows && gate.by_columns, "the gradient is written both ways");
    auto& second = call.attribute<bool>("gate_first") ? up : gate;
    second.by_rows += blocks, second.by_columns += blocks;
  } else {
    gate = read_target(call, job.groups, columns);
    if (job.x.is_pair()) up = read_target(call, job.groups, columns, "_up");
  }
  if (call.find("preactivation_grad")) {
    const Matrices floats = buffers.read("preactivation_grad", rows, columns, job.x.is_pair());
    gate.floats = {{floats.parts[0]}, floats.row_stride};
    up.floats = {{floats.parts[1]}, floats.row_stride};
  }
  launch_quantize(job, buffers.launch_for(job.groups));
}

Operand read_operand(const Call& call, const std::string& name, int64_t bands, int columns) {
  call.get(name);
  return {
      {{read_blocks(call, name, bands, columns), read_blocks(call, name + "_up", bands, columns)},
       ceil_div(columns, kBlockSize)}};
}

// lhs by rows @ rhs by columns or, under kNT, by rows.
Problem read_product(const Call& call, const GemmBuffers& buffers, Layout layout, int rows, int n) {
  require_hopper();
  const bool is_transposed = layout == Layout::kNT;
  const int k = checked_size(int64_t{call.sizes<4>("lhs")[1]} * kBlockSize);
  const int bands_each = ceil_div(is_transposed ? n : k, kBlockSize);
  Groups groups = buffers.groups(rows);
  groups.share_weights = call.sizes<4>("rhs")[0] == int64_t{groups.count} * bands_each;
  return {.layout = layout,
          .type = buffers.type(),
          .groups = groups,
          .n = n,
          .k = k,
          .a = read_operand(call, "lhs", fp8::bands_for(groups), k),
          .b = read_operand(call, "rhs", int64_t{groups.matrices()} * bands_each,
                            is_transposed ? k : n)};
}

// With `transposed`, pairs add their products.
void matmul(const Call& call) {
  const GemmBuffers buffers(call, "out");
  const bool is_transposed = call.attribute<bool>("transposed");
  const auto [rows, n] = call.sizes<2>("out");
  const Problem problem =
      read_product(call, buffers, is_transposed ? Layout::kNT : Layout::kNN, rows, n);
  const Groups& groups = problem.groups;
  require(problem.a.is_pair() == problem.b.is_pair() && (is_transposed || !problem.a.is_pair()),
          "pairs must be on both sides, and transposed");
  const Store store = {.out = buffers.read("out", rows, n),
                       .bias = buffers.bias(groups, n),
                       .row_indices = buffers.integers("out_rows", rows)};
  fp8::launch_gemm(problem, store, buffers.launch_for(groups));
}

// activation(lhs @ rhs) -> by_rows, and perhaps the preactivation. Without that, no buffer tells
// the `rows`, the `columns` of each rhs, or whether it is `half`: float16, and not bfloat16.
void matmul_activation(const Call& call) {
  const GemmBuffers buffers(
      call, call.attribute<bool>("half") ? ElementType::kFloat16 : ElementType::kBfloat16);
  const bool is_gated = call.attribute<bool>("gated");
  const int rows = checked_size(call.attribute<int64_t>("rows"));
  const int columns = checked_size(call.attribute<int64_t>("columns"));
  Problem problem = read_product(call, buffers, Layout::kNN, rows, columns);
  if (is_gated && !problem.b.is_pair()) {
    require(columns % (2 * kBlockSize) == 0, "the halves of one matrix must be whole blocks");
    problem.n = columns / 2;
    auto& [gate, up] = problem.b.parts;
    up = problem.b.at<Block>(0, 0, problem.n / kBlockSize);
    if (!call.attribute<bool>("gate_first")) std::swap(gate, up);
  }
  require(!problem.a.is_pair() && problem.b.is_pair() == is_gated, "only a gate takes a pair");
  require(problem.n % 8 == 0, "the activation must have a multiple of 8 columns, not ", problem.n);

  const Groups& groups = problem.groups;
  Store store = {.bias = buffers.bias(groups, problem.n, is_gated),
                 .row_indices = buffers.integers("out_rows", rows)};
  if (call.find("preactivation")) {
    store.out = buffers.read("preactivation", rows, problem.n, is_gated);
  }
  const fp8::Hidden hidden = {activation_from(call.attribute<int64_t>("activation"), is_gated),
                              read_blocks(call, "by_rows", fp8::bands_for(groups), problem.n)};
  fp8::launch_gemm(problem, store, buffers.launch_for(groups), hidden);
}

// Both by columns, of as many `rows` -> out [matrices, K, N]
void weight_grad(const Call& call) {
  require_hopper();
  const GemmBuffers buffers(call, "out");
  const auto [matrices, m, n] = call.sizes<3>("out");
  const Groups groups = buffers.groups(checked_size(call.attribute<int64_t>("rows")));
  const Problem problem = {.layout = Layout::kTN,
                           .type = buffers.type(),
                           .groups = groups,
                           .m = m,
                           .n = n,
                           .a = read_operand(call, "lhs", fp8::bands_for(groups), m),
                           .b = read_operand(call, "rhs", fp8::bands_for(groups), n)};
  require(!problem.a.is_pair(), "a weight's gradient takes no pairs");
  const Matrices out = buffers.read("out", checked_size(int64_t{groups.matrices()} * m), n);
  fp8::launch_gemm(problem, {.out = out, .bias = {}}, buffers.launch_for(groups));
}

}  // namespace

std::vector<Target> fp8_targets() {
  return {target<"jaxkern_fp8_quantize", quantize>(),
          target<"jaxkern_fp8_activation", activation>(),
          target<"jaxkern_fp8_activation_grad", activation_grad>(),
          target<"jaxkern_fp8_gemm", matmul>(),
          target<"jaxkern_fp8_gemm_activation", matmul_activation>(),
          target<"jaxkern_fp8_weight_grad", weight_grad>()};
}

}  // namespace jaxkern::ffi

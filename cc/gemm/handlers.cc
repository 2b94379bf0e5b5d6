// The grouped GEMM's custom calls, one for each epilogue. They share these buffers:
//
//   lhs [rows, K]    rhs [matrices, K, N], or transposed    group_sizes [entries, groups]
//   lhs_rows, rhs_rows, out_rows [rows]    bias [matrices, N] in float32
#include "ffi/targets.h"
#include "gemm/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace gemm;

class Reader : public GemmBuffers {
 public:
  explicit Reader(const Call& call)
      : GemmBuffers(call, "lhs"),
        rows_(call.find("lhs_rows") ? call.sizes<1>("lhs_rows")[0] : call.sizes<2>("lhs")[0]) {
    problem_.type = type();
    problem_.highest_precision = call.attribute_or("highest_precision", false);
    problem_.groups = groups(rows_);
  }

  // rows @ weights.
  const Problem& multiply(Layout layout, bool is_gated = false) {
    const auto [matrices, rows, columns] = call_.sizes<3>("rhs");
    const int own_columns = is_gated && !call_.find("rhs_up") ? columns / 2 : columns;
    problem_.layout = layout;
    problem_.groups.share_weights = matrices == problem_.groups.count;
    problem_.k = layout == Layout::kNN ? rows : own_columns;
    problem_.n = layout == Layout::kNN ? own_columns : rows;
    problem_.a = operand("lhs", problem_.k, is_gated && layout == Layout::kNT);
    problem_.b = {read("rhs", int64_t{problem_.groups.matrices()} * rows, own_columns, is_gated)};
    return problem_;
  }

  // rows.T @ rows.
  const Problem& sum_over_rows() {
    problem_.layout = Layout::kTN;
    problem_.m = call_.sizes<2>("lhs")[1];
    problem_.n = call_.sizes<2>("rhs")[1];
    problem_.a = operand("lhs", problem_.m);
    problem_.b = operand("rhs", problem_.n);
    return problem_;
  }

  int rows() const { return rows_; }

  // One row for each of the GEMM's, and N columns.
  Matrices result(const char* name, bool is_pair = false) const {
    return read(name, rows_, problem_.n, is_pair);
  }

  Matrices bias(int columns, bool is_pair = false) const {
    return GemmBuffers::bias(problem_.groups, columns, is_pair);
  }

  void launch(const auto& epilogue) const {
    launch_gemm(problem_, epilogue, launch_for(problem_.groups));
  }

 private:
  Operand operand(const std::string& name, int columns, bool is_pair = false) const {
    const int* indices = integers(name + "_rows", rows_);
    require(!indices || !is_pair, "the rows of a pair cannot be gathered");
    return {read(name, indices ? call_.sizes<2>(name)[0] : rows_, columns, is_pair), indices};
  }

  Problem problem_ = {};
  int rows_;
};

Store plain_result(const Call& call, const Reader& reader, int64_t rows, int columns) {
  Store store;
  store.is_float32 = call.get("out").element_type() == DataType::F32;
  const auto type = store.is_float32 ? std::optional(ElementType::kFloat32) : std::nullopt;
  store.out = reader.read("out", rows, columns, false, type);
  return store;
}

// With `transposed`, pairs of lhs and rhs add their products.
void matmul(const Call& call) {
  Reader reader(call);
  const bool is_transposed = call.attribute<bool>("transposed");
  const Problem& problem = is_transposed
                               ? reader.multiply(Layout::kNT, call.find("rhs_up").has_value())
                               : reader.multiply(Layout::kNN);
  Store store = plain_result(call, reader, reader.rows(), problem.n);
  store.bias = reader.bias(problem.n);
  store.row_indices = reader.integers("out_rows", reader.rows());
  require(!store.row_indices || !store.is_float32 || problem.type == ElementType::kFloat32,
          "scattered rows must have the operands' dtype");
  reader.launch(store);
}

// rhs [rows, N] -> out [matrices, K, N]
void weight_grad(const Call& call) {
  Reader reader(call);
  const Problem& problem = reader.sum_over_rows();
  const int rows = checked_size(int64_t{problem.groups.matrices()} * problem.m);
  reader.launch(plain_result(call, reader, rows, problem.n));
}

void activation(const Call& call) {
  Reader reader(call);
  const bool is_gated = call.attribute<bool>("gated");
  const Problem& problem = reader.multiply(Layout::kNN, is_gated);
  reader.launch(Activate{
      .activation = activation_from(call.attribute<int64_t>("activation"), is_gated),
      .is_gated = is_gated,
      .out = reader.result("out"),
      .bias = reader.bias(problem.n, is_gated),
      .preactivation =
          call.find("preactivation") ? reader.result("preactivation", is_gated) : Matrices{},
      .row_indices = reader.integers("out_rows", reader.rows())});
}

void activation_grad(const Call& call) {
  Reader reader(call);
  const bool is_gated = call.attribute<bool>("gated");
  const int segments = ceil_div(reader.multiply(Layout::kNT).n, kSegmentColumns);
  reader.launch(ActivationGrad{
      .activation = activation_from(call.attribute<int64_t>("activation"), is_gated),
      .preactivation = reader.result("preactivation", is_gated),
      .preactivation_grad = reader.result("preactivation_grad", is_gated),
      .activated = reader.result("activated"),
      .factors = reader.floats("factors", reader.rows()),
      .factors_grad = reader.floats("factors_grad", int64_t{reader.rows()} * segments),
      .segments = segments,
      .row_indices = reader.integers("out_rows", reader.rows())});
}

void logits(const Call& call) {
  Reader reader(call);
  const Problem& problem = reader.multiply(Layout::kNT);
  const int rows = reader.rows(), width = round_up(problem.n, kSegmentColumns);
  const int64_t segments = int64_t{rows} * (width / kSegmentColumns);
  const bool has_counts = call.find("counts").has_value();
  reader.launch(Logits{.bias = reader.bias(width),
                       .softcap = float(call.attribute_or("softcap", 0.0)),
                       .scale = float(call.attribute<double>("scale")),
                       .labels = static_cast<int*>(call.data("labels", DataType::S32, rows)),
                       .label_logits = reader.floats("label_logits", rows, false),
                       .maxima = reader.floats("maxima", segments, false),
                       .sums = reader.floats("sums", segments, false),
                       .moments = reader.floats("moments", segments),
                       .offset_sums = reader.floats("offset_sums", segments, !has_counts),
                       .counts = reader.floats("counts", segments),
                       .offsets = call.find("offsets")
                                      ? reader.read("offsets", rows, round_up(problem.n, 8))
                                      : Matrices{}});
}

}  // namespace

std::vector<Target> gemm_targets() {
  return {target<"jaxkern_gemm", matmul>(), target<"jaxkern_gemm_weight_grad", weight_grad>(),
          target<"jaxkern_gemm_activation", activation>(),
          target<"jaxkern_gemm_activation_grad", activation_grad>(),
          target<"jaxkern_gemm_logits", logits>()};
}

}  // namespace jaxkern::ffi

#include "ffi/targets.h"
#include "moe/moe.h"

namespace jaxkern::ffi {
namespace {

using namespace moe;

int* integers(const Call& call, const char* name, int64_t count) {
  return static_cast<int*>(call.data(name, DataType::S32, count));
}

// experts [entries, tokens, choices] -> sizes [entries, experts], order, tokens [assignments]
void sort(const Call& call) {
  const auto [entries, tokens, choices] = call.sizes<3>("experts");
  const int count = call.sizes<2>("sizes")[1];
  const int assignments = checked_size(product(axes_of(call.get("experts"))));
  require(count <= kMaxExperts, "at most ", kMaxExperts, " experts can be sorted, not ", count);
  const Sort problem = {.entries = entries,
                        .assignments = tokens * choices,
                        .choices = choices,
                        .expert_count = count,
                        .experts = integers(call, "experts", assignments),
                        .sizes = integers(call, "sizes", checked_size(int64_t{entries} * count)),
                        .order = integers(call, "order", assignments),
                        .tokens = integers(call, "tokens", assignments)};
  launch_sort(problem, call.workspace(sort_workspace_bytes(entries, problem.assignments, count)),
              call.stream());
}

// rows [tokens, choices, width], experts, weights [tokens, choices] -> out [tokens, width]
void combine(const Call& call) {
  const auto [tokens, choices, width] = call.sizes<3>("rows");
  const int64_t assignments = checked_size(int64_t{tokens} * choices);
  const Combine problem = {
      .tokens = tokens,
      .choices = choices,
      .width = width,
      .rows = call.floats("rows", assignments * width),
      .out = call.floats("out", int64_t{tokens} * width),
      .experts = integers(call, "experts", assignments),
      .weights = static_cast<float*>(call.data_or_null("weights", DataType::F32, assignments))};
  require(width % 8 == 0, "the width must be a multiple of 8, not ", width);
  require(problem.out.type == problem.rows.type && !call.has_float64(),
          "rows and out must have one dtype, of 16 or 32 bits");
  launch_combine(problem, call.stream());
}

}  // namespace

std::vector<Target> moe_targets() {
  return {target<"jaxkern_moe_sort", sort>(), target<"jaxkern_moe_combine", combine>()};
}

}  // namespace jaxkern::ffi

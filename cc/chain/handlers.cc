// Runs other handlers one after another, so that their kernels can overlap.
//
// Step i has the attributes `step<i>`, with the name of its `target` among them. `step<i>_buffers`
// gives each of its buffers in turn: which of the chain's it is, its rank, and its sizes. Operands
// count from 0 up, and results from -1 down.
#include <map>

#include "common/link.h"
#include "ffi/targets.h"

namespace jaxkern::ffi {
namespace {

const Target& target_named(std::string_view name) {
  static const auto targets = [] {
    std::map<std::string_view, Target> all;
    for (const auto& family : {kv_cache_targets(), rowwise_targets(), weight_only_targets()}) {
      for (const Target& target : family) all.emplace(target.name, target);
    }
    return all;
  }();
  require(targets.contains(name), name, " cannot be a step of a chain");
  return targets.at(name);
}

std::vector<XLA_FFI_Buffer> views_of(const Call& chain, Axes numbers) {
  std::vector<XLA_FFI_Buffer> views;
  while (!numbers.empty()) {
    require(numbers.size() >= 2 && uint64_t(numbers[1]) <= numbers.size() - 2,
            "the list of a step's buffers ends early");
    const Buffer whole = numbers[0] >= 0 ? chain.operands().at(numbers[0])  //
                                         : chain.results().at(~numbers[0]);
    const Axes axes = numbers.subspan(2, numbers[1]);
    require(size_t(product(axes)) <= whole.element_count(), "a step's buffer exceeds the chain's");
    views.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(whole.element_type()),
                     whole.untyped_data(), int64_t(axes.size()),
                     const_cast<int64_t*>(axes.data())});
    numbers = numbers.subspan(2 + axes.size());
  }
  return views;
}

void run_step(const Call& chain, const std::string& name) {
  const auto attributes = chain.attribute<xla::ffi::Dictionary>(name);
  const Call bare(chain.stream(), {}, {}, attributes);
  const size_t operand_count =
      1 + std::ranges::count(bare.attribute<std::string_view>("operands"), ',');
  const auto numbers = chain.attribute<xla::ffi::Span<const int64_t>>(name + "_buffers");
  const std::vector<XLA_FFI_Buffer> views = views_of(chain, {numbers.begin(), numbers.size()});
  std::vector<Buffer> operands, results;
  for (const XLA_FFI_Buffer& view : views) {
    (operands.size() < operand_count ? operands : results).emplace_back(&view);
  }
  target_named(bare.attribute<std::string_view>("target"))
      .run(Call(chain.stream(), operands, results, attributes));
}

void chain(const Call& call) {
  struct Unlink {
    ~Unlink() { Link::current() = {}; }
  } at_exit;
  for (int64_t step = 0; step < call.attribute<int64_t>("steps"); ++step) {
    Link::current() = {.is_chained = true, .starts_early = step > 0};
    run_step(call, "step" + std::to_string(step));
  }
}

}  // namespace

std::vector<Target> chain_targets() { return {target<"jaxkern_chain", chain>()}; }

}  // namespace jaxkern::ffi

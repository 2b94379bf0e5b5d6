#include "ffi/targets.h"
#include "sampling/sample.h"

namespace jaxkern::ffi {
namespace {

using namespace sampling;

template <class Number>
PerRow<Number> per_row(const Call& call, const char* name, DataType type, int rows) {
  const bool is_shared = call.get(name).element_count() == 1;
  return {static_cast<const Number*>(call.data(name, type, is_shared ? 1 : rows)), !is_shared};
}

void sample(const Call& call) {
  const auto [rows, classes] = call.sizes<2>("logits");
  const int key_words = call.sizes<2>("keys")[1];
  const Array logits = call.floats("logits", int64_t{rows} * classes);
  require(size_of(logits.type) <= 4, "logits must be of 16 or 32 bits");
  launch_sample({.logits = logits,
                 .rows = rows,
                 .classes = classes,
                 .keys = static_cast<const uint32_t*>(
                     call.data("keys", DataType::U32, int64_t{rows} * key_words)),
                 .key_words = key_words,
                 .temperature = per_row<float>(call, "temperature", DataType::F32, rows),
                 .top_p = per_row<float>(call, "top_p", DataType::F32, rows),
                 .min_p = per_row<float>(call, "min_p", DataType::F32, rows),
                 .top_k = per_row<int>(call, "top_k", DataType::S32, rows),
                 .tokens = static_cast<int*>(call.data("tokens", DataType::S32, rows)),
                 .log_probs = static_cast<float*>(call.data("log_probs", DataType::F32, rows))},
                call.stream());
}

}  // namespace

std::vector<Target> sampling_targets() { return {target<"jaxkern_sample", sample>()}; }

}  // namespace jaxkern::ffi

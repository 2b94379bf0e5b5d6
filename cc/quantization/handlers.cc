#include "ffi/targets.h"
#include "quantization/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace quantization;

Conversion conversion(const Call& call) {
  const WeightShape shape = weight_shape(call, size_along(call, "weight", 2));
  const int64_t elements = int64_t{shape.rows} * shape.columns;
  const int64_t matrices = call.get("weight").element_count() / elements;
  return {matrices, shape, call.floats("weight", matrices * elements),
          weight_leaves(call, shape, matrices)};
}

void quantize(const Call& call) { launch_quantize(conversion(call), call.stream()); }

void dequantize(const Call& call) { launch_dequantize(conversion(call), call.stream()); }

}  // namespace

std::vector<Target> quantization_targets() {
  return {target<"jaxkern_quantize", quantize>(), target<"jaxkern_dequantize", dequantize>()};
}

}  // namespace jaxkern::ffi

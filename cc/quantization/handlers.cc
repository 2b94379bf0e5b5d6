#include "ffi/targets.h"
#include "quantization/buffers.h"

namespace jaxkern::ffi {
namespace {

using namespace quantization;

Conversion conversion(const Call& call) {
  const WeightShape shape = weight_shape(call);
  const int64_t count = call.get("values").element_count(), matrices = count / shape.value_count();
  return {matrices, shape, call.floats("weight", count),
          static_cast<int8_t*>(call.data("values", DataType::S8, count)),
          static_cast<float*>(call.data("scales", DataType::F32, matrices * shape.scale_count()))};
}

void quantize(const Call& call) { launch_quantize(conversion(call), call.stream()); }

void dequantize(const Call& call) { launch_dequantize(conversion(call), call.stream()); }

}  // namespace

std::vector<Target> quantization_targets() {
  return {target<"jaxkern_quantize", quantize>(), target<"jaxkern_dequantize", dequantize>()};
}

}  // namespace jaxkern::ffi

// Decoding from an fp8 cache, in a file that is compiled for Hopper's conversions too.
#include "kv_cache/decode_kernel.cuh"
#include "kv_cache/fp8_gemms.cuh"

namespace jaxkern::kv_cache {

void launch_decode_fp8(const Decode& decode, const Partials& partials, cudaStream_t stream) {
  if (decode.sizes.is_wide()) {
    return launch_parts<Fp8Gemms, LatentTiles<float16, float8>>(decode, partials, stream);
  }
  launch_for_head_size<Fp8Gemms, float16, float8>(decode, partials, stream);
}

}  // namespace jaxkern::kv_cache

// The decode kernels that fill the register file: float32's, and those of a wide latent cache.
#include "kv_cache/decode_kernel.cuh"

namespace jaxkern::kv_cache {

void launch_decode_wide(const Decode& decode, const Partials& partials, cudaStream_t stream) {
  if (!decode.sizes.is_wide()) {
    return launch_for_head_size<PlainGemms<float>, float, float>(decode, partials, stream);
  }
  with_floating_type<4>(decode.caches.type, [&]<class T>() {
    launch_parts<PlainGemms<T>, LatentTiles<T, T>>(decode, partials, stream);
  });
}

}  // namespace jaxkern::kv_cache

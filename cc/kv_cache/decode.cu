// Picks the decode kernel for the caches' type and width.
#include "kv_cache/decode_kernel.cuh"

namespace jaxkern::kv_cache {

void launch_decode(const Decode& decode, void* workspace, cudaStream_t stream) {
  const Partials partials = Partials::in(workspace, decode.sizes);
  if (suits_latent_sm90(decode)) return launch_latent_sm90(decode, partials, stream);
  // float16 GEMMs would round float32 queries, so for those fp8 is widened as it is copied.
  if (size_of(decode.caches.type) == 4) return launch_decode_wide(decode, partials, stream);
  if (decode.caches.is_fp8) return launch_decode_fp8(decode, partials, stream);
  if (decode.sizes.is_wide()) return launch_decode_wide(decode, partials, stream);
  with_floating_type<2>(decode.caches.type, [&]<class T>() {
    launch_for_head_size<PlainGemms<T>, T, T>(decode, partials, stream);
  });
}

}  // namespace jaxkern::kv_cache

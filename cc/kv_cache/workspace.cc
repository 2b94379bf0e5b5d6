
#include "common/require.h"
#include "kv_cache/split_kv.h"

namespace jaxkern::kv_cache {

DecodeSizes checked_decode_sizes(int64_t batch, int64_t tokens, int64_t heads, int64_t key_heads,
                                 int64_t head_size) {
  const auto [least, most] = std::minmax({batch, tokens, heads, key_heads, head_size});
  require(least >= 1 && most < kTooMany && tokens * heads < kTooMany &&
              batch * tokens * heads < kTooMany,
          "decoding takes 1 to 2^30 - 1 queries");
  require(heads % key_heads == 0 && head_size <= kMaxHeadSize,
          "the key heads must divide the heads, whose size is at most 256");
  return {int(batch), int(tokens), int(heads), int(key_heads), int(head_size)};
}

Partials Partials::in(void* workspace, const DecodeSizes& sizes) {
  const int rows = sizes.tokens * sizes.heads, width = round_up(sizes.head_size, 4);
  const size_t count = SplitKv::partial_index(SplitKv::over(kMaxWarps, sizes).parts, sizes.batch);
  size_t bytes = 0;
  const auto take = [&]<class T>(size_t elements) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(workspace) + bytes;
    bytes += elements * sizeof(T);
    return reinterpret_cast<T*>(address);
  };
  float* values = take.operator()<float>(count * rows * width);
  Denominator* denominators = take.operator()<Denominator>(count * rows);
  Range* of_sequence = take.operator()<Range>(sizes.batch);
  return {values, denominators, of_sequence, rows, width, bytes};
}

size_t decode_workspace_bytes(const DecodeSizes& sizes) {
  return Partials::in(nullptr, sizes).bytes;
}

}  // namespace jaxkern::kv_cache

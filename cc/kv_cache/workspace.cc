#include <bit>

#include "common/require.h"
#include "kv_cache/split_kv.h"

namespace jaxkern::kv_cache {

DecodeSizes checked_decode_sizes(int64_t batch, int64_t tokens, int64_t heads, int64_t key_heads,
                                 int64_t head_size, int64_t value_size, bool is_batch_invariant) {
  const auto [least, most] = std::minmax({batch, tokens, heads, key_heads, head_size, value_size});
  require(least >= 1 && most < kTooMany && tokens * heads < kTooMany &&
              batch * tokens * heads < kTooMany,
          "decoding takes 1 to 2^30 - 1 queries");
  require(heads % key_heads == 0 && head_size <= kMaxLatentSize &&
              value_size <= std::max<int64_t>(head_size, kMaxHeadSize),
          "the key heads must divide the heads, whose size is at most 256, or 576 if latent");
  return {int(batch),     int(tokens),     int(heads),        int(key_heads),
          int(head_size), int(value_size), is_batch_invariant};
}

SplitKv SplitKv::over(int warps, const DecodeSizes& sizes, int tile_rows) {
  const int tiles = ceil_div(sizes.group_rows(), tile_rows), per_part = sizes.key_heads * tiles;
  // Wide latent slots make partial results four times as large.
  const int most_parts = kMaxWarps / (sizes.is_wide() ? 4 : 1) /
                         (sizes.key_heads * ceil_div(sizes.group_rows(), kTileRows));
  const int parts = std::max(std::min(warps / per_part, most_parts), 1);
  // Taller tiles come with longer steps.
  const int fewest_steps =
      std::clamp(sizes.group_rows() / 2, 2, kTileRows / 2) * kTileRows / tile_rows;
  if (!sizes.is_batch_invariant) return {tiles, per_part, parts, fewest_steps, 0, 0};

  // Enough chunks that one long sequence can load the GPU, as far as 64 MB of partials allow.
  const int64_t bytes = int64_t{sizes.batch} * sizes.tokens * sizes.heads * sizes.value_size * 4;
  const int most_chunks =
      std::max<int>(std::clamp<int64_t>((64 << 20) / bytes, 1, 64), parts / sizes.batch);
  // A large batch has work for all parts anyway, and each chunk costs a partial result.
  const int fewest = std::bit_ceil<unsigned>(
      std::clamp<int64_t>(int64_t{32} * sizes.batch / parts, fewest_steps, 16));
  return {tiles, per_part, parts, fewest_steps, most_chunks, fewest};
}

Partials Partials::in(void* workspace, const DecodeSizes& sizes) {
  const int rows = sizes.tokens * sizes.heads, width = round_up(sizes.value_size, 4);
  const size_t count = SplitKv::over(kMaxWarps, sizes).most_partials(sizes.batch);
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


#include "attention/attention.h"
#include "common/require.h"

namespace jaxkern::attention {

Sizes checked_sizes(int64_t batch, int64_t queries, int64_t keys, int64_t heads, int64_t key_heads,
                    int64_t head_size, int64_t value_size) {
  for (const int64_t count : {batch, queries, keys, heads, key_heads}) {
    require(0 < count && count <= kMaxLength, "batch, lengths and heads must be 1 to 2^29, not ",
            count);
  }
  for (const int64_t size : {head_size, value_size}) {
    require(0 < size && size <= kMaxHeadSize && size % 8 == 0,
            "head sizes must be multiples of 8 up to 512, not ", size);
  }
  require(heads % key_heads == 0, "the number of key heads must divide the query's, not ",
          key_heads);
  // Tiles, and the warps of the passes around them, are counted in an int.
  require(batch * heads <= kMaxTiles / ceil_div(queries, 64) &&
              batch * key_heads <= kMaxTiles / ceil_div(keys, 64),
          "batch x heads x ceil(length / 64) must be at most 2^27; use a smaller batch than ",
          batch);
  return {int(batch),     int(queries),   int(keys),      int(heads),
          int(key_heads), int(head_size), int(value_size)};
}

}  // namespace jaxkern::attention

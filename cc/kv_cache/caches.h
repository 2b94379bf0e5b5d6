// Where a sequence's slots lie in the caches of keys and values.
#pragma once

#include <cstdint>

#include "common/element.h"

namespace jaxkern::kv_cache {

// Slots, tokens and the elements of a slot stay below this, so an int holds the sum of two.
inline constexpr int kTooMany = 1 << 30;
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxLatentSize = 576;

// Floats that each sequence has for itself, or that all share.
struct PerSequence {
  const float* data;  // Null if the option is absent.
  int stride;

  JK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  JK_HOST_DEVICE const float* operator[](int sequence) const {
    return data + int64_t{sequence} * stride;
  }
};

// [page, slot, key head, feature]
struct Cache {
  void* data;
  int head_size;
  PerSequence scales;  // [key head]. In fp8, a slot holds x / scale.

  JK_HOST_DEVICE float scale(int sequence, int key_head) const {
    return scales ? scales[sequence][key_head] : 1;
  }
};

// Contiguous caches have a page for each sequence.
struct Caches {
  static constexpr int kNoRow = -1;

  ElementType type;  // Of the new tokens and, unless they are fp8, of the caches.
  bool is_fp8;
  Cache keys, values;  // A latent cache (MLA) is both.
  int pages, page_size, key_heads;
  const int* page_table;  // [sequence, table_width], or null for contiguous caches.
  int table_width;        // 1 for contiguous caches.
  const int* owners;      // Optional. The call's sequences are then pieces of these, the table's.

  JK_HOST_DEVICE int capacity() const { return table_width * page_size; }
  JK_HOST_DEVICE int row_size(const Cache& cache) const { return key_heads * cache.head_size; }

  JK_HOST_DEVICE int owner_of(int sequence) const { return owners ? owners[sequence] : sequence; }

  // For a slot within the capacity. The number may be any.
  JK_HOST_DEVICE int page_of(int owner, int slot) const {
    return page_table ? page_table[int64_t{owner} * table_width + slot / page_size] : owner;
  }

  // Rows count the slots of all pages.
  JK_HOST_DEVICE int row_in(int page, int slot) const {
    return 0 <= page && page < pages ? page * page_size + slot % page_size : kNoRow;
  }

  JK_HOST_DEVICE int row_of(int owner, int64_t slot) const {
    return 0 <= slot && slot < capacity() ? row_in(page_of(owner, slot), slot) : kNoRow;
  }
};

}  // namespace jaxkern::kv_cache

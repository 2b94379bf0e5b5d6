// Where a sequence's slots lie in the caches of keys and values.
#pragma once

#include <cstdint>

#include "common/element.h"

namespace jaxkern::kv_cache {

// Slots, tokens and the elements of a slot stay below this, so an int holds the sum of two.
inline constexpr int kTooMany = 1 << 30;
inline constexpr int kMaxHeadSize = 256;

// Both are [page, slot, key head, feature]. Contiguous caches have a page for each sequence.
struct Caches {
  static constexpr int kNoRow = -1;

  ElementType type;
  void *keys, *values;
  int pages, page_size, key_heads, head_size;
  const int* page_table;  // [sequence, table_width], or null for contiguous caches.
  int table_width;        // 1 for contiguous caches.

  JK_HOST_DEVICE int capacity() const { return table_width * page_size; }
  JK_HOST_DEVICE int row_size() const { return key_heads * head_size; }

  // For a slot within the capacity. The number may be any.
  JK_HOST_DEVICE int page_of(int sequence, int slot) const {
    return page_table ? page_table[int64_t{sequence} * table_width + slot / page_size] : sequence;
  }

  // Rows count the slots of all pages.
  JK_HOST_DEVICE int row_in(int page, int slot) const {
    return 0 <= page && page < pages ? page * page_size + slot % page_size : kNoRow;
  }

  JK_HOST_DEVICE int row_of(int sequence, int64_t slot) const {
    return 0 <= slot && slot < capacity() ? row_in(page_of(sequence, slot), slot) : kNoRow;
  }
};

// Floats that each sequence has for itself, or that all share.
struct PerSequence {
  const float* data;  // Null if the option is absent.
  int stride;

  JK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  JK_HOST_DEVICE const float* operator[](int sequence) const {
    return data + int64_t{sequence} * stride;
  }
};

}  // namespace jaxkern::kv_cache

// Reads the bits of a BlockMask through its table.
#pragma once

#include "attention/options/visibility.h"

namespace jaxkern::attention {

// One block of a BlockMask, which holds the query and the key that it is made for.
class MaskBlock {
 public:
  static constexpr unsigned kSide = BlockMask::kSide, kSquares = kSide / kSlabRows;

  JK_DEVICE MaskBlock(const BlockMask& mask, int matrix, unsigned query, unsigned key) {
    const int row = matrix * mask.rows + min(int(query / kSide), mask.rows - 1);
    entry_ = __ldg(mask.table + row * mask.columns + min(int(key / kSide), mask.columns - 1));
    is_partial_ = unsigned(entry_) < mask.partial_blocks;
    const unsigned square = query % kSide / kSlabRows * kSquares + key % kSide / kSlabRows;
    words_ = mask.words + (int64_t{entry_} * kSquares * kSquares + square) * kSlabRows;
  }

  // The index-th Word of their square, or of one that many further down and across.
  template <class Word>
  JK_DEVICE Word load(int index, int down = 0, int across = 0) const {
    Word word;
    memset(&word, entry_ == BlockMask::kFull ? 0xff : 0, sizeof word);
    const uint16_t* square = words_ + (down * kSquares + across) * kSlabRows;
    if (is_partial_) word = __ldg(reinterpret_cast<const Word*>(square) + index);
    return word;
  }

 private:
  int entry_;
  bool is_partial_;
  const uint16_t* words_;
};

}  // namespace jaxkern::attention

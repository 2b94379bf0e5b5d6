// The order in which a persistent grid works through tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/arithmetic.h"

namespace jaxkern::attention {

// The tiles of one sequence (a head of a batch entry) read the same data. Sequences are taken a
// section at a time, so that this data stays in the L2 cache, and within a section the longest
// tiles go first, so that the grid ends on short ones.
class Schedule {
 public:
  struct Item {
    int sequence;
    int rank;  // 0 for a sequence's longest tile.
  };

  Schedule(int sequences, int tiles_per_sequence, int64_t wanted_section)
      : sequences_(sequences),
        tiles_(tiles_per_sequence),
        section_(std::clamp<int64_t>(wanted_section, 1, sequences)),
        shortfall_(round_up(sequences, section_) - sequences) {}

  // For tiles of unequal length: as many sequences as take a third of an H100's L2 cache, whose two
  // halves each keep a copy.
  static int section_for(int64_t bytes_per_sequence) {
    return std::max<int64_t>((16 << 20) / bytes_per_sequence, 1);
  }

  JK_HOST_DEVICE int size() const { return sequences_ * tiles_; }
  JK_HOST_DEVICE int tiles_per_sequence() const { return tiles_; }

  // The section that falls short is the first: the last one has to even out the whole grid.
  JK_HOST_DEVICE Item operator[](int ticket) const {
    const int end = ((ticket / tiles_ + shortfall_) / section_ + 1) * section_ - shortfall_;
    const int begin = std::max(end - section_, 0);
    const int within = ticket - begin * tiles_;
    return {begin + within % (end - begin), within / (end - begin)};
  }

 private:
  int sequences_, tiles_, section_, shortfall_;
};

#ifdef __CUDACC__
// A block starts on the ticket of its own index. With a counter, which starts at zero, the next
// goes to whichever block is free; without one, tickets are dealt round the grid.
JK_DEVICE int next_ticket(int ticket, int* counter) {
  return gridDim.x + (counter ? atomicAdd(counter, 1) : ticket);
}
#endif

}  // namespace jaxkern::attention

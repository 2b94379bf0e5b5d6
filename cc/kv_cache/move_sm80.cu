// Appending and gathering are one copy in two directions, in the widest words that divide a slot.
// Each sequence has a few blocks, which stride over as many tokens as it really has.
#include <algorithm>

#include "kv_cache/append.h"

namespace jaxkern::kv_cache {
namespace {

constexpr int kThreads = 256;
// Four times what fits at once, for sequences of unequal lengths.
constexpr int kBlocksPerMultiprocessor = 32;

struct Params {
  Caches caches;
  Placement placement;
  const int* ends;  // Present when gathering: the slot after each sequence's last.
  Dense dense;
  int row_words, blocks_per_sequence;
};

template <class Word>
__global__ void __launch_bounds__(kThreads) move_slots(const __grid_constant__ Params params) {
  const Caches& caches = params.caches;
  const int sequence = blockIdx.x / params.blocks_per_sequence;
  const int64_t first_slot = params.placement.past_lengths[sequence];
  int64_t tokens = params.placement.real_tokens(sequence);
  if (params.ends) tokens = std::min(tokens, params.ends[sequence] - first_slot);

  const int64_t origin = int64_t{sequence} * params.placement.tokens * params.row_words;
  Word* dense_keys = static_cast<Word*>(params.dense.keys) + origin;
  Word* dense_values = static_cast<Word*>(params.dense.values) + origin;
#pragma unroll 1
  for (int64_t word = blockIdx.x % params.blocks_per_sequence * kThreads + threadIdx.x;
       word < tokens * params.row_words; word += params.blocks_per_sequence * kThreads) {
    const int row = caches.row_of(sequence, first_slot + word / params.row_words);
    if (row == Caches::kNoRow) continue;
    const int64_t cached = int64_t{row} * params.row_words + word % params.row_words;
    Word *key_from = dense_keys + word, *key_to = static_cast<Word*>(caches.keys) + cached;
    Word *value_from = dense_values + word, *value_to = static_cast<Word*>(caches.values) + cached;
    if (params.ends) std::swap(key_from, key_to), std::swap(value_from, value_to);
    const Word key = *key_from, value = *value_from;
    *key_to = key, *value_to = value;
  }
}

template <class Word>
void launch_with(Params params, int64_t row_bytes, cudaStream_t stream) {
  const int batch = params.placement.batch;
  params.row_words = row_bytes / sizeof(Word);
  params.blocks_per_sequence =
      std::min<int64_t>(ceil_div(int64_t{params.placement.tokens} * params.row_words, kThreads),
                        ceil_div(multiprocessor_count() * kBlocksPerMultiprocessor, batch));
  launch(move_slots<Word>, {unsigned(batch * params.blocks_per_sequence), kThreads}, stream,
         params);
}

void launch_move(const Params& params, cudaStream_t stream) {
  const int64_t row_bytes = int64_t{params.caches.row_size()} * size_of(params.caches.type);
  if (row_bytes % 16 == 0) return launch_with<uint4>(params, row_bytes, stream);
  if (row_bytes % 4 == 0) return launch_with<uint32_t>(params, row_bytes, stream);
  launch_with<uint16_t>(params, row_bytes, stream);
}

}  // namespace

void launch_append(const Caches& caches, const Placement& placement, Dense source,
                   cudaStream_t stream) {
  launch_move({caches, placement, nullptr, source}, stream);
}

void launch_gather(const Caches& caches, int batch, const int* starts, const int* lengths,
                   Dense target, cudaStream_t stream) {
  launch_move({caches, {batch, caches.capacity(), starts, nullptr}, lengths, target}, stream);
}

}  // namespace jaxkern::kv_cache

// Appending and gathering are one copy in two directions, in the widest words that divide a slot.
// Each sequence has a few blocks, which stride over as many tokens as it really has.
#include <algorithm>

#include "common/fp8.cuh"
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
  int key_words, value_words, blocks_per_sequence;
};

// One word of a key or a value on its way. `Cached` differs from `Word` where it is quantized.
template <class Word, class Cached>
class Transfer {
 public:
  JK_DEVICE Transfer(const Params& params, const Cache& cache, void* dense, int row_words,
                     int64_t token, int row, int word)
      : exists_(word < row_words),
        from_(static_cast<Word*>(dense) + token * row_words + word),
        to_(static_cast<Cached*>(cache.data) + int64_t{row} * row_words + word) {
    if constexpr (kCopies) {
      if (params.ends) std::swap(from_, to_);
    }
    if (exists_) word_ = *from_;
  }

  JK_DEVICE void store(const Cache& cache, int sequence, int word) const {
    if (!exists_) return;
    if constexpr (kCopies) {
      *to_ = word_;
    } else {
      *to_ = quantize_float8(word_, cache.scale(sequence, word * sizeof(Cached) / cache.head_size));
    }
  }

 private:
  static constexpr bool kCopies = std::is_same_v<Word, Cached>;

  bool exists_;
  Word *from_, word_;
  Cached* to_;
};

template <class Word, class Cached>
__global__ void __launch_bounds__(kThreads) move_slots(const __grid_constant__ Params params) {
  const Caches& caches = params.caches;
  const int sequence = blockIdx.x / params.blocks_per_sequence, owner = caches.owner_of(sequence);
  const int64_t first_slot = params.placement.past_lengths[sequence];
  int64_t tokens = params.placement.real_tokens(sequence);
  if (params.ends) tokens = std::min(tokens, params.ends[sequence] - first_slot);

  const int row_words = std::max(params.key_words, params.value_words);
#pragma unroll 1
  for (int64_t index = blockIdx.x % params.blocks_per_sequence * kThreads + threadIdx.x;
       index < tokens * row_words; index += params.blocks_per_sequence * kThreads) {
    const int row = caches.row_of(owner, first_slot + index / row_words), word = index % row_words;
    if (row == Caches::kNoRow) continue;
    const int64_t token = int64_t{sequence} * params.placement.tokens + index / row_words;
    const Transfer<Word, Cached> key(params, caches.keys, params.dense.keys, params.key_words,
                                     token, row, word);
    const Transfer<Word, Cached> value(params, caches.values, params.dense.values,
                                       params.value_words, token, row, word);
    key.store(caches.keys, sequence, word);
    value.store(caches.values, sequence, word);
  }
}

template <class Word, class Cached = Word>
void launch_with(Params params, cudaStream_t stream) {
  const Caches& caches = params.caches;
  const auto words = [&](const Cache& cache) -> int {
    return int64_t{caches.row_size(cache)} * size_of(caches.type) / sizeof(Word);
  };
  params.key_words = words(caches.keys);
  params.value_words = params.dense.values ? words(caches.values) : 0;
  const int64_t row_words = std::max(params.key_words, params.value_words);
  const int batch = params.placement.batch;
  params.blocks_per_sequence =
      std::min<int64_t>(ceil_div(params.placement.tokens * row_words, kThreads),
                        ceil_div(multiprocessor_count() * kBlocksPerMultiprocessor, batch));
  launch(move_slots<Word, Cached>, {unsigned(batch * params.blocks_per_sequence), kThreads}, stream,
         params);
}

void launch_move(const Params& params, cudaStream_t stream) {
  const Caches& caches = params.caches;
  if (caches.is_fp8) {
    // A word lies within one head, and so has one scale.
    return with_floating_type<4>(caches.type, [&]<class T>() {
      const bool is_aligned = (caches.keys.head_size | caches.values.head_size) % 4 == 0;
      (is_aligned ? launch_with<Stored<T, 4>, Vector<float8, 4>>
                  : launch_with<Stored<T, 1>, Vector<float8, 1>>)(params, stream);
    });
  }
  const int64_t row_bytes =
      int64_t{caches.row_size(caches.keys) | caches.row_size(caches.values)} * size_of(caches.type);
  if (row_bytes % 16 == 0) return launch_with<uint4>(params, stream);
  if (row_bytes % 4 == 0) return launch_with<uint32_t>(params, stream);
  launch_with<uint16_t>(params, stream);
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

// Decoding's job for the combine kernel. A row is a query.
#include "common/combine.cuh"
#include "common/online_softmax.cuh"
#include "kv_cache/split_kv.h"

namespace jaxkern::kv_cache {
namespace {

using Partial = combine::Partial<1>;
constexpr int kFeatures = Partial::kFeatures;

template <class T>
struct Job {
  static constexpr int kQueries = 1;
  Decode decode;
  Partials partials;
  Divisor group_rows, gqa_group_size;

  JK_DEVICE Range partials_of(int sequence) const { return partials.of_sequence[sequence]; }

  JK_DEVICE Partial load(int partial, int, int row, int piece) const {
    const int64_t index = partials.index(partial, row);
    const float* values = partials.values + index * partials.width;
    return {reinterpret_cast<const Vector<float, kFeatures>*>(values)[piece],
            {{partials.denominators[index]}}};
  }

  JK_DEVICE void write(Partial total, int sequence, int row, int piece) const {
    const int feature = piece * kFeatures;
    const DecodeSizes& sizes = decode.sizes;
    const auto [key_head, row_in_group] = group_rows.divide(row);
    const auto [token, head_in_group] = gqa_group_size.divide(row_in_group);
    const int head = key_head * gqa_group_size.value() + head_in_group;
    if (decode.first_tokens && token >= decode.new_lengths[sequence]) return;

    const Normalization normalization(
        total.denominators[0], decode.caches.values.scale(sequence, key_head), bool(decode.sinks),
        [&] { return decode.sinks[sequence][head]; });
    const int64_t query = (decode.first_token(sequence) + token) * sizes.heads + head;
    if (decode.lse && feature == 0) decode.lse[query] = normalization.lse;
    T* target = static_cast<T*>(decode.out) + query * sizes.value_size + feature;
    Stored<T, kFeatures>::from(total.of(0, normalization).values)
        .store_part(target, {0, sizes.value_size - feature});
  }
};

}  // namespace

void launch_combine(const Decode& decode, const SplitKv& split, const Partials& partials,
                    cudaStream_t stream) {
  const DecodeSizes& sizes = decode.sizes;
  with_floating_type<4>(decode.caches.type, [&]<class T>() {
    const Job<T> job = {decode, partials, Divisor(sizes.group_rows()),
                        Divisor(sizes.gqa_group_size())};
    combine::launch_kernel(job, {sizes.batch, partials.rows, partials.width / kFeatures},
                           ceil_div(split.most_partials(sizes.batch), sizes.batch), stream);
  });
}

}  // namespace jaxkern::kv_cache

// The forward pass's job for the combine kernel. A row is a slab, and a piece one lane's vector.
#include "attention/arrays.cuh"
#include "attention/forward/split_kv.h"
#include "attention/stages.h"
#include "common/combine.cuh"
#include "common/online_softmax.cuh"

namespace jaxkern::attention {
namespace {

using Partial = combine::Partial<2>;

template <class T>
struct Job {
  static constexpr int kQueries = 2;
  Problem problem;
  SplitKv split;
  Divisor heads;

  JK_DEVICE Range partials_of(int) const { return {0, split.count}; }

  JK_DEVICE Partial load(int partial, int sequence, int slab, int piece) const {
    const float4* source = split.partials + split.index(sequence, slab * kSlabRows, partial);
    const float4 head = source[piece % kWarpSize], values = __ldcs(source + kWarpSize + piece);
    return {{values.x, values.y, values.z, values.w}, {{{head.x, head.z}, {head.y, head.w}}}};
  }

  JK_DEVICE void write(Partial total, int sequence, int slab, int piece) const {
    const Divisor::Division place = heads.divide(sequence);
    const int batch = place.quotient, head = place.remainder;
    const int feature = piece / kWarpSize * 8 + piece % 4 * 2;
    repeat<kQueries>([&](int half) {
      const int query = slab * kSlabRows + piece % kWarpSize / 4 + 8 * half;
      if (query >= problem.sizes.queries) return;
      const Normalization row(total.denominators[half], problem.dropout.gain, problem.sinks,
                              [&] { return __ldg(problem.sinks + sequence); });
      if (feature == 0) {
        const auto index = problem.row_index(batch, query, head);
        problem.lse[index] = row.lse;
        if (problem.lse_low) problem.lse_low[index] = row.lse_low;
      }
      const auto store = [&](const HeadArray& array, uint32_t pair) {
        *reinterpret_cast<uint32_t*>(view<T>(array, batch, head, query, feature).origin) = pair;
      };
      const auto values = total.of(half, row);
      const uint32_t pair = pack_pair<T>(values[0], values[1]);
      store(problem.out, pair);
      if (!problem.out_low) return;
      const float2 rounded = unpack_pair<T>(pair);
      store(problem.out.at(problem.out_low),
            pack_pair<bfloat16>(values[0] - rounded.x, values[1] - rounded.y));
    });
  }
};

}  // namespace

void combine_splits(const Pass& pass, const SplitKv& split) {
  const Sizes& sizes = pass.problem.sizes;
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    combine::launch_kernel(
        Job<T>{pass.problem, split, Divisor(sizes.heads)},
        {sizes.batch * sizes.heads, split.slabs, (split.vectors - 1) * kWarpSize}, split.count,
        pass.stream);
  });
}

}  // namespace jaxkern::attention

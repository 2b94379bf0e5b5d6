// The forward pass for short sequences. A consumer's GEMMs do not overlap its softmax. That takes
// so few registers that two blocks share a multiprocessor, and fill each other's gaps.
#include "attention/forward/epilogue.cuh"
#include "attention/short/pipeline_sm90.cuh"

namespace jaxkern::attention {
namespace short_keys {
namespace {

template <class T, int kKeys>
using Shared = Buffers<T, kKeys, /*kStages=*/2, /*kPerQuery=*/1>;

// 64 keys at a time, since one MMA may name no more registers than a thread starts with.
template <class Queries, class Keys, int kKeys>
JK_DEVICE void multiply(Queries queries, const Keys& keys, Fragment<kKeys>& products) {
  constexpr int kPart = 64;
  Fragment<kPart> parts[kKeys / kPart];
  repeat<kKeys / kPart>(
      [&](int i) { start_gemm<kHeadSize>(parts[i], queries, keys.rows(i * kPart)); });
  repeat<kKeys / kPart>([&](int i) {
    finish<0>(parts[i]);
    products.set_part(i * kPart, parts[i]);
  });
}

template <class T, int kKeys, bool kIsPlain>
JK_DEVICE void consume(const Params& params, Shared<T, kKeys>& shared, Place<kKeys> place) {
  Mailbox<Sequence>::Position work_at;
  Cursor<Shared<T, kKeys>::kStages> key_at, query_at;

  for (Sequence sequence; (sequence = shared.sequences[place.team].receive(work_at)).batch >= 0;) {
    shared.key_ring.wait(key_at);
    for_each_step<kKeys>(params, [&](int head, int first_query) {
      const Patch<Rows::kQueries> patch = {sequence.batch, sequence.head(params, head),
                                           first_query + place.warp_row(), 0};
      Fragment<kKeys> weights;
      shared.query_ring.wait(query_at);
      multiply(shared.queries[query_at.stage][place.team][0].rows(place.row),
               shared.keys[key_at.stage][place.team], weights);
      shared.query_ring.release(query_at);
      query_at.advance();

      const Denominators denominators = weigh<kIsPlain>(params, sequence.band, patch, weights);
      if constexpr (!kIsPlain) drop(params.problem, patch, weights);
      auto rounded = weights.template pack<T>();
      Fragment<kHeadSize> out;
      start_gemm<kKeys>(out, rounded, shared.values[key_at.stage][place.team].columns());
      finish<0>(out);
      run_epilogue<T>(params.problem, out, denominators, patch.batch, patch.head, patch.first_row);
    });
    shared.key_ring.release(key_at);
    key_at.advance();
  }
}

template <class T, int kKeys, bool kIsPlain>
__global__ void __launch_bounds__(Warpgroups::kThreads, kForwardBlocks)
    forward(const __grid_constant__ Params params) {
  Roles<2, kForwardBlocks>::run<Shared<T, kKeys>>(
      params.problem.has_lengths(), [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) {
        consume<T, kKeys, kIsPlain>(params, shared, Place<kKeys>(index));
      });
}

template <class T, int kKeys>
void launch_for(const Pass& pass) {
  const auto kernel = pass.problem.is_plain() ? forward<T, kKeys, true> : forward<T, kKeys, false>;
  launch_kernel<Shared<T, kKeys>, kForwardBlocks>(kernel, pass);
}

}  // namespace
}  // namespace short_keys

void short_forward_sm90(const Pass& pass) {
  using namespace short_keys;
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    (padded_keys(pass.problem.sizes) == 64 ? launch_for<T, 64> : launch_for<T, 128>)(pass);
  });
}

}  // namespace jaxkern::attention

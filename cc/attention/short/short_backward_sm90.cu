// The backward pass for short sequences, in one kernel and without atomics.
//
// A consumer holds whole rows of the scores. So it finds their softmax and each row's delta itself,
// reads neither the output nor the LSE, and finishes its queries' gradient. The weights and score
// gradients then meet in shared memory, where each consumer sums the gradients of 64 keys.
#include "attention/backward/score_grads.cuh"
#include "attention/short/pipeline_sm90.cuh"

namespace jaxkern::attention {
namespace short_keys {
namespace {

template <class T, int kKeys>
struct Shared : Buffers<T, kKeys, /*kStages=*/2, /*kPerQuery=*/2> {
  static constexpr int kTeamWarps = kKeys / kFragmentRows;

  sm90::Tile<T, kKeys, kKeys> weights[count_teams(kKeys)], score_grads[count_teams(kKeys)];
  Ring<1> score_rings[count_teams(kKeys)];

  JK_DEVICE void init() {
    Shared::Buffers::init();
    for (auto& ring : score_rings) ring.init(kTeamWarps, kTeamWarps);
  }
};

template <class T, int kKeys>
class Consumer {
 public:
  JK_DEVICE Consumer(const Params& params, Shared<T, kKeys>& shared, int index)
      : params_(params), problem_(params.problem), shared_(shared), place_(index) {}

  JK_DEVICE void run() {
    Mailbox<Sequence>::Position work_at;
    for (Sequence sequence;
         (sequence = shared_.sequences[place_.team].receive(work_at)).batch >= 0;) {
      key_grad_.clear(), value_grad_.clear();
      shared_.key_ring.wait(key_at_);
      for_each_step<kKeys>(params_, [&](int head, int first_query) {
        step(sequence.band,
             {sequence.batch, sequence.head(params_, head), first_query + place_.warp_row(), 0});
      });
      shared_.key_ring.release(key_at_);
      key_at_.advance();

      const auto write = [&](const Grad& grad, float factor, const HeadArray& target) {
        store(grad, {factor, factor},
              view<T>(target, sequence.batch, sequence.key_head, place_.warp_row()));
      };
      write(key_grad_, problem_.scale[sequence.batch], params_.gradients.key);
      write(value_grad_, problem_.dropout.gain, params_.gradients.value);
    }
  }

 private:
  using Scores = Fragment<kKeys>;
  using PackedScores = PackedFragment<T, kKeys>;
  using Grad = Fragment<kHeadSize>;
  using Queries = Patch<Rows::kQueries>;

  JK_DEVICE void step(const Band& band, Queries patch) {
    const auto& [queries, out_grads] = shared_.queries[query_at_.stage][place_.team];
    const auto& keys = shared_.keys[key_at_.stage][place_.team];
    Scores weights, grads;
    shared_.query_ring.wait(query_at_);
    start_gemm<kHeadSize>(weights, queries.rows(place_.row), keys.rows());
    start_gemm<kHeadSize>(grads, out_grads.rows(place_.row),
                          shared_.values[key_at_.stage][place_.team].rows());

    finish<1>(weights);
    const RowValues sums = weigh</*kIsPlain=*/false>(params_, band, patch, weights).sum;
    const auto inverse = [](float sum) { return sum == 0 ? 0 : fast_reciprocal(sum); };
    weights.scale_rows({inverse(sums.of[0]), inverse(sums.of[1])});
    const RowValues lse_grad = read_lse_grad(patch, sums);

    finish<0>(grads);
    if (is_on_edge<kKeys>(band, patch) || problem_.is_sparse()) clear_masked(grads, weights);
    drop(problem_, patch, grads);
    differentiate(weights, lse_grad, grads);
    PackedScores score_grads = grads.template pack<T>();
    PackedScores rounded_weights = weights.template pack<T>();
    share(patch, rounded_weights, score_grads);

    // As in query_grad_epilogue.cuh, but here each query's typical key is its weighted mean.
    const RowValues rounded_sums = sum_rows(score_grads);
    Grad query_grad, mean_key;
    start_gemm<kKeys>(query_grad, score_grads, keys.columns());
    start_gemm<kKeys>(mean_key, rounded_weights, keys.columns());

    Ring<1>& score_ring = shared_.score_rings[place_.team];
    score_ring.wait(score_at_);
    start_accumulating_gemm<kKeys>(key_grad_, shared_.score_grads[place_.team].columns(place_.row),
                                   queries.columns());
    start_accumulating_gemm<kKeys>(value_grad_, shared_.weights[place_.team].columns(place_.row),
                                   out_grads.columns());

    finish<2>(query_grad, mean_key);
    repeat<Grad::kSize>([&](int i) {
      const int half = i / 2 % 2;
      const float excess = rounded_sums.of[half] - lse_grad.of[half];
      // The zeros of a query that sees no key do not stop a hidden NaN.
      float& grad = query_grad.values[i];
      grad = sums.of[half] == 0 ? 0 : fmaf(-excess, mean_key.values[i], grad);
    });
    const float scale = problem_.scale[patch.batch];
    store(query_grad, {scale, scale},
          view<T>(params_.gradients.query, patch.batch, patch.head, patch.first_row));

    finish<0>(key_grad_, value_grad_);
    score_ring.release(score_at_);
    score_at_.advance();
    shared_.query_ring.release(query_at_);
    query_at_.advance();
  }

  // Zero for a query that sees no key, as padding does.
  JK_DEVICE RowValues read_lse_grad(Queries patch, RowValues sums) const {
    RowValues grads = {};
    if (!params_.gradients.lse) return grads;
    repeat<2>([&](int half) {
      const int query = min(patch.row(half), problem_.sizes.queries - 1);
      const float grad =
          __ldg(params_.gradients.lse + problem_.row_index(patch.batch, query, patch.head));
      grads.of[half] = sums.of[half] == 0 ? 0 : grad;
    });
    return grads;
  }

  // Turns the weights' gradients, which lack dropout's gain, into the scores'.
  JK_DEVICE void differentiate(const Scores& weights, RowValues lse_grad, Scores& grads) const {
    const float gain = problem_.dropout.gain;
    float chains[4] = {};
    repeat<Scores::kSize>([&](int i) { chains[i % 4] += weights.values[i] * grads.values[i]; });
    RowValues shift;
    repeat<2>([&](int half) {
      shift.of[half] = lse_grad.of[half] - gain * quad_sum(chains[2 * half] + chains[2 * half + 1]);
    });
    grads.for_each([&](float& grad, int half, int) { grad = fmaf(grad, gain, shift.of[half]); });
    grads.combine(weights, std::multiplies());
  }

  static JK_DEVICE RowValues sum_rows(const PackedScores& scores) {
    float2 sums[2] = {};
    repeat<kKeys / 4>([&](int i) {
      const float2 pair = unpack_pair<T>(scores.pairs[i]);
      sums[i % 2].x += pair.x, sums[i % 2].y += pair.y;
    });
    return {quad_sum(sums[0].x + sums[0].y), quad_sum(sums[1].x + sums[1].y)};
  }

  JK_DEVICE void share(Queries patch, PackedScores weights, const PackedScores& score_grads) {
    drop(problem_, patch, weights);
    Barrier& filled = shared_.score_rings[place_.team].acquire(score_at_);
    shared_.weights[place_.team].store(weights, place_.warp_row(), 0);
    shared_.score_grads[place_.team].store(score_grads, place_.warp_row(), 0);
    publish_to_async_units();
    __syncwarp();
    filled.arrive_for_warp();
  }

  const Params& params_;
  const Problem& problem_;
  Shared<T, kKeys>& shared_;
  const Place<kKeys> place_;

  Cursor<Shared<T, kKeys>::kStages> key_at_, query_at_;
  Cursor<1> score_at_;
  Grad key_grad_, value_grad_;
};

template <class T, int kKeys>
__global__ void __launch_bounds__(Warpgroups::kThreads, 1)
    backward(const __grid_constant__ Params params) {
  Warpgroups::run<Shared<T, kKeys>>(
      params.problem.has_lengths(), [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) { Consumer<T, kKeys>(params, shared, index).run(); });
}

}  // namespace
}  // namespace short_keys

void short_backward_sm90(const Pass& pass, const Gradients& gradients) {
  using namespace short_keys;
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    if (padded_keys(pass.problem.sizes) == 64) {
      launch_kernel<Shared<T, 64>>(backward<T, 64>, pass, gradients);
    } else {
      launch_kernel<Shared<T, 128>>(backward<T, 128>, pass, gradients);
    }
  });
}

}  // namespace jaxkern::attention

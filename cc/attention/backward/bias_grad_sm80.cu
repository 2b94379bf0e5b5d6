// The gradients of the bias and of ALiBi's slopes, on every architecture.
//
// A block owns one tile of the gradient and steps through all the scores that add to it. So nothing
// is expanded and nothing added atomically, and the main kernels know nothing of these gradients.
#include "attention/backward/bias_share.cuh"
#include "attention/backward/score_grads.cuh"
#include "attention/portable_sm80.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm80;

inline constexpr int kQueries = PartialSums::kTileRows, kKeys = PartialSums::kTileColumns;
inline constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
inline constexpr int kSlabs = kQueries / kWarps / kSlabRows;
using Share = BiasShare<kQueries, kKeys>;

struct Params {
  Problem problem;
  HeadArray out_grad;
  MaskBits mask_bits;
  BlockMap blocks;
  Statistics statistics;
  PartialSums sums;
  bool is_of_slopes;
};

// Features arrive one panel at a time, so one kernel serves all head sizes.
template <class T>
struct Shared {
  static constexpr int kFeatures = kPanelRowBytes / sizeof(T);

  Tile<T, kQueries, kFeatures> queries[2], out_grads[2];
  Tile<T, kKeys, kFeatures> keys[2], values[2];
  SlabStatistics statistics[2][kQueries / kSlabRows];
};

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(kThreads, 2) bias_grad(const __grid_constant__ Params params) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  const Problem& problem = params.problem;
  const Share share(problem.sizes, params.sums, blockIdx.x);
  const int panels = ceil_div(problem.sizes.widest_head(), shared.kFeatures);
  const int warp_row = warp_index() * kSlabs * kSlabRows;

  Fragment<kKeys> sums[kSlabs], weights[kSlabs], grads[kSlabs];
  clear(sums);

  const auto load = [&](int step, int stage) {
    const Share::Term term = share[step / panels];
    const auto [batch, head, first_query, first_key] = term;
    const Band band = Band::of(problem, batch);
    if (term.coverage(params.blocks, band) == kNone) return;
    const int feature = step % panels * shared.kFeatures;
    const int key_head = head / problem.sizes.gqa_group_size();
    const auto load_side = [&](auto& tile, const HeadArray& array, int length, int own, int first) {
      copy_tile<kThreads>(tile, view_up_to<T>(length, array, term.batch, own, first, feature));
    };
    load_side(shared.queries[stage], problem.query, band.rows, head, first_query);
    load_side(shared.out_grads[stage], params.out_grad, band.rows, head, first_query);
    load_side(shared.keys[stage], problem.key, band.columns, key_head, first_key);
    load_side(shared.values[stage], problem.value, band.columns, key_head, first_key);
    copy_statistics<kThreads>(shared.statistics[stage],
                              params.statistics.at(problem.sequence(batch, head), first_query));
  };

  const auto compute = [&](int step, int stage) {
    const Share::Term term = share[step / panels];
    const Band band = Band::of(problem, term.batch);
    const Coverage coverage = term.coverage(params.blocks, band);
    if (coverage == kNone) return;
    if (step % panels == 0) {
      clear(weights);
      clear(grads);
    }
    gemm_nt(Math(), weights, shared.queries[stage], warp_row, shared.keys[stage]);
    gemm_nt(Math(), grads, shared.out_grads[stage], warp_row, shared.values[stage]);
    if (step % panels < panels - 1) return;

    const Differentiation<Cap::kApplies> differentiation = {
        problem, params.mask_bits, band, problem.scale[term.batch], /*is_shifted=*/true};
    repeat<kSlabs>([&](int slab) {
      const int row = warp_row + slab * kSlabRows;
      const Patch<Rows::kQueries> patch = {term.batch, term.head, term.first_query + row,
                                           term.first_key};
      differentiation.run<T, Upstream::kBias>(patch, coverage == kSome,
                                              shared.statistics[stage] + row / kSlabRows,
                                              weights[slab], grads[slab]);
      if (params.is_of_slopes) {
        for_each_with_distance(problem, patch, grads[slab],
                               [](float& grad, float distance) { grad *= -distance; });
      }
      sums[slab].combine(grads[slab], std::plus());
    });
  };

  if (share.terms > 0) for_each_step<2>(share.terms * panels, load, compute);
  repeat<kSlabs>([&](int slab) {
    const int row = share.first_row + warp_row + slab * kSlabRows;
    write_sums<T>(params.sums, sums[slab], share.matrix, row, share.first_column);
  });
}

void launch_for(const Pass& pass, const HeadArray& out_grad, const PartialSums& sums,
                bool is_of_slopes) {
  const unsigned blocks = Share::count(sums);
  with_math(pass.problem.type, pass.problem.highest_precision, [&]<class Math>() {
    launch(bias_grad<Math>, {blocks, kThreads, sizeof(Shared<typename Math::Element>)}, pass.stream,
           {pass.problem, out_grad, pass.workspace.mask_bits, map_blocks(pass, Share::tiling()),
            pass.workspace.statistics, sums, is_of_slopes});
  });
}

}  // namespace

void bias_grad_sm80(const Pass& pass, const Gradients& gradients) {
  launch_for(pass, gradients.out, gradients.bias, /*is_of_slopes=*/false);
}

void slopes_grad_sm80(const Pass& pass, const Gradients& gradients) {
  launch_for(pass, gradients.out, gradients.alibi_slopes, /*is_of_slopes=*/true);
}

}  // namespace jaxkern::attention

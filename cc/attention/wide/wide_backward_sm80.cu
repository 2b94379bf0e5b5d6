// The GEMMs of the backward pass for wide heads, on any GPU.
#include "attention/wide/products_sm80.cuh"
#include "attention/wide/strip_grads.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm80;
using namespace wide;

template <class T>
struct ScoreBuffers {
  Factors<T> stages[ScoreTile::kStages];
  SlabStatistics statistics[kSide / kSlabRows];
};

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(ScoreTile::kThreads, 1)
    find_score_grads(const __grid_constant__ GradParams params) {
  ScoreBuffers<T>& shared = dynamic_shared<ScoreBuffers<T>>();
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  const ScoreTile tile(params);
  if (tile.coverage == kNone) return;
  const auto [batch, head, query_tile] = tile.at;
  const int key_head = head / problem.sizes.gqa_group_size();

  copy_statistics<ScoreTile::kThreads>(
      shared.statistics,
      workspace.statistics.at(problem.sequence(batch, head), query_tile * kSide));

  ScoreTile::Products weights, grads;
  clear(weights);
  clear(grads);
  const int score_steps = Factors<T>::steps(problem.query);
  for_each_step<ScoreTile::kStages>(
      score_steps + Factors<T>::steps(problem.value),
      [&](int step, int stage) {
        Factors<T>& factors = shared.stages[stage];
        if (step < score_steps)
          return factors.load(tile, problem.query, problem.key, key_head, step);
        factors.load(tile, params.gradients.out, problem.value, key_head, step - score_steps);
      },
      [&](int step, int stage) {
        if (step < score_steps) return shared.stages[stage].add_to(Math(), tile, weights);
        shared.stages[stage].add_to(Math(), tile, grads);
      });

  repeat<kSlabs>([&](int slab) {
    const int row = tile.row_of(slab);
    write_patch<Math>(params, tile, row, tile.column(), shared.statistics[row / kSlabRows],
                      weights[slab], grads[slab]);
  });
}

// One step of a gradient's GEMM: some of a tile of the strip, and the tokens that it weighs.
template <class T, bool kTransposes>
struct Terms {
  std::conditional_t<kTransposes, Tile<T, kDepth<T>, kSide>, Tile<T, kSide, kDepth<T>>> scores;
  Tile<T, kDepth<T>, kSide> tokens;
};

template <class Math, class Sum, class T = typename Math::Element>
JK_DEVICE void add_terms(const Sum& sum, Fragment<kSide> (&sums)[kSlabs]) {
  constexpr int kStepsPerTile = kSide / kDepth<T>;
  constexpr bool kTransposes = Sum::kTransposes;
  if (sum.terms() == 0) return;
  auto& stages = dynamic_shared<Terms<T, kTransposes>[2]>();
  const int warp_row = warp_index() * kWarpRows;
  unsigned filled = 0;  // A bit for each stage.
  for_each_step<2>(
      sum.terms() * kStepsPerTile,
      [&](unsigned step, int stage) {
        filled &= ~(1 << stage);
        if (sum.is_hidden(step / kStepsPerTile)) return;
        filled |= 1 << stage;
        const Term term = sum[step / kStepsPerTile];
        const int offset = step % kStepsPerTile * kDepth<T>;
        copy_tile<kResultThreads>(
            stages[stage].scores,
            stored_tile<T>(sum.params, term.index, sum.of, kTransposes ? offset : 0,
                           kTransposes ? 0 : offset));
        copy_tile<kResultThreads>(stages[stage].tokens,
                                  view_up_to<T>(sum.length, sum.tokens(), sum.batch(), term.head,
                                                term.first_token + offset, sum.feature));
      },
      [&](int, int stage) {
        if (!(filled >> stage & 1)) return;
        const auto left_of = [&](int slab, int k) {
          return left_words<kTransposes>(stages[stage].scores, warp_row + slab * kSlabRows, k);
        };
        gemm_nn</*kUnrolls=*/!std::is_same_v<Math, SplitTf32>>(Math(), sums, left_of,
                                                               stages[stage].tokens);
      });
}

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(kResultThreads, 2)
    sum_gradients(const __grid_constant__ GradParams params) {
  with_sum<kSide>(params, blockIdx.x, [&]<class Sum>(const Sum& sum) {
    static_assert(kResultThreads == kSide);
    if constexpr (!Sum::kTransposes) sum.gather_excess(threadIdx.x);
    const auto row_of = [](int slab) { return warp_index() * kWarpRows + slab * kSlabRows; };
    Fragment<kSide> sums[kSlabs];
    repeat<kSlabs>([&](int slab) { sum.start(row_of(slab), sums[slab]); });
    add_terms<Math>(sum, sums);
    repeat<kSlabs>([&](int slab) { sum.template finish<T>(row_of(slab), sums[slab]); });
  });
}

}  // namespace

void wide_backward_sm80(const Pass& pass, const Gradients& gradients) {
  const Problem& problem = pass.problem;
  const BlockMap map = map_blocks(pass, tiling());
  with_math(problem.type, problem.highest_precision, [&]<class Math>() {
    using T = typename Math::Element;
    Strips(problem.sizes).for_each([&](Strip strip) {
      const GradParams params = {{problem, pass.workspace, map, strip}, gradients};
      launch(find_score_grads<Math>,
             {ScoreTile::count(problem.sizes, strip), ScoreTile::kThreads, sizeof(ScoreBuffers<T>)},
             pass.stream, params);
      launch(sum_gradients<Math>,
             {count_sums<kSide>(params), kResultThreads, sizeof(Terms<T, false>[2])}, pass.stream,
             params);
    });
  });
}

}  // namespace jaxkern::attention

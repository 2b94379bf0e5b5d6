// The portable forward pass for wide heads. A strip holds float32 scores, in the order of their
// registers: each tile is [8 columns, slab, lane].
#include "attention/forward/epilogue.cuh"
#include "attention/forward/softmax_sm80.cuh"
#include "attention/options/dropout.cuh"
#include "attention/wide/products_sm80.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm80;
using namespace wide;

constexpr int kVectorsPer8Columns = kSide / kSlabRows * kWarpSize;

// This lane's first vector of a patch, counted within a tile.
JK_DEVICE int own_vector(int row, int column) {
  return column / 8 * kVectorsPer8Columns + row / kSlabRows * kWarpSize + lane_index();
}

JK_DEVICE float4* stored_tile(const Params& params, int64_t index) {
  return reinterpret_cast<float4*>(params.workspace.strip) + index * (kTileScores / 4);
}

template <class T>
using Stages = Factors<T>[ScoreTile::kStages];

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(ScoreTile::kThreads, sizeof(T) == 2 ? 2 : 1)
    find_scores(const __grid_constant__ Params params) {
  Stages<T>& stages = dynamic_shared<Stages<T>>();
  const Problem& problem = params.problem;
  const ScoreTile tile(params);
  if (tile.coverage == kNone) return;

  ScoreTile::Products scores;
  clear(scores);
  const int key_head = tile.at.head / problem.sizes.gqa_group_size();
  for_each_step<ScoreTile::kStages>(
      Factors<T>::steps(problem.query),
      [&](int step, int stage) {
        stages[stage].load(tile, problem.query, problem.key, key_head, step);
      },
      [&](int, int stage) { stages[stage].add_to(Math(), tile, scores); });

  const Scoring<T> scoring(problem, params.workspace.mask_bits, tile.band, tile.at.batch);
  repeat<kSlabs>([&](int slab) {
    scoring.run(tile.patch_at(tile.row_of(slab), tile.column()), tile.coverage == kSome,
                scores[slab]);
    float4* target = stored_tile(params, tile.index) + own_vector(tile.row_of(slab), tile.column());
    repeat<kPatchColumns / 8>(
        [&](int i) { target[i * kVectorsPer8Columns] = scores[slab].vector(i); });
  });
}

// What one step takes of some keys.
template <class T>
struct Weighing {
  static constexpr int kVectors = kSide * kDepth<T> / 4;

  Tile<T, kDepth<T>, kSide> values;
  float4 scores[kVectors];
};

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(kResultThreads, 2)
    weigh_values(const __grid_constant__ Params params) {
  constexpr int kKeys = kDepth<T>, kStepsPerBlock = kSide / kKeys, kVectors = Weighing<T>::kVectors;
  auto& stages = dynamic_shared<Weighing<T>[2]>();
  const Problem& problem = params.problem;
  const int across = feature_tiles(problem.out), row = blockIdx.x / across;
  const int feature = blockIdx.x % across * kSide, warp_row = warp_index() * kWarpRows;
  const TileIndex at = params.strip.locate(problem.sizes, row);
  const int key_head = at.head / problem.sizes.gqa_group_size();
  const Band band = Band::of(problem, at.batch);
  const Range blocks = band.blocks(tiling().rows_of(at.tile), kSide);
  const Exponents exponents =
      Scoring<T>(problem, params.workspace.mask_bits, band, at.batch).exponents();

  const auto first_key = [&](int step) { return blocks.begin * kSide + step * kKeys; };
  const auto is_hidden = [&](int key) {
    return params.map.within_band(at.batch, at.head, at.tile, key / kSide - blocks.begin) == kNone;
  };
  const auto first_query = [&](int slab) { return at.tile * kSide + warp_row + slab * kSlabRows; };

  OnlineSoftmax softmax[kSlabs];
  Fragment<kSide> out[kSlabs];
  clear(out);

  const auto load = [&](int step, int stage) {
    const int key = first_key(step);
    if (is_hidden(key)) return;
    copy_tile<kResultThreads>(
        stages[stage].values,
        view_up_to<T>(band.columns, problem.value, at.batch, key_head, key, feature));
    const float4* scores = stored_tile(params, Strip::index(problem.sizes, row, key / kSide)) +
                           step % kStepsPerBlock * kVectors;
    repeat<kVectors / kResultThreads>([&](int i) {
      const int vector = i * kResultThreads + fresh_thread_index();
      copy_async<sizeof(float4)>(stages[stage].scores + vector, scores + vector);
    });
  };

  const auto compute = [&](int step, int stage) {
    const int key = first_key(step);
    if (is_hidden(key)) return;
    Fragment<kKeys> weights[kSlabs];
    repeat<kSlabs>([&](int slab) {
      const float4* scores = stages[stage].scores + own_vector(warp_row + slab * kSlabRows, 0);
      repeat<kKeys / 8>(
          [&](int i) { weights[slab].set_vector(i, scores[i * kVectorsPer8Columns]); });
    });
    advance_softmax(softmax, exponents, weights, out);
    repeat<kSlabs>([&](int slab) {
      drop(problem, Patch<Rows::kQueries>{fresh(at.batch), at.head, fresh(first_query(slab)), key},
           weights[slab]);
    });
    add_weighted_rows(Math(), out, weights, stages[stage].values);
  };

  for_each_step<2>(blocks.size() * kStepsPerBlock, load, compute);
  repeat<kSlabs>([&](int slab) {
    run_epilogue<T>(problem, out[slab], softmax[slab].denominators(), at.batch, at.head,
                    first_query(slab), feature);
  });
}

}  // namespace

void wide_forward_sm80(const Pass& pass) {
  const Problem& problem = pass.problem;
  const BlockMap map = map_blocks(pass, tiling());
  with_math(problem.type, problem.highest_precision, [&]<class Math>() {
    using T = typename Math::Element;
    Strips(problem.sizes).for_each([&](Strip strip) {
      const Params params = {problem, pass.workspace, map, strip};
      launch(find_scores<Math>,
             {ScoreTile::count(problem.sizes, strip), ScoreTile::kThreads, sizeof(Stages<T>)},
             pass.stream, params);
      const unsigned blocks = strip.rows(problem.sizes) * feature_tiles(problem.out);
      launch(weigh_values<Math>, {blocks, kResultThreads, sizeof(Weighing<T>[2])}, pass.stream,
             params);
    });
  });
}

}  // namespace jaxkern::attention

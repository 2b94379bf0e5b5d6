// The gradients of the bias and of ALiBi's slopes, on every architecture.
//
// A block owns one tile of the gradient and steps through all the scores that add to it: those of
// the batch entries and heads, queries and keys along which the bias is broadcast. So nothing is
// expanded and nothing added atomically, and the main kernels know nothing of these gradients.
#include "attention/portable_sm80.cuh"
#include "attention/score_grads.cuh"

namespace jaxkern::attention {
namespace {

using namespace sm80;

inline constexpr int kQueries = PartialSums::kTileRows, kKeys = PartialSums::kTileColumns;
inline constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
inline constexpr int kSlabs = kQueries / kWarps / kSlabRows;

struct Params {
  Problem problem;
  HeadArray out_grad;
  MaskBits mask_bits;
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

// The tiles of scores that one block sums.
class Share {
 public:
  struct Term {
    int batch, head, first_query, first_key;
  };

  JK_DEVICE explicit Share(const Params& params)
      : sizes_(params.problem.sizes), sums_(params.sums) {
    const int across = ceil_div(sums_.columns, kKeys), down = ceil_div(sums_.rows, kQueries);
    first_column = blockIdx.x % across * kKeys;
    first_row = blockIdx.x / across % down * kQueries;
    matrix = blockIdx.x / across / down;
    key_folds_ = sums_.columns < sizes_.keys ? ceil_div(sizes_.keys, kKeys) : 1;
    query_folds_ = sums_.rows < sizes_.queries ? ceil_div(sizes_.queries, kQueries) : 1;

    const int part = matrix / sums_.matrices;
    const int64_t all =
        int64_t{sizes_.batch * sizes_.heads / sums_.matrices} * query_folds_ * key_folds_;
    const int64_t first = all * part / sums_.parts;
    terms = all * (part + 1) / sums_.parts - first;
    first_key_fold_ = first % key_folds_;
    first_rows_ = first / key_folds_;
  }

  JK_DEVICE Term operator[](uint32_t term) const {
    const uint32_t key_fold = first_key_fold_ + term, rows = first_rows_ + key_fold / key_folds_;
    const int sequence = sums_.first_sequence(matrix % sums_.matrices) +
                         sums_.further_sequences(rows / query_folds_);
    return {sequence / sizes_.heads, sequence % sizes_.heads,
            first_row + int(rows % query_folds_) * kQueries,
            first_column + int(key_fold % key_folds_) * kKeys};
  }

  int matrix;  // Counted through all parts.
  int first_row, first_column;
  int terms;

 private:
  const Sizes& sizes_;
  const PartialSums& sums_;
  uint32_t key_folds_, query_folds_, first_key_fold_, first_rows_;
};

JK_DEVICE bool shows_any(const Band& band, Share::Term term) {
  return band.blocks({term.first_query, term.first_query + kQueries}, kKeys)
      .contains(term.first_key / kKeys);
}

template <class Element>
JK_DEVICE void write_sums(const PartialSums& sums, const Fragment<kKeys>& fragment, int matrix,
                          int row, int column) {
  Element* origin = static_cast<Element*>(sums.data) +
                    (int64_t{matrix} * sums.rows + row) * sums.columns + column;
  store(fragment, {1, 1},
        MatrixView<Element>{origin, sums.columns, sums.rows - row, sums.columns - column});
}

template <class Math, class T = typename Math::Element>
__global__ void __launch_bounds__(kThreads, 2) bias_grad(const __grid_constant__ Params params) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  const Problem& problem = params.problem;
  const Share share(params);
  const int panels = ceil_div(problem.sizes.widest_head(), shared.kFeatures);
  const int warp_row = warp_index() * kSlabs * kSlabRows;

  Fragment<kKeys> sums[kSlabs], weights[kSlabs], grads[kSlabs];
  clear(sums);

  const auto load = [&](int step, int stage) {
    const Share::Term term = share[step / panels];
    const auto [batch, head, first_query, first_key] = term;
    const Band band = Band::of(problem, batch);
    if (!shows_any(band, term)) return;
    const int feature = step % panels * shared.kFeatures;
    const int key_head = head / problem.sizes.group_size();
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
    if (!shows_any(band, term)) return;
    if (step % panels == 0) {
      clear(weights);
      clear(grads);
    }
    add_product_with_rows(Math(), weights, shared.queries[stage], warp_row, shared.keys[stage]);
    add_product_with_rows(Math(), grads, shared.out_grads[stage], warp_row, shared.values[stage]);
    if (step % panels < panels - 1) return;

    const Differentiation differentiation = {problem, params.mask_bits, band,
                                             problem.scale[term.batch]};
    repeat<kSlabs>([&](int slab) {
      const int row = warp_row + slab * kSlabRows;
      const Patch<Rows::kQueries> patch = {term.batch, term.head, term.first_query + row,
                                           term.first_key};
      differentiation.run<T, Upstream::kBias>(patch, problem.is_sparse(),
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
    if (sizeof(T) == 4 || params.sums.is_float32) {
      write_sums<float>(params.sums, sums[slab], share.matrix, row, share.first_column);
    } else {
      write_sums<T>(params.sums, sums[slab], share.matrix, row, share.first_column);
    }
  });
}

}  // namespace

void bias_grads_sm80(const Pass& pass, const Gradients& gradients) {
  const auto run = [&](const PartialSums& sums, bool is_of_slopes) {
    const unsigned blocks =
        sums.parts * sums.matrices * ceil_div(sums.rows, kQueries) * ceil_div(sums.columns, kKeys);
    with_math(pass.problem.type, pass.problem.highest_precision, [&]<class Math>() {
      launch(bias_grad<Math>, {blocks, kThreads, sizeof(Shared<typename Math::Element>)},
             pass.stream,
             {pass.problem, gradients.out, pass.workspace.mask_bits, pass.workspace.statistics,
              sums, is_of_slopes});
    });
  };
  if (gradients.bias.data) run(gradients.bias, false);
  if (gradients.alibi_slopes.data) run(gradients.alibi_slopes, true);
}

}  // namespace jaxkern::attention

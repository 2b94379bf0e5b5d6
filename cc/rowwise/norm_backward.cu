// The norms' backward pass. It reads each input once: a thread keeps the same columns from row to
// row and sums the weights' gradients over them, and a second kernel adds the blocks' sums.
#include "common/column_sums.h"
#include "common/rows/engine.cuh"
#include "rowwise/moments.cuh"
#include "rowwise/norm_choice.h"
#include "rowwise/resident_norms.h"
#include "rowwise/rowwise.h"
#include "rowwise/short_norms.h"
#include "rowwise/wide_norms.h"

namespace jaxkern::rowwise {
namespace {

constexpr int kWeights = 3;  // Scale, bias and input bias.

struct NormGradParams : NormBackward {
  void* partial_sums;  // [weight, group, block, column]

  JK_HOST_DEVICE Array weight_grad(int weight) const {
    return weight == 0 ? scale_grad : weight == 1 ? bias_grad : input_bias_grad;
  }

  JK_HOST_DEVICE int wanted_before(int weight) const {
    return (weight > 0 && scale_grad) + (weight > 1 && bias_grad) + (weight > 2 && input_bias_grad);
  }

  template <class Real>
  JK_DEVICE Real* partial_row(const Plan& plan, int weight, int64_t group, int block) const {
    const int64_t row = (weight * plan.shape.groups + group) * plan.blocks_per_group + block;
    return static_cast<Real*>(partial_sums) + row * plan.shape.width;
  }
};

// One number for each of a block's columns, in shared memory. Each thread has its own columns.
template <class F>
class Columns {
 public:
  using Real = typename F::Real;
  using Values = typename F::Values;

  JK_DEVICE Columns(const Place& place, int position)
      : chunks_(reinterpret_cast<Chunk*>(place.kept) +
                position * blockDim.x * place.plan.vectors * kChunks) {}

  JK_DEVICE Values load(int vector) const {
    Values values;
    repeat<kChunks>([&](int part) {
      Chunk::load_shared(chunk(threadIdx.x, vector, part)).to(&values[part * kChunkLength]);
    });
    return values;
  }

  JK_DEVICE void store(int vector, const Values& values) const {
    repeat<kChunks>([&](int part) {
      Chunk::from(&values[part * kChunkLength]).store_shared(chunk(threadIdx.x, vector, part));
    });
  }

  JK_DEVICE void add(int vector, const Values& added) const {
    Values sums = load(vector);
    repeat<F::kLength>([&](int i) { sums[i] += added[i]; });
    store(vector, sums);
  }

  // Element i of any thread's vector.
  JK_DEVICE Real element(int thread, int vector, int i) const {
    return chunk(thread, vector, i / kChunkLength)->words[i % kChunkLength];
  }

 private:
  static constexpr int kChunkLength = 16 / sizeof(Real), kChunks = F::kLength / kChunkLength;
  using Chunk = Stored<Real, kChunkLength>;

  JK_DEVICE Chunk* chunk(int thread, int vector, int part) const {
    return chunks_ + (vector * kChunks + part) * blockDim.x + thread;
  }

  Chunk* chunks_;
};

// Two rows share each access to the columns.
constexpr int kRows = 2;

template <class F>
struct NormGrad : RowOperation<F, kRows> {
  using Params = NormGradParams;
  using Real = typename F::Real;
  using Values = typename F::Values;
  using Statistic = Projections<Real>;
  static constexpr int kLength = F::kLength;
  static constexpr int kInputs = 3;
  static constexpr bool kHasGroups = true, kKeepsColumns = true;
  static constexpr int kMaxThreads = 320;
  static constexpr int kThreadBytes = F::kPaysForEdges ? 500 : 128;

  const Params& p;
  const Place& place;
  bool has_scale_kept = false;
  Real means[kRows], variances[kRows], factors[kRows];

  static Inputs inputs(const Params& p) { return {p.x, p.out_grad, p.total_grad}; }
  static int kept_per_column(const Params& p) { return p.wanted_before(kWeights) + bool(p.scale); }

  JK_DEVICE NormGrad(const Params& p, const Place& place) : p(p), place(place) {
    for (int i = 0; i < p.wanted_before(kWeights); ++i) {
      for (int vector = 0; vector < place.plan.vectors; ++vector) {
        Columns<F>(place, i).store(vector, {});
      }
    }
  }

  JK_DEVICE Columns<F> sums_of(int weight) const { return {place, p.wanted_before(weight)}; }
  JK_DEVICE Columns<F> kept_scale() const { return {place, p.wanted_before(kWeights)}; }

  JK_DEVICE void prepare(const Batch<F, kRows>& batch) {
    repeat<kRows>([&](int row) { means[row] = 0, variances[row] = 1; });
    batch.for_each_row([&](int row) {
      if (p.centers) means[row] = load_wide<Real>(p.mean, batch.row_index(row));
      variances[row] = load_wide<Real>(p.variance, batch.row_index(row));
    });
    if (p.scale && !has_scale_kept) {
      const int64_t offset = p.scale.offset(place.group);
      batch.for_each_spot(
          [&](Spot<F> spot) { kept_scale().store(spot.index, spot.gather(p.scale, offset)); });
      has_scale_kept = true;
    }
  }

  JK_DEVICE Values scale_at(Spot<F> spot) const {
    return p.scale ? kept_scale().load(spot.index) : Values::all(1);
  }

  JK_DEVICE Values normalized(const Batch<F, kRows>& batch, int row, Spot<F> spot) const {
    Values x = batch.read(place.inputs[0], row, spot);
    repeat<kLength>([&](int i) { x[i] = (x[i] - means[row]) * factors[row]; });
    return x;
  }

  JK_DEVICE auto summarize(const Batch<F, kRows>& batch) {
    repeat<kRows>([&](int row) { factors[row] = inverse_deviation(variances[row], p.epsilon); });
    PerRow<Statistic, kRows> projections;
    batch.for_each_spot([&](Spot<F> spot) {
      const Values scale = scale_at(spot);
      repeat<kRows>([&](int row) {
        Values x = normalized(batch, row, spot), grad = batch.read(place.inputs[1], row, spot);
        spot.hide(x, 0);
        spot.hide(grad, 0);
        repeat<kLength>([&](int i) {
          grad[i] *= scale[i];
          projections[row].on_ones += grad[i];
          projections[row].on_normalized += grad[i] * x[i];
        });
      });
    });
    return projections;
  }

  // What lies outside the row reaches sums that finish() leaves out.
  JK_DEVICE void write(const Batch<F, kRows>& batch, const PerRow<Statistic, kRows>& projections) {
    Real constants[kRows], slopes[kRows];
    const Real per_column = 1 / Real(batch.width);
    batch.for_each_row([&](int row) {
      const int64_t index = batch.row_index(row);
      Real constant = p.centers ? -projections[row].on_ones * factors[row] : 0;
      Real slope = -projections[row].on_normalized * factors[row];
      if (p.mean_grad) constant += load_wide<Real>(p.mean_grad, index);
      if (p.variance_grad) slope += 2 * load_wide<Real>(p.variance_grad, index) / factors[row];
      constants[row] = constant * per_column, slopes[row] = slope * per_column;
    });

    batch.for_each_spot([&](Spot<F> spot) {
      const Values scale = scale_at(spot);
      Values sums[kWeights] = {};
      batch.for_each_row([&](int row) {
        const Values x = normalized(batch, row, spot);
        Values grad = batch.read(place.inputs[1], row, spot);
        repeat<kLength>([&](int i) {
          sums[0][i] += grad[i] * x[i];
          sums[1][i] += grad[i];
          grad[i] = grad[i] * scale[i] * factors[row] + (slopes[row] * x[i] + constants[row]);
        });
        if (p.total_grad) {
          const Values total_grad = batch.read(place.inputs[2], row, spot);
          repeat<kLength>([&](int i) { grad[i] += total_grad[i]; });
        }
        repeat<kLength>([&](int i) { sums[2][i] += grad[i]; });
        batch.write(p.x_grad, row, spot, grad);
        if (p.residual_grad) batch.write(p.residual_grad, row, spot, grad);
      });
      repeat<kWeights>([&](int weight) {
        if (p.weight_grad(weight)) sums_of(weight).add(spot.index, sums[weight]);
      });
    });
  }

  // Adds up the teams' sums, each of which lies shifted as its team's rows were.
  JK_DEVICE void finish() const {
    const Plan& plan = place.plan;
    const int columns = plan.lanes * plan.vectors * kLength;
    const auto shift = [&](int team) {
      const int64_t row = first_row_of(place.block * plan.teams + team, kRows, plan.period);
      return shift_of<F>(place.group * plan.shape.rows_per_group + row, plan.shape.width);
    };
    __syncthreads();
#pragma unroll 1
    for (int weight = 0; weight < kWeights; ++weight) {
      if (!p.weight_grad(weight)) continue;
      const Columns<F> sums = sums_of(weight);
      Real* const target = p.template partial_row<Real>(plan, weight, place.group, place.block);
#pragma unroll 1
      for (int at = threadIdx.x - shift(0); at < columns - shift(0); at += blockDim.x) {
        const int column = place.piece * columns + at;
        if (column < 0 || column >= plan.shape.width) continue;
        Real total = 0;
#pragma unroll 1
        for (int team = 0; team < plan.teams; ++team) {
          const unsigned element = at + shift(team), vector = element / kLength;
          total += sums.element(team * plan.lanes + vector % plan.lanes, vector / plan.lanes,
                                element % kLength);
        }
        target[column] = total;
      }
    }
  }
};

}  // namespace

void launch(const NormBackward& p, Shape shape, Context context) {
  const NormGradParams params = {p, static_cast<char*>(context.workspace) + workspace_bytes(shape)};
  std::optional<int> blocks = launch_short_norms(p, params.partial_sums, shape, context.stream);
  if (!blocks && prefers_wide(p, shape)) {
    blocks = launch_wide_norms(p, params.partial_sums, shape, context.stream);
  }
  if (!blocks) blocks = launch_resident_norms(p, params.partial_sums, shape, context.stream);
  if (!blocks) {
    blocks = with_format({p.x, p.out_grad, p.total_grad, p.x_grad, p.residual_grad}, {p.variance},
                         shape.is_aligned(), [&]<class F>(F) {
                           return launch_rows<NormGrad<F>>(params, shape, context).blocks_per_group;
                         });
  }
  if (*blocks == 0 || params.wanted_before(kWeights) == 0) return;

  // The workspace has no scratch for a second pass: max_summing_blocks_per_group() sees to that.
  launch_column_sums({{params.partial_sums, p.variance.type},
                      kWeights,
                      shape.groups,
                      *blocks,
                      shape.width,
                      {p.scale_grad, p.bias_grad, p.input_bias_grad}},
                     context.stream);
}

}  // namespace jaxkern::rowwise

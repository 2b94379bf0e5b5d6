// Layer norm and RMS norm, with the residual add before them.
#include "common/rows/engine.cuh"
#include "rowwise/few_norms.h"
#include "rowwise/moments.cuh"
#include "rowwise/norm_choice.h"
#include "rowwise/resident_norms.h"
#include "rowwise/rowwise.h"
#include "rowwise/short_norms.h"
#include "rowwise/wide_norms.h"

namespace jaxkern::rowwise {
namespace {

// Two rows share each load of the weights, which may be four times the size of a row.
constexpr int kRows = 2;

template <class F>
struct Norm : RowOperation<F, kRows> {
  using Params = NormForward;
  using Real = typename F::Real;
  using Values = typename F::Values;
  using Statistic = Moments<Real>;
  static constexpr int kLength = F::kLength;
  static constexpr int kInputs = 2;
  static constexpr bool kHasGroups = true;

  const Params& p;
  const Place& place;

  JK_DEVICE Norm(const Params& p, const Place& place) : p(p), place(place) {}

  static Inputs inputs(const Params& p) { return {p.x, p.residual}; }

  // Few blocks share a group's weights, so most would wait for them once for each vector.
  JK_DEVICE void prepare(const Batch<F, kRows>& batch) const {
    if (place.plan.shape.groups == 1) return;
    const auto prefetch = [&](const Broadcast& weight) {
      if (!weight) return;
      const int64_t offset = weight.offset(place.group);
      batch.for_each_spot([&](Spot<F> spot) { spot.prefetch(weight, offset); });
    };
    prefetch(p.scale), prefetch(p.bias);
  }

  // The norm is that of the total as the caller gets it, so after rounding.
  JK_DEVICE void add_to_residual(const Batch<F, kRows>& batch) const {
    const int64_t offset = p.input_bias.offset(place.group);
    batch.for_each_spot([&](Spot<F> spot) {
      const Values input_bias = p.input_bias ? spot.gather(p.input_bias, offset) : Values{};
      repeat<kRows>([&](int row) {
        Values x = batch.read(place.inputs[0], row, spot);
        const Values residual = batch.read(place.inputs[1], row, spot);
        repeat<kLength>([&](int i) { x[i] = x[i] + residual[i] + input_bias[i]; });
        batch.replace(place.inputs[1], row, spot, x);
      });
    });
  }

  JK_DEVICE Input normalized() const { return p.residual ? place.inputs[1] : place.inputs[0]; }

  JK_DEVICE Values read_again(const Batch<F, kRows>& batch, int row, Spot<F> spot) const {
    Values x = batch.read_again(p.x, row, spot);
    if (!p.residual) return x;
    const Values residual = batch.read_again(p.residual, row, spot);
    const Values input_bias =
        p.input_bias ? spot.gather(p.input_bias, p.input_bias.offset(place.group)) : Values{};
    repeat<kLength>([&](int i) { x[i] = x[i] + residual[i] + input_bias[i]; });
    F::with_type(p.residual.type, [&]<class T>() { Stored<T, kLength>::from(&x[0]).to(&x[0]); });
    return x;
  }

  JK_DEVICE auto summarize(const Batch<F, kRows>& batch) const {
    if (p.residual) add_to_residual(batch);
    const Input input = normalized();
    PerRow<Statistic, kRows> moments;
    Real count = 0;
    batch.for_each_spot([&](Spot<F> spot) {
      // Rows of odd widths start anywhere in a vector, which must not change the order of a sum.
      const bool is_odd = !F::kIsPlain && batch.width % kLength != 0;
      if (is_odd) spot = batch.from_row_start(spot);
      if (spot.count() <= 0) return;
      const bool finds_center = p.centers && count == 0;
      count += spot.count();
      repeat<kRows>([&](int row) {
        Statistic& own = moments[row];
        Values x = is_odd ? read_again(batch, row, spot) : batch.read(input, row, spot);
        if (finds_center) {
          spot.hide_behind_last(x);
          own.center = center_of(x);
        }
        spot.hide(x, own.center);
        if (p.centers) repeat<kLength>([&](int i) { own.first += x[i] -= own.center; });
        repeat<kLength>([&](int i) { own.second += x[i] * x[i]; });
      });
    });
    repeat<kRows>([&](int row) { moments[row].count = count; });
    return moments;
  }

  static JK_DEVICE void write_row(const Params& p, int64_t row, int width, const Statistic& all) {
    all.write(p.mean, p.variance, row, width);
  }

  JK_DEVICE void write(const Batch<F, kRows>& batch,
                       const PerRow<Statistic, kRows>& moments) const {
    Normalizer<Real> normalize[kRows];
    repeat<kRows>([&](int row) { normalize[row] = {moments[row], batch.width, p.epsilon}; });
    const Input input = normalized();
    const int64_t scale_offset = p.scale.offset(place.group),
                  bias_offset = p.bias.offset(place.group);
    batch.for_each_spot([&](Spot<F> spot) {
      const Values scale = p.scale ? spot.gather(p.scale, scale_offset) : Values::all(1);
      const Values bias = p.bias ? spot.gather(p.bias, bias_offset) : Values{};
      batch.for_each_row([&](int row) {
        Values x = batch.read(input, row, spot);
        if (p.residual) batch.write(p.total, row, spot, x);
        repeat<kLength>([&](int i) { x[i] = normalize[row](x[i]) * scale[i] + bias[i]; });
        batch.write(p.out, row, spot, x);
      });
    });
  }
};

}  // namespace

void launch(const NormForward& p, Shape shape, Context context) {
  if (launch_short_norms(p, shape, context.stream)) return;
  if (prefers_wide(p, shape) && launch_wide_norms(p, shape, context.stream)) return;
  if (are_few_norms(p, shape)) return launch_few_norms(p, shape, context.stream);
  if (prefers_resident(p, shape) && launch_resident_norms(p, shape, context.stream)) return;
  with_format({p.x, p.residual, p.out},
              {p.scale.array, p.bias.array, p.input_bias.array, p.variance, p.mean},
              shape.is_aligned(), [&]<class F>(F) { launch_rows<Norm<F>>(p, shape, context); });
}

}  // namespace jaxkern::rowwise

// Softmax and log softmax over the last axis, with attention's scale, band, bias and mask.
#include "rowwise/engine.cuh"
#include "rowwise/exponentials.cuh"

namespace jaxkern::rowwise {
namespace {

JK_DEVICE int64_t position_of(const Band& band, uint64_t row) {
  const Broadcast& offsets = band.query_offsets;
  const int64_t offset = offsets ? static_cast<const int*>(offsets.array.data)[offsets.offset(row)]
                                 : band.query_offset;
  return offset + int64_t(row % band.queries);
}

// What both passes know of a row.
template <class F, class ParamsType>
struct SoftmaxRow : RowOperation<F> {
  using Params = ParamsType;
  using Real = typename F::Real;

  const Params& p;
  const Place& place;
  Real scale = 1;
  int64_t mask_offset;

  JK_DEVICE SoftmaxRow(const Params& p, const Place& place) : p(p), place(place) {}

  static JK_DEVICE Range span(const Params& p, int64_t row, int width) {
    if (p.band.queries == 0) return {0, width};
    const int64_t position = position_of(p.band, row);
    const auto clamp = [&](int64_t column) { return int(min(max(column, 0L), int64_t{width})); };
    return {clamp(position - p.band.left), clamp(position + p.band.right + 1)};
  }

  JK_DEVICE void prepare_scale_and_mask(int64_t row) {
    const Broadcast& scales = p.band.scales;
    scale = scales ? load_wide<Real>(scales.array, scales.offset(row)) : Real(p.band.scale);
    mask_offset = p.mask.offset(row);
  }
};

template <class F>
struct Softmax : SoftmaxRow<F, SoftmaxForward> {
  using Base = SoftmaxRow<F, SoftmaxForward>;
  using Base::Base, Base::p, Base::place, Base::scale, Base::mask_offset;
  using Real = typename F::Real;
  using Values = typename F::Values;
  using Statistic = Exponentials<F>;
  static constexpr int kLength = F::kLength;

  int64_t bias_offset;
  Real slope, position;

  static Inputs inputs(const SoftmaxForward& p) { return {p.x}; }

  JK_DEVICE void prepare(const Batch<F, 1>& batch) {
    if (batch.rows == 0 || is_plain()) return;
    this->prepare_scale_and_mask(batch.first_row);
    bias_offset = p.bias.offset(batch.first_row);
    if (const Broadcast& slopes = p.alibi_slopes) {
      slope = load_wide<Real>(slopes.array, slopes.offset(batch.first_row));
      position = position_of(p.band, batch.first_row);
    }
  }

  JK_DEVICE bool is_plain() const { return p.band.queries == 0 && !p.mask; }

  JK_DEVICE Values logits(const Batch<F, 1>& batch, Spot<F> spot) const {
    Values x = batch.read(place.inputs[0], 0, spot);
    if (!is_plain()) {
      repeat<kLength>([&](int i) { x[i] *= scale; });
      if (p.bias) {
        // A bias of -inf hides its key even from a score that is not finite.
        const Values bias = spot.gather(p.bias, bias_offset);
        repeat<kLength>([&](int i) { x[i] = bias[i] == -kInfinity ? bias[i] : x[i] + bias[i]; });
      }
      if (p.alibi_slopes) {
        const Real distance = position - spot.column;
        repeat<kLength>([&](int i) { x[i] -= slope * abs(distance - i); });
      }
      if (p.mask) spot.for_each_masked(p.mask, mask_offset, [&](int i) { x[i] = -kInfinity; });
    }
    spot.hide(x, -kInfinity);
    return x;
  }

  JK_DEVICE PerRow<Statistic, 1> summarize(const Batch<F, 1>& batch) const {
    Statistic own;
    batch.for_each_spot([&](Spot<F> spot) { own.absorb(logits(batch, spot)); });
    return {own};
  }

  static JK_DEVICE void write_row(const SoftmaxForward& p, int64_t row, int, const Statistic& all) {
    all.save(p.maximum, p.log_sum, row);
  }

  JK_DEVICE void write(const Batch<F, 1>& batch, const PerRow<Statistic, 1>& statistics) const {
    const Statistic& all = statistics[0];
    const Real normalizer = all.normalizer(p.log);
    batch.for_each_spot([&](Spot<F> spot) {
      Values x = logits(batch, spot);
      with_flag(p.log, [&]<bool kIsLog>() {
        repeat<kLength>([&](int i) { x[i] = all.template finish<kIsLog>(x[i], normalizer); });
      });
      batch.write(p.out, 0, spot, x);
    });
    batch.for_each_hidden_spot([&](Spot<F> spot) { batch.write(p.out, 0, spot, Values{}); });
  }
};

template <class F>
struct SoftmaxGrad : SoftmaxRow<F, SoftmaxBackward> {
  using Base = SoftmaxRow<F, SoftmaxBackward>;
  using Base::Base, Base::p, Base::place, Base::scale, Base::mask_offset;
  using Values = typename F::Values;
  using Statistic = Total<typename F::Real>;
  static constexpr int kLength = F::kLength;
  static constexpr int kInputs = 2;
  static constexpr int kMaxThreads = 384;

  SavedRow<F> saved;

  static Inputs inputs(const SoftmaxBackward& p) { return {p.saved, p.out_grad}; }

  JK_DEVICE void prepare(const Batch<F, 1>& batch) {
    if (batch.rows == 0) return;
    this->prepare_scale_and_mask(batch.first_row);
    if (p.log) saved = SavedRow<F>::load(p.maximum, p.log_sum, batch.first_row);
  }

  // Calls visit(spot, p, u) with the terms of to_gradient_terms, which are 0 where hidden.
  template <class Visit>
  JK_DEVICE void for_each_terms(const Batch<F, 1>& batch, Visit visit) const {
    batch.for_each_spot([&](Spot<F> spot) {
      Values weights = batch.read(place.inputs[0], 0, spot);
      Values grad = batch.read(place.inputs[1], 0, spot);
      with_flag(p.log, [&]<bool kIsLog>() {
        repeat<kLength>([&](int i) { to_gradient_terms<kIsLog>(saved, weights[i], grad[i]); });
      });
      if (p.mask)
        spot.for_each_masked(p.mask, mask_offset, [&](int i) { weights[i] = grad[i] = 0; });
      spot.hide(weights, 0);
      spot.hide(grad, 0);
      visit(spot, weights, grad);
    });
  }

  JK_DEVICE PerRow<Statistic, 1> summarize(const Batch<F, 1>& batch) const {
    Statistic own;
    for_each_terms(batch,
                   [&](Spot<F>, const Values&, const Values& grad) { own.value += grad.sum(); });
    return {own};
  }

  JK_DEVICE void write(const Batch<F, 1>& batch, const PerRow<Statistic, 1>& totals) const {
    const auto write_both = [&](Spot<F> spot, Values grad) {
      if (p.logit_grad) batch.write(p.logit_grad, 0, spot, grad);
      repeat<kLength>([&](int i) { grad[i] *= scale; });
      batch.write(p.x_grad, 0, spot, grad);
    };
    for_each_terms(batch, [&](Spot<F> spot, const Values& weights, Values& grad) {
      repeat<kLength>([&](int i) { grad[i] -= weights[i] * totals[0].value; });
      write_both(spot, grad);
    });
    batch.for_each_hidden_spot([&](Spot<F> spot) { write_both(spot, Values{}); });
  }
};

}  // namespace

void launch(const SoftmaxForward& p, Shape shape, Context context) {
  with_format({p.x, p.out},
              {p.bias.array, p.alibi_slopes.array, p.band.scales.array, p.maximum, p.log_sum},
              [&]<class F>(F) { launch_rows<Softmax<F>>(p, shape, context); });
}

void launch(const SoftmaxBackward& p, Shape shape, Context context) {
  with_format({p.saved, p.out_grad, p.x_grad, p.logit_grad}, {p.band.scales.array, p.log_sum},
              [&]<class F>(F) { launch_rows<SoftmaxGrad<F>>(p, shape, context); });
}

}  // namespace jaxkern::rowwise

// Softmax and log softmax over the last axis, with attention's scale, band, bias and mask.
#include "common/rows/engine.cuh"
#include "common/rows/exponentials.cuh"
#include "rowwise/rowwise.h"

namespace jaxkern::rowwise {
namespace {

JK_DEVICE int64_t position_of(const Band& band, uint64_t row) {
  const Broadcast& offsets = band.query_offsets;
  const int64_t offset = offsets ? static_cast<const int*>(offsets.array.data)[offsets.offset(row)]
                                 : band.query_offset;
  return offset + int64_t(row % band.queries);
}

// Turns a row of `x` into logits, for both passes.
template <class F, class ParamsType>
struct LogitRow : RowOperation<F> {
  using Params = ParamsType;
  using Real = typename F::Real;
  using Values = typename F::Values;
  static constexpr int kThreadBytes = F::kPaysForEdges ? 256 : 128;

  const Params& p;
  const Place& place;
  int64_t mask_offset, bias_offset;
  Real scale = 1, slope, position;

  JK_DEVICE LogitRow(const Params& p, const Place& place) : p(p), place(place) {}

  static JK_DEVICE bool has_options(const Params& p) { return !F::kIsPlain && p.has_options(); }

  static JK_DEVICE Range span(const Params& p, int64_t row, int width) {
    if (F::kIsPlain || p.band.queries == 0) return {0, width};
    const int64_t position = position_of(p.band, row);
    const auto clamp = [&](int64_t column) { return int(min(max(column, 0L), int64_t{width})); };
    return {clamp(position - p.band.left), clamp(position + p.band.right + 1)};
  }

  JK_DEVICE void prepare(const Batch<F, 1>& batch) {
    if (batch.rows == 0 || !has_options(p)) return;
    const int64_t row = batch.first_row;
    const Broadcast& scales = p.band.scales;
    scale = scales ? load_wide<Real>(scales.array, scales.offset(row)) : Real(p.band.scale);
    mask_offset = p.mask.offset(row);
    bias_offset = p.bias.offset(row);
    if (const Broadcast& slopes = p.alibi_slopes) {
      slope = load_wide<Real>(slopes.array, slopes.offset(row));
      position = position_of(p.band, row);
    }
  }

  // Calls visit(spot, logits, may_be_masked); hidden logits are -inf. Rows that need no more than
  // a positive scale get a loop without the other options' tests.
  template <class Visit>
  JK_DEVICE void for_each_logits(const Batch<F, 1>& batch, Visit visit) const {
    const bool is_general = !F::kIsPlain && (p.mask || p.bias || p.alibi_slopes || !(scale > 0));
    with_flag(is_general, [&]<bool kIsGeneral>() {
      batch.for_each_spot([&](Spot<F> spot) {
        Values x = batch.read(place.inputs[0], 0, spot);
        if constexpr (kIsGeneral && !F::kIsPlain) {
          apply_options(spot, x);
        } else if constexpr (!F::kIsPlain) {
          repeat<F::kLength>([&](int i) { x[i] = scaled(x[i]); });
        }
        spot.hide(x, -kInfinity);
        visit(spot, x, kIsGeneral);
      });
    });
  }

  // Never fused with subtracting the maximum, which would leave a huge score's rounding error.
  JK_DEVICE float scaled(float x) const { return __fmul_rn(x, scale); }
  JK_DEVICE double scaled(double x) const { return __dmul_rn(x, scale); }

  // A score or a bias of -inf hides its element, whatever else applies.
  JK_DEVICE void apply_options(Spot<F> spot, Values& x) const {
    repeat<F::kLength>([&](int i) { x[i] = x[i] == -kInfinity ? x[i] : scaled(x[i]); });
    if (p.bias) {
      const Values bias = spot.gather(p.bias, bias_offset);
      repeat<F::kLength>([&](int i) { x[i] = bias[i] == -kInfinity ? bias[i] : x[i] + bias[i]; });
    }
    if (p.alibi_slopes) {
      const Real distance = position - spot.column;
      repeat<F::kLength>([&](int i) { x[i] -= slope * abs(distance - i); });
    }
    if (p.mask) spot.for_each_masked(p.mask, mask_offset, [&](int i) { x[i] = -kInfinity; });
  }
};

template <class F>
struct Softmax : LogitRow<F, SoftmaxForward> {
  using Base = LogitRow<F, SoftmaxForward>;
  using Base::Base, Base::p, Base::for_each_logits;
  using Values = typename F::Values;
  using Statistic = Exponentials<F>;

  static Inputs inputs(const SoftmaxForward& p) { return {p.x}; }

  JK_DEVICE PerRow<Statistic, 1> summarize(const Batch<F, 1>& batch) const {
    Statistic own;
    for_each_logits(batch, [&](Spot<F>, const Values& x, bool) { own.absorb(x); });
    return {own};
  }

  JK_DEVICE void write(const Batch<F, 1>& batch, const PerRow<Statistic, 1>& statistics) const {
    const Statistic& all = statistics[0];
    const auto normalizer = all.normalizer(p.log);
    const bool is_spoiled = Base::has_options(p) && isnan(normalizer);
    for_each_logits(batch, [&](Spot<F> spot, const Values& x, bool) {
      Values out;
      with_flag(p.log, [&]<bool kIsLog>() {
        repeat<F::kLength>([&](int i) { out[i] = all.template finish<kIsLog>(x[i], normalizer); });
      });
      if (is_spoiled) restore_hidden(x, out, p.log);
      batch.write(p.out, 0, spot, out);
    });
    batch.for_each_hidden_spot([&](Spot<F> spot) { batch.write(p.out, 0, spot, Values{}); });
  }
};

template <class F>
struct SoftmaxGrad : LogitRow<F, SoftmaxBackward> {
  using Base = LogitRow<F, SoftmaxBackward>;
  using Base::Base, Base::p, Base::place, Base::for_each_logits;
  using Values = typename F::Values;
  using Statistic = GradientSums<F>;
  static constexpr int kLength = F::kLength;
  static constexpr int kInputs = 2;
  static constexpr int kMaxThreads = 384;

  static Inputs inputs(const SoftmaxBackward& p) { return {p.x, p.out_grad}; }

  // Log softmax hides a cotangent by the mask alone, and softmax wherever the logit is -inf.
  JK_DEVICE void hide_by_mask(Spot<F> spot, Values& grad, bool may_be_masked) const {
    if (may_be_masked && p.mask) {
      spot.for_each_masked(p.mask, this->mask_offset, [&](int i) { grad[i] = 0; });
    }
    spot.hide(grad, 0);
  }

  JK_DEVICE PerRow<Statistic, 1> summarize(const Batch<F, 1>& batch) const {
    Statistic own;
    for_each_logits(batch, [&](Spot<F> spot, const Values& x, bool may_be_masked) {
      Values grad = batch.read(place.inputs[1], 0, spot);
      if (p.log) hide_by_mask(spot, grad, may_be_masked);
      own.absorb(x, grad, p.log);
    });
    return {own};
  }

  JK_DEVICE void write(const Batch<F, 1>& batch, const PerRow<Statistic, 1>& statistics) const {
    const auto write_both = [&](Spot<F> spot, Values grad) {
      if constexpr (!F::kIsPlain) {
        if (p.logit_grad) batch.write(p.logit_grad, 0, spot, grad);
        repeat<kLength>([&](int i) { grad[i] *= this->scale; });
      }
      batch.write(p.x_grad, 0, spot, grad);
    };
    const LogitGradient<F> gradient(statistics[0]);
    for_each_logits(batch, [&](Spot<F> spot, const Values& x, bool may_be_masked) {
      Values grad = batch.read(place.inputs[1], 0, spot);
      with_flag(p.log, [&]<bool kIsLog>() {
        if (kIsLog) hide_by_mask(spot, grad, may_be_masked);
        repeat<kLength>([&](int i) { grad[i] = gradient.template at<kIsLog>(x[i], grad[i]); });
      });
      write_both(spot, grad);
    });
    batch.for_each_hidden_spot([&](Spot<F> spot) { write_both(spot, Values{}); });
  }
};

template <template <class> class Pass, class Params>
void launch_pass(const Params& p, Shape shape, Context context, Arrays streamed) {
  with_format(streamed, {p.bias.array, p.alibi_slopes.array, p.band.scales.array},
              shape.is_aligned() && !p.has_options(),
              [&]<class F>(F) { launch_rows<Pass<F>>(p, shape, context); });
}

}  // namespace

void launch(const SoftmaxForward& p, Shape shape, Context context) {
  launch_pass<Softmax>(p, shape, context, {p.x, p.out});
}

void launch(const SoftmaxBackward& p, Shape shape, Context context) {
  launch_pass<SoftmaxGrad>(p, shape, context, {p.x, p.out_grad, p.x_grad, p.logit_grad});
}

}  // namespace jaxkern::rowwise

// Cross entropy with integer labels. The forward pass can give the gradient in the same pass.
// A class at -inf does not exist.
#include "common/rows/engine.cuh"
#include "common/rows/exponentials.cuh"
#include "loss/cross_entropy.h"

namespace jaxkern::loss {

using namespace rowwise;

namespace {

inline constexpr float kNaN = cuda::std::numeric_limits<float>::quiet_NaN();

// What the forward pass finds of a row. The first two stay apart, since their sum would lose the
// second beside a huge first.
template <class F>
struct SavedRow {
  float maximum, log_sum, class_count;

  JK_DEVICE float probability(float x) const { return exponential<F>(x - maximum - log_sum); }
};

// What both passes do with a row of logits.
template <class F>
struct LabelledRow : RowOperation<F> {
  using Params = CrossEntropy;
  using Values = typename F::Values;
  static constexpr int kLength = F::kLength;

  const Params& p;
  const Place& place;
  int label;
  float loss_grad;

  JK_DEVICE LabelledRow(const Params& p, const Place& place) : p(p), place(place) {}

  static Inputs inputs(const Params& p) { return {p.logits}; }

  JK_DEVICE void prepare(const Batch<F, 1>& batch) {
    if (batch.rows == 0) return;
    label = p.labels[batch.first_row];
    if (p.loss_grad) loss_grad = p.loss_grad[batch.first_row];
  }

  JK_DEVICE Values capped_logits(const Batch<F, 1>& batch, Spot<F> spot) const {
    Values x = batch.read(place.inputs[0], 0, spot);
    if (p.softcap != 0) {
      repeat<kLength>([&](int i) {
        const float capped = p.softcap * tanhf(x[i] * (1 / p.softcap));
        x[i] = x[i] == -kInfinity ? x[i] : capped;
      });
    }
    return x;
  }

  JK_DEVICE bool holds_label(Spot<F> spot) const { return unsigned(label) - spot.column < kLength; }

  JK_DEVICE void write_gradient(const Batch<F, 1>& batch, const SavedRow<F>& saved) const {
    // Padding may hold anything.
    if (label == p.ignore_index || loss_grad == 0) {
      return batch.for_each_spot(
          [&](Spot<F> spot) { batch.write(p.logits_grad, 0, spot, Values{}); });
    }
    const float grad = Range{0, batch.width}.contains(label) ? loss_grad : kNaN;
    const float z_slope = p.z_loss == 0 ? 0 : 2 * p.z_loss * (saved.maximum + saved.log_sum);
    const float slope = grad * (1 + z_slope);
    const float smoothed =
        p.label_smoothing == 0 ? 0 : grad * p.label_smoothing / saved.class_count;
    batch.for_each_spot([&](Spot<F> spot) {
      const Values x = capped_logits(batch, spot);
      Values grads;
      repeat<kLength>([&](int i) { grads[i] = slope * saved.probability(x[i]); });
      if (p.label_smoothing != 0) {
        repeat<kLength>([&](int i) {
          if (x[i] != -kInfinity) grads[i] -= smoothed;
        });
      }
      if (holds_label(spot)) {
        const float picked = grad * (1 - p.label_smoothing);
        repeat<kLength>([&](int i) { grads[i] -= spot.column + i == label ? picked : 0; });
      }
      if (p.softcap != 0) {
        repeat<kLength>([&](int i) {
          const float tanh = x[i] * (1 / p.softcap);
          grads[i] *= __saturatef(1 - tanh * tanh);  // 0 at -inf.
        });
      }
      batch.write(p.logits_grad, 0, spot, grads);
    });
  }
};

template <class F>
struct LossTerms {
  Exponentials<F> exponentials;
  float picked = 0;  // The label's logit.
  // For label smoothing: the sum of x - maximum over the classes that exist, and their number.
  float shifted = 0, count = 0;

  JK_DEVICE void follow_maximum_from(float earlier) {
    if (count > 0) shifted += count * (earlier - exponentials.maximum);
  }

  // Once the exponentials have absorbed the same logits.
  JK_DEVICE void add_shifted(const typename F::Values& x) {
    typename F::Values terms;
    repeat<F::kLength>([&](int i) { terms[i] = x[i] - exponentials.maximum; });
    float sum = terms.sum();
    count += F::kLength;
    // Most vectors have no -inf, and so need no test of each element.
    if (sum == -kInfinity) {
      repeat<F::kLength>([&](int i) {
        if (x[i] == -kInfinity) terms[i] = 0, --count;
      });
      sum = terms.sum();
    }
    shifted += sum;
  }

  JK_DEVICE void merge(auto lanes) {
    const float own_maximum = exponentials.maximum;
    exponentials.merge(lanes);
    follow_maximum_from(own_maximum);
    lanes.sum(picked, shifted, count);
  }
};

template <class F>
struct Loss : LabelledRow<F> {
  using Base = LabelledRow<F>;
  using Base::Base, Base::p;
  using Statistic = LossTerms<F>;
  static constexpr int kThreadBytes = 256;  // With one pass over memory, fixed costs weigh double.

  static bool writes_elements(const CrossEntropy& p) { return bool(p.logits_grad); }

  JK_DEVICE PerRow<Statistic, 1> summarize(const Batch<F, 1>& batch) const {
    Statistic own;
    batch.for_each_spot([&](Spot<F> spot) {
      auto x = this->capped_logits(batch, spot);
      spot.hide(x, -kInfinity);
      if (this->holds_label(spot)) {
        repeat<F::kLength>([&](int i) { own.picked += spot.column + i == this->label ? x[i] : 0; });
      }
      const float earlier = own.exponentials.maximum;
      own.exponentials.absorb(x);
      if (p.label_smoothing != 0) {
        own.follow_maximum_from(earlier);
        own.add_shifted(x);
      }
    });
    return {own};
  }

  static JK_DEVICE void write_row(const CrossEntropy& p, int64_t row, int width,
                                  const Statistic& all) {
    const float maximum = all.exponentials.maximum, log_sum = all.exponentials.log_sum();
    // A term of weight 0 is left out, since it may be infinite.
    float loss = log_sum;
    if (p.label_smoothing != 1) loss += (1 - p.label_smoothing) * (maximum - all.picked);
    if (p.label_smoothing != 0) loss -= p.label_smoothing * all.shifted / all.count;
    if (p.z_loss != 0) loss += p.z_loss * (maximum + log_sum) * (maximum + log_sum);
    const int label = p.labels[row];
    if (!Range{0, width}.contains(label)) loss = kNaN;
    p.loss[row] = label == p.ignore_index ? 0 : loss;
    if (p.maximum) p.maximum[row] = maximum;
    if (p.log_sum) p.log_sum[row] = log_sum;
    if (p.class_count) p.class_count[row] = all.count;
  }

  JK_DEVICE void write(const Batch<F, 1>& batch, const PerRow<Statistic, 1>& statistics) const {
    const Exponentials<F>& all = statistics[0].exponentials;
    if (p.logits_grad)
      this->write_gradient(batch, {all.maximum, all.log_sum(), statistics[0].count});
  }
};

template <class F>
struct LossGrad : LabelledRow<F> {
  using Base = LabelledRow<F>;
  using Base::Base, Base::p;
  using Statistic = Nothing;
  static constexpr int kBlocksOfMaxThreads = 3;  // Else the options' registers cost occupancy.

  SavedRow<F> saved;

  JK_DEVICE void prepare(const Batch<F, 1>& batch) {
    Base::prepare(batch);
    if (batch.rows == 0) return;
    const int64_t row = batch.first_row;
    saved = {p.maximum[row], p.log_sum[row], p.class_count ? p.class_count[row] : batch.width};
  }

  JK_DEVICE PerRow<Nothing, 1> summarize(const Batch<F, 1>&) const { return {}; }

  JK_DEVICE void write(const Batch<F, 1>& batch, PerRow<Nothing, 1>) const {
    this->write_gradient(batch, saved);
  }
};

}  // namespace

void launch_forward(const CrossEntropy& p, Shape shape, Context context) {
  with_float_format({p.logits, p.logits_grad},
                    [&]<class F>(F) { launch_rows<Loss<F>>(p, shape, context); });
}

void launch_backward(const CrossEntropy& p, Shape shape, Context context) {
  with_float_format({p.logits, p.logits_grad},
                    [&]<class F>(F) { launch_rows<LossGrad<F>>(p, shape, context); });
}

}  // namespace jaxkern::loss

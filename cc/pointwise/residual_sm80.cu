#include "pointwise/sweep.cuh"

namespace jaxkern::pointwise {
namespace {

struct AddBias {
  static constexpr Signature kSignature = {.inputs = 3, .weights = 2, .resident_blocks = 3};
  float share, attention_share;

  JK_DEVICE void operator()(auto each) const {
    each([&](float hidden, float residual, float attention, float attention_bias, float bias) {
      const float whole = fmaf(attention, attention_share, hidden);
      return std::array{fmaf(residual + (attention_bias + bias), share, whole)};
    });
  }
};

// Of each array's two weights, the absent one reads as zero.
struct Mix {
  static constexpr Signature kSignature = {
      .inputs = 2, .per_token = 2, .weights = 2, .resident_blocks = 3};

  JK_DEVICE void operator()(auto each) const {
    each([](float a, float b, float a_token, float b_token, float a_feature, float b_feature) {
      return std::array{a * (a_token + a_feature) + b * (b_token + b_feature)};
    });
  }
};

}  // namespace

void launch_forward(const ResidualAddBias& operands, Rows out, cudaStream_t stream) {
  const float share = 1.0 / operands.shards;
  launch_sweep<AddBias>({{share, operands.divides_attention ? share : 1},
                         {operands.hidden, operands.residual, operands.attention},
                         {operands.attention_bias, operands.bias},
                         {out}},
                        operands.shape, stream);
}

void launch_forward(const ResidualMix& operands, Rows out, cudaStream_t stream) {
  const auto& [shape, a, b] = operands;
  launch_sweep<Mix>({{},
                     {a.x, b.x, Rows{a.per_token, 1}, Rows{b.per_token, 1}},
                     {a.per_feature, b.per_feature},
                     {out}},
                    shape, stream);
}

}  // namespace jaxkern::pointwise

#include "common/activation.cuh"
#include "pointwise/sweep.cuh"

namespace jaxkern::pointwise {
namespace {

struct BiasForward {
  static constexpr Signature kSignature = {.inputs = 1, .weights = 1, .resident_blocks = 4};
  Activation activation;

  JK_DEVICE void operator()(auto each) const {
    with_activation(activation, [&]<class F>() {
      each([](float x, float bias) { return std::array{F::value(x + bias)}; });
    });
  }
};

struct BiasBackward {
  static constexpr Signature kSignature = {
      .inputs = 2, .weights = 1, .sums_results = true, .resident_blocks = 3};
  Activation activation;

  JK_DEVICE void operator()(auto each) const {
    with_activation(activation, [&]<class F>() {
      each([](float x, float out_grad, float bias) {
        return std::array{F::gradient(x + bias, out_grad)};
      });
    });
  }
};

// Most gates have no bias, and spare its registers. Adding -0 compiles to nothing.
template <bool kHasBias>
struct GatedForward {
  static constexpr Signature kSignature = {
      .inputs = 2, .weights = kHasBias ? 2 : 0, .resident_blocks = kHasBias ? 3 : 4};
  Activation activation;

  JK_DEVICE void operator()(auto each) const {
    with_gate(activation, [&]<class G>() {
      each([](float gate, float up, float gate_bias = -0.f, float up_bias = -0.f) {
        return std::array{G::value(gate + gate_bias, up + up_bias)};
      });
    });
  }
};

template <bool kHasBias>
struct GatedBackward {
  static constexpr Signature kSignature = {.inputs = 3,
                                           .weights = kHasBias ? 2 : 0,
                                           .results = 2,
                                           .sums_results = kHasBias,
                                           .resident_blocks = kHasBias ? 2 : 3};
  Activation activation;

  JK_DEVICE void operator()(auto each) const {
    with_gate(activation, [&]<class G>() {
      each([](float gate, float up, float out_grad, float gate_bias = -0.f, float up_bias = -0.f) {
        const GateGradients grads = G::gradients(gate + gate_bias, up + up_bias, out_grad);
        return std::array{grads.gate, grads.up};
      });
    });
  }
};

}  // namespace

void launch_forward(const BiasActivation& operands, Rows out, cudaStream_t stream) {
  const auto& [shape, activation, x, bias] = operands;
  launch_sweep<BiasForward>({{activation}, {x}, {bias}, {out}}, shape, stream);
}

void launch_backward(const BiasActivation& operands, Rows out_grad, Rows x_grad, Sums bias_grad,
                     cudaStream_t stream) {
  const auto& [shape, activation, x, bias] = operands;
  launch_sweep<BiasBackward>({{activation}, {x, out_grad}, {bias}, {x_grad}, bias_grad}, shape,
                             stream);
}

void launch_forward(const GatedActivation& operands, Rows out, cudaStream_t stream) {
  const auto& [shape, activation, x, bias] = operands;
  if (bias.gate.rows.array) {
    launch_sweep<GatedForward<true>>({{activation}, {x.gate, x.up}, {bias.gate, bias.up}, {out}},
                                     shape, stream);
  } else {
    launch_sweep<GatedForward<false>>({{activation}, {x.gate, x.up}, {}, {out}}, shape, stream);
  }
}

void launch_backward(const GatedActivation& operands, Rows out_grad, GateAndUp<Rows> x_grad,
                     Sums bias_grad, cudaStream_t stream) {
  const auto& [shape, activation, x, bias] = operands;
  const std::array inputs = {x.gate, x.up, out_grad};
  const std::array results = {x_grad.gate, x_grad.up};
  if (bias.gate.rows.array || bias_grad.totals) {
    launch_sweep<GatedBackward<true>>(
        {{activation}, inputs, {bias.gate, bias.up}, results, bias_grad}, shape, stream);
  } else {
    launch_sweep<GatedBackward<false>>({{activation}, inputs, {}, results}, shape, stream);
  }
}

}  // namespace jaxkern::pointwise

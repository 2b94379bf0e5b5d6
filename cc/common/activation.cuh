// The activation functions in float32. Each keeps its relative accuracy far into the negative
// tail, takes its limit at the infinities, and passes a NaN on.
#pragma once

#include "common/activation.h"
#include "common/vector.cuh"

namespace jaxkern {

// Beyond this, every smooth activation equals ReLU.
inline constexpr float kSaturated = 1024;

// A cumulative distribution function and its derivative, at one point.
struct Distribution {
  float below, density;
};

// The logistic function of z, given z * log2(e). Saturating turns infinity times zero into zero.
JK_DEVICE Distribution logistic(float scaled) {
  const float odds_against = fast_exp2(-scaled), below = fast_reciprocal(1 + odds_against);
  return {below, __saturatef(odds_against * below) * below};
}

struct Logistic {
  static JK_DEVICE Distribution at(float x) { return logistic(x * kLog2E); }
};

struct SteepLogistic {
  static JK_DEVICE Distribution at(float x) {
    constexpr float kSlope = 1.702f;
    const Distribution unit = logistic(x * (kSlope * kLog2E));
    return {unit.below, unit.density * kSlope};
  }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel where tanh nears -1.
struct TanhNormal {
  static JK_DEVICE Distribution at(float x) {
    constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;  // sqrt(8 / pi)
    constexpr double kToBase2 = 1.4426950408889634;
    const float square = x * x;
    const Distribution outer =
        logistic(x * fmaf(square, float(kCubic * kToBase2), float(kLinear * kToBase2)));
    const float inner_slope =
        fmaf(fminf(square, kSaturated * kSaturated), float(3 * kCubic), float(kLinear));
    return {outer.below, outer.density * inner_slope};
  }
};

// The tail is exp(-x^2 / 2) times a polynomial in t = 1 / (1 + 11 |x| / 32), a minimax fit with a
// relative error of 3e-8. The density shares the exponential.
struct Normal {
  static JK_DEVICE Distribution at(float x) {
    constexpr float kK[] = {-0.0275842547f, 0.142813399f,   -0.269698858f,
                            0.188762754f,   -0.0379201882f, 0.112112157f,
                            0.116868503f,   0.137525946f,   0.13712053f};
    const float t = fast_reciprocal(fmaf(fabsf(x), 11.f / 32, 1));
    float polynomial = kK[0];
#pragma unroll
    for (int i = 1; i < 9; ++i) polynomial = fmaf(polynomial, t, kK[i]);
    const float bell = fast_exp2(x * x * (-kLog2E / 2)), tail = polynomial * t * bell;
    return {x < 0 ? tail : 1 - tail, bell * 0.3989422804f};  // 1 / sqrt(2 pi)
  }
};

// Each activation has `value(x)`, and `gradient(x, out_grad)` with respect to x.
struct Identity {
  static JK_DEVICE float value(float x) { return x; }
  static JK_DEVICE float gradient(float, float out_grad) { return out_grad; }
};

struct Relu {
  static JK_DEVICE float value(float x) { return x < 0 ? 0 : x; }
  static JK_DEVICE float gradient(float x, float out_grad) { return x > 0 ? out_grad : 0; }
};

struct SquaredRelu {
  static JK_DEVICE float value(float x) { return x < 0 ? 0 : x * x; }
  static JK_DEVICE float gradient(float x, float out_grad) { return x <= 0 ? 0 : 2 * x * out_grad; }
};

struct Sigmoid {
  static JK_DEVICE float value(float x) { return Logistic::at(x).below; }
  static JK_DEVICE float gradient(float x, float out_grad) {
    // From the side where the density does not cancel.
    const float tail = Logistic::at(-fabsf(x)).below;
    return out_grad * fmaf(-tail, tail, tail);
  }
};

// x times the probability that a draw from `Law` lies below x. The bounds keep an infinity from
// meeting a zero. They drop a NaN, but the probability still has it.
template <class Law>
struct SelfGated {
  static JK_DEVICE float value(float x) { return fmaxf(x, -kSaturated) * Law::at(x).below; }
  static JK_DEVICE float gradient(float x, float out_grad) {
    const Distribution law = Law::at(x);
    return out_grad * fmaf(fminf(fmaxf(x, -kSaturated), kSaturated), law.density, law.below);
  }
};

// Calls run<Function>() for the type above that `activation` stands for.
template <class Run>
JK_DEVICE void with_activation(Activation activation, Run run) {
  if (activation == Activation::kIdentity) return run.template operator()<Identity>();
  if (activation == Activation::kRelu) return run.template operator()<Relu>();
  if (activation == Activation::kGelu) return run.template operator()<SelfGated<Normal>>();
  if (activation == Activation::kGeluTanh) return run.template operator()<SelfGated<TanhNormal>>();
  if (activation == Activation::kSilu) return run.template operator()<SelfGated<Logistic>>();
  if (activation == Activation::kSigmoid) return run.template operator()<Sigmoid>();
  if (activation == Activation::kRelu2) return run.template operator()<SquaredRelu>();
  return run.template operator()<SelfGated<SteepLogistic>>();
}

// Each gate has `value(gate, up)`, and `gradients(gate, up, out_grad)` with respect to both.
struct GateGradients {
  float gate, up;
};

template <class Function>
struct Gate {
  static JK_DEVICE float value(float gate, float up) { return Function::value(gate) * up; }
  static JK_DEVICE GateGradients gradients(float gate, float up, float out_grad) {
    return {Function::gradient(gate, out_grad * up), out_grad * Function::value(gate)};
  }
};

// gpt-oss's. A value at a limit keeps its gradient, and the comparisons pass a NaN on.
struct ClampedSwiglu {
  using Inner = Gate<SelfGated<SteepLogistic>>;
  static constexpr float kLimit = 7;

  static JK_DEVICE float capped(float gate) { return gate > kLimit ? kLimit : gate; }
  static JK_DEVICE float shifted(float up) { return (up < -kLimit ? -kLimit : capped(up)) + 1; }

  static JK_DEVICE float value(float gate, float up) {
    return Inner::value(capped(gate), shifted(up));
  }
  static JK_DEVICE GateGradients gradients(float gate, float up, float out_grad) {
    const GateGradients inner = Inner::gradients(capped(gate), shifted(up), out_grad);
    return {gate > kLimit ? 0 : inner.gate, fabsf(up) > kLimit ? 0 : inner.up};
  }
};

template <class Run>
JK_DEVICE void with_gate(Activation activation, Run run) {
  if (activation == Activation::kClampedSwiglu) return run.template operator()<ClampedSwiglu>();
  with_activation(activation, [&]<class Function>() { run.template operator()<Gate<Function>>(); });
}

}  // namespace jaxkern

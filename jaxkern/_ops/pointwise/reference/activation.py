"""The activation functions, after a bias or as a gate, in plain JAX.

    bias_activation      x, out [..., W]       bias [..., W]
    gated_activation     gate, up, out [..., W]
    or, packed           packed [..., 2, W]    bias [..., 2, W]    out [..., W]

A bias has size 1 on any leading axis.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, wide_dtype

Activation = Callable[[jax.Array], jax.Array]
Gate = Callable[[jax.Array, jax.Array], jax.Array]

# Beyond this, every smooth activation equals ReLU, in float64 too.
_SATURATED = 1024
_LIMIT = 7


def _relu(x: jax.Array) -> jax.Array:
    # The second term passes a NaN on, which has the gradient 0 like the origin.
    return jnp.where(x > 0, x, jax.lax.stop_gradient(jnp.maximum(x, 0)))


def _self_gated(probability: Activation) -> Activation:
    """`x * probability(x)`, with its limit where an infinity would meet a zero."""

    def activation(x: jax.Array) -> jax.Array:
        saturated = abs(x) > _SATURATED
        inner = jnp.where(saturated, 0, x)
        return jnp.where(saturated, _relu(x), inner * probability(inner))

    return activation


def _normal(x: jax.Array) -> jax.Array:
    return jax.lax.erfc(x * -math.sqrt(0.5)) / 2


def _tanh_normal(x: jax.Array) -> jax.Array:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where tanh nears -1.
    return jax.nn.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def _sigmoid(x: jax.Array) -> jax.Array:
    # From the side where the derivative does not cancel.
    tail = jax.nn.sigmoid(jnp.where(x > 0, -x, x))
    return jnp.where(x > 0, 1 - tail, tail)


ACTIVATIONS: dict[str, Activation] = {
    "identity": lambda x: x,
    "relu": _relu,
    "gelu": _self_gated(_normal),
    "gelu_tanh": _self_gated(_tanh_normal),
    "silu": _self_gated(jax.nn.sigmoid),
    "sigmoid": _sigmoid,
    "quick_gelu": _self_gated(lambda x: jax.nn.sigmoid(1.702 * x)),
    "relu2": lambda x: jnp.square(jnp.where(x <= 0, 0, x)),
}
"""For float32 or wider."""


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """gpt-oss's. A value at a limit keeps its whole gradient, as in PyTorch."""
    gate = jnp.where(gate > _LIMIT, _LIMIT, gate)
    up = jnp.where(up > _LIMIT, _LIMIT, jnp.where(up < -_LIMIT, -_LIMIT, up))
    return ACTIVATIONS["quick_gelu"](gate) * (up + 1)


def _gating(activation: Activation) -> Gate:
    return lambda gate, up: activation(gate) * up


GATES: dict[str, Gate] = {name: _gating(x) for name, x in ACTIVATIONS.items()}
"""Of the gate and up. A name's place here is its code in the custom calls, so add at the end."""
GATES["clamped_swiglu"] = _clamped_swiglu


@dataclasses.dataclass(frozen=True)
class Options:
    activation: str
    gate_first: bool | None = None
    """Only for a packed array."""


def _with_bias(operands: Arrays, name: str) -> jax.Array:
    x = operands[name].astype(wide_dtype(*operands.values()))
    return x + operands["bias"] if "bias" in operands else x


def bias_forward(operands: Arrays, options: Options) -> Arrays:
    return {"out": ACTIVATIONS[options.activation](_with_bias(operands, "x"))}


def bias_backward(operands: Arrays, options: Options) -> Arrays:
    """The gradients. That of the bias holds each row's share."""
    out, pull_back = jax.vjp(ACTIVATIONS[options.activation], _with_bias(operands, "x"))
    (x_grad,) = pull_back(operands["out_grad"].astype(out.dtype))
    return {"x_grad": x_grad, "bias_grad": x_grad}


def _gate_and_up(operands: Arrays, options: Options) -> tuple[jax.Array, jax.Array]:
    if "packed" not in operands:
        return _with_bias(operands, "gate"), _with_bias(operands, "up")
    first, second = jnp.unstack(_with_bias(operands, "packed"), axis=-2)
    return (first, second) if options.gate_first else (second, first)


def gated_forward(operands: Arrays, options: Options) -> Arrays:
    return {"out": GATES[options.activation](*_gate_and_up(operands, options))}


def gated_backward(operands: Arrays, options: Options) -> Arrays:
    out, pull_back = jax.vjp(GATES[options.activation], *_gate_and_up(operands, options))
    gate_grad, up_grad = pull_back(operands["out_grad"].astype(out.dtype))
    if "packed" not in operands:
        return {"gate_grad": gate_grad, "up_grad": up_grad}
    grad = jnp.stack((gate_grad, up_grad) if options.gate_first else (up_grad, gate_grad), -2)
    return {"packed_grad": grad, "bias_grad": grad}

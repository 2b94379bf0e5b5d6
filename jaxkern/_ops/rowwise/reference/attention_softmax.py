"""The softmax of attention scores in plain JAX.

    x, out [..., H, T, S]
    bias, mask [..., H, T, S]     alibi_slopes [..., H]     scale, query_offset [...]

Those in the last line are optional, and may have size 1 on any axis.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern import _numerics
from jaxkern._numerics import Arrays
from jaxkern._ops.common import positions
from jaxkern._ops.rowwise.reference import softmax


@dataclasses.dataclass(frozen=True)
class Options:
    """The Python values of a call. `scale` and `query_offset` are None when they are operands."""

    scale: float | None
    query_offset: int | None
    left: int | None
    """The sliding window: how many keys before its own position a query sees, or None for all."""
    right: int | None


def forward(operands: Arrays, options: Options) -> Arrays:
    return {"out": softmax.probabilities(_logits(operands, options), -1)}


def backward(operands: Arrays, options: Options) -> Arrays:
    logit_grad = softmax.logit_grad(_logits(operands, options), operands["out_grad"], -1)
    return {"x_grad": logit_grad * _scale(operands, options), "logit_grad": logit_grad}


def bias_grad(arrays: Arrays, options: Options) -> jax.Array:
    return arrays["logit_grad"]


def scale_grad(arrays: Arrays, options: Options) -> jax.Array:
    x = jnp.where(arrays["logit_grad"] == 0, 0, arrays["x"]).astype(arrays["logit_grad"].dtype)
    return (arrays["logit_grad"] * x).sum((-3, -2, -1))


def alibi_slopes_grad(arrays: Arrays, options: Options) -> jax.Array:
    logit_grad = arrays["logit_grad"]
    distance = positions.distance(logit_grad, _offset(arrays, options))
    return -(logit_grad * distance).sum((-2, -1))


def _logits(operands: Arrays, options: Options) -> jax.Array:
    """After score modification, in float32 or wider, and `-inf` where masked."""
    x = operands["x"].astype(_numerics.wide_dtype(operands["x"]))
    offset = _offset(operands, options)
    visible = ~jnp.isneginf(x) & operands.get("mask", True)
    visible &= positions.in_band(x, offset, options.left, options.right)
    if "bias" in operands:
        visible &= ~jnp.isneginf(operands["bias"].astype(x.dtype))

    # Clearing masked scores first keeps a NaN among them out of the scale's gradient.
    logits = jnp.where(visible, x, 0) * _scale(operands, options)
    if "bias" in operands:
        logits += operands["bias"].astype(x.dtype)
    if "alibi_slopes" in operands:
        logits -= operands["alibi_slopes"][..., None, None] * positions.distance(x, offset)
    return jnp.where(visible, logits, -jnp.inf)


def _scale(operands: Arrays, options: Options) -> jax.Array | float:
    return operands["scale"][..., None, None, None] if options.scale is None else options.scale


def _offset(operands: Arrays, options: Options) -> jax.Array | int:
    return operands["query_offset"] if options.query_offset is None else options.query_offset

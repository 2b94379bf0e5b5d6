"""Softmax and log-softmax in plain JAX.

`x` is `[..., W]` with `axis=-1`, or `[..., W, inner]` with `axis=-2`. `mask` may have size 1 on any
axis.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _numerics
from jaxkern._numerics import Arrays


@dataclasses.dataclass(frozen=True)
class Options:
    axis: int
    log: bool
    dtype: np.dtype
    """The result's."""


def forward(operands: Arrays, options: Options) -> Arrays:
    x, axis = _logits(operands), options.axis
    if not options.log:
        return {"out": probabilities(x, axis)}
    visible, out = _log_probabilities(x, axis, operands)
    return {"out": jnp.where(visible, out, -jnp.inf)}


def backward(operands: Arrays, options: Options) -> Arrays:
    x, axis = _logits(operands), options.axis
    if not options.log:
        return {"x_grad": logit_grad(x, operands["out_grad"], axis)}
    visible, out = _log_probabilities(x, axis, operands)
    out_grad = jnp.where(visible, operands["out_grad"].astype(x.dtype), 0)
    x_grad = out_grad - jnp.exp(out) * out_grad.sum(axis, keepdims=True)
    return {"x_grad": jnp.where(visible, x_grad, 0)}


def probabilities(x: jax.Array, axis: int) -> jax.Array:
    """The softmax of wide logits. An entry of `-inf` gives 0 and ignores its cotangent."""
    maximum, log_sum = _numerics.log_sum_exp(x, axis)
    exps = jnp.exp(_numerics.distance(x, maximum))
    row_sum = jnp.where(jnp.isneginf(log_sum), 1, exps.sum(axis, keepdims=True))
    return jnp.where(jnp.isneginf(x), 0, exps / row_sum)


def logit_grad(x: jax.Array, out_grad: jax.Array, axis: int) -> jax.Array:
    """Starts from the logits, since the rounding of the result would add to the error."""
    out, masked = probabilities(x, axis), jnp.isneginf(x)
    # A masked entry's cotangent may be infinite, as that of p * log(p) is.
    out_grad = jnp.where(masked, 0, out_grad.astype(x.dtype))
    return jnp.where(masked, 0, out * (out_grad - (out * out_grad).sum(axis, keepdims=True)))


def _logits(operands: Arrays) -> jax.Array:
    x = operands["x"].astype(_numerics.wide_dtype(operands["x"]))
    return jnp.where(operands["mask"], x, -jnp.inf) if "mask" in operands else x


def _log_probabilities(x: jax.Array, axis: int, operands: Arrays) -> tuple[jax.Array, jax.Array]:
    """Which entries are neither masked nor in an empty row, and the log-softmax, free of NaN."""
    maximum, log_sum = _numerics.log_sum_exp(x, axis)
    empty = jnp.isneginf(log_sum)
    return ~empty & operands.get("mask", True), _numerics.distance(x, maximum) - jnp.where(
        empty, 0, log_sum
    )

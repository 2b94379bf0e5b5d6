"""Softmax and log-softmax in plain JAX.

`x` is `[..., W]` with `axis=-1`, or `[..., W, inner]` with `axis=-2`. `mask` may have size 1 on any
axis. `maximum` and `log_sum` lack the axis of size `W`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.reference import rows
from jaxkern.reference.rows import Arrays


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
    maximum, log_sum = rows.log_sum_exp(x, axis)
    visible, out = _log_probabilities(x, maximum, log_sum, operands)
    return {
        "out": jnp.where(visible, out, -jnp.inf),
        "maximum": maximum.squeeze(axis),
        "log_sum": log_sum.squeeze(axis),
    }


def backward(operands: Arrays, options: Options) -> Arrays:
    axis = options.axis
    if not options.log:
        return {"x_grad": logit_grad(operands["out"], operands["out_grad"], axis)}
    x = _logits(operands)
    maximum, log_sum = (jnp.expand_dims(operands[name], axis) for name in ("maximum", "log_sum"))
    visible, out = _log_probabilities(x, maximum, log_sum, operands)
    out_grad = jnp.where(visible, operands["out_grad"].astype(x.dtype), 0)
    x_grad = out_grad - jnp.exp(out) * out_grad.sum(axis, keepdims=True)
    return {"x_grad": jnp.where(visible, x_grad, 0)}


def probabilities(x: jax.Array, axis: int) -> jax.Array:
    """The softmax of wide logits. An entry of `-inf` gives 0 and ignores its cotangent."""
    maximum, log_sum = rows.log_sum_exp(x, axis)
    terms = jnp.exp(x - maximum)
    total = jnp.where(jnp.isneginf(log_sum), 1, terms.sum(axis, keepdims=True))
    return jnp.where(jnp.isneginf(x), 0, terms / total)


def logit_grad(out: jax.Array, out_grad: jax.Array, axis: int) -> jax.Array:
    out = out.astype(rows.wide_dtype(out))
    # A hidden entry's cotangent may be infinite, as that of p * log(p) is.
    out_grad = jnp.where(out == 0, 0, out_grad.astype(out.dtype))
    return out * (out_grad - (out * out_grad).sum(axis, keepdims=True))


def _logits(operands: Arrays) -> jax.Array:
    x = operands["x"].astype(rows.wide_dtype(operands["x"]))
    return jnp.where(operands["mask"], x, -jnp.inf) if "mask" in operands else x


def _log_probabilities(
    x: jax.Array, maximum: jax.Array, log_sum: jax.Array, operands: Arrays
) -> tuple[jax.Array, jax.Array]:
    """Which entries are neither masked nor in an empty row, and the log-softmax, free of NaN."""
    empty = jnp.isneginf(log_sum)
    return ~empty & operands.get("mask", True), x - maximum - jnp.where(empty, 0, log_sum)

"""Combining two partial results of attention by their LSE, in plain JAX.

out_a, out_b [..., E]     residual_a, residual_b [...]
"""

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, wide_dtype


def forward(operands: Arrays, options: None) -> Arrays:
    weight_a, weight_b, lse = _weights(operands)
    out = weight_a[..., None] * _out(operands, "a") + weight_b[..., None] * _out(operands, "b")
    return {"out": out, "residual": lse}


def backward(operands: Arrays, options: None) -> Arrays:
    weight_a, weight_b, _ = _weights(operands)
    out_grad, lse_grad = operands["out_grad"], operands.get("residual_grad", 0)
    # The gradient of moving weight from b to a.
    shift_grad = (out_grad * (_out(operands, "a") - _out(operands, "b"))).sum(-1)
    sides = {"a": (weight_a, weight_b * shift_grad), "b": (weight_b, -weight_a * shift_grad)}
    grads = {}
    for side, (weight, gain) in sides.items():
        empty = _is_empty(operands, side)
        grads[f"out_{side}_grad"] = jnp.where(empty[..., None], 0, weight[..., None] * out_grad)
        grads[f"residual_{side}_grad"] = jnp.where(empty, 0, weight * (lse_grad + gain))
    return grads


def _is_empty(operands: Arrays, side: str) -> jax.Array:
    return jnp.isneginf(operands[f"residual_{side}"])


def _out(operands: Arrays, side: str) -> jax.Array:
    """Cleared where the side is empty, since a NaN would survive a weight of zero."""
    out = operands[f"out_{side}"].astype(wide_dtype(*operands.values()))
    return jnp.where(_is_empty(operands, side)[..., None], 0, out)


def _weights(operands: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each side's part of the softmax denominator, and the combined LSE."""
    # This changes no value, but keeps every cotangent from an empty side.
    a, b = (jnp.where(_is_empty(operands, x), -jnp.inf, operands[f"residual_{x}"]) for x in "ab")
    empty = jnp.isneginf(a) & jnp.isneginf(b)
    row_max = jax.lax.stop_gradient(jnp.where(empty, 0, jnp.maximum(a, b)))
    exp_a, exp_b = jnp.exp(a - row_max), jnp.exp(b - row_max)
    row_sum = jnp.where(empty, 1, exp_a + exp_b)
    return exp_a / row_sum, exp_b / row_sum, jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))

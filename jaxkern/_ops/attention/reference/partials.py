"""Adds up attention's results over parts of the keys, with what their rounding lost.

An LSE's rounding error, `residual_low`, is the whole sum beside huge scores.
"""

import functools

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays
from jaxkern._ops.attention.reference import attention, merge


def widen(part: Arrays) -> Arrays:
    """One part as a total."""
    terms = (part[x].astype(part["residual"].dtype) for x in ("out", "out_low") if x in part)
    out = functools.reduce(jnp.add, terms)
    return {"out": out, "residual": part["residual"], "residual_low": part["residual_low"]}


def combine(total: Arrays, part: Arrays) -> Arrays:
    """XLA fuses this with widening the block's output, which `merge_attention` would copy."""
    row_max = jax.lax.stop_gradient(jnp.maximum(total["residual"], part["residual"]))
    row_max = jnp.where(jnp.isneginf(row_max), 0, row_max)
    sides = {}
    for name, side in (("a", total), ("b", widen(part))):
        sides[f"out_{name}"] = side["out"]
        sides[f"residual_{name}"] = (side["residual"] - row_max) + side["residual_low"]
    merged = merge.forward(sides, None)
    lse, low = attention.add_keeping_error(row_max, merged["residual"])
    return merged | {"residual": lse, "residual_low": jnp.where(jnp.isinf(lse), 0, low)}

"""The custom calls around the experts' GEMMs, in plain JAX. `cc/moe/moe.h` describes them."""

import functools

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, wide_dtype


def sort(operands: Arrays, count: int) -> Arrays:
    entries, tokens, choices = operands["experts"].shape
    experts = operands["experts"].reshape(entries, tokens * choices)
    experts = jnp.where(experts < 0, count, experts)
    first = jnp.arange(entries, dtype=jnp.int32)[:, None] * (tokens * choices)
    order = (first + jnp.argsort(experts, stable=True)).ravel()
    sizes = jax.vmap(functools.partial(jnp.bincount, length=count))(experts)
    return {"sizes": sizes, "order": order, "tokens": order // max(choices, 1)}


def combine(operands: Arrays, options: None) -> Arrays:
    rows = jnp.where(operands["experts"][..., None] < 0, 0, operands["rows"])
    rows = rows.astype(wide_dtype(rows))
    return {
        "out": (rows * operands["weights"][..., None] if "weights" in operands else rows).sum(1)
    }

"""A ring's attention sinks, which join the softmax once the blocks have been combined.

The kernels never see them. `residual` here is the LSE of the keys alone, from which the keys'
share follows accurately however little a sink leaves them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays
from jaxkern._ops.attention.reference import partials
from jaxkern._ops.attention.reference.attention import add_keeping_error


class Denominator(NamedTuple):
    """Of a softmax over keys and a sink. Each array is `[..., T, H]`."""

    key_share: jax.Array
    sink_share: jax.Array
    lse: jax.Array
    lse_low: jax.Array


def denominator(results: Arrays, sinks: jax.Array) -> Denominator:
    # This changes no value, but keeps every cotangent from a query that sees no key.
    of_keys = jnp.where(jnp.isneginf(results["residual"]), -jnp.inf, results["residual"])
    sinks = sinks[..., None, :]
    row_max = jax.lax.stop_gradient(jnp.maximum(of_keys, sinks))
    is_empty = jnp.isneginf(row_max)
    row_max = jnp.where(is_empty, 0, row_max)
    keys, sink = jnp.exp((of_keys - row_max) + results["residual_low"]), jnp.exp(sinks - row_max)
    row_sum = jnp.where(is_empty, 1, keys + sink)
    lse, lse_low = add_keeping_error(row_max, jnp.log(row_sum))
    return Denominator(keys / row_sum, sink / row_sum, jnp.where(is_empty, -jnp.inf, lse), lse_low)


def backward(arrays: Arrays, sinks: jax.Array) -> tuple[jax.Array, Arrays]:
    """From the results and their cotangents: the sinks' gradient, and what the blocks then need.

    That is the whole LSE, and in `given_sums` what each query's score gradients sum to.
    """
    key_share, sink_share, lse, lse_low = denominator(arrays, sinks)
    is_blind = jnp.isneginf(arrays["residual"])
    delta = (partials.widen(arrays)["out"] * arrays["out_grad"].astype(lse.dtype)).sum(-1)
    delta = jnp.where(is_blind, 0, delta)
    lse_grad = jnp.where(jnp.isneginf(lse), 0, arrays["residual_grad"])
    return (sink_share * (lse_grad - delta)).sum(-2), {
        # The blocks know a query that sees no key by this, and keep a hidden NaN from it.
        "residual": jnp.where(is_blind, -jnp.inf, lse),
        "residual_low": lse_low,
        "given_sums": sink_share * delta + key_share * lse_grad,
    }

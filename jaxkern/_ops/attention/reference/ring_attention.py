"""One block of a ring's backward pass in plain JAX.

The operands are those of `attention`, where `out` and the LSE cover more keys than these, and:

    given_keys [..., T, K, D]     given_sums [..., T, H], in one block alone
"""

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays
from jaxkern._ops.attention.reference import attention


def backward(operands: Arrays, options: attention.Options) -> Arrays:
    """These keys' part of the gradients, with each query's taken about its given key.

    Over one block a query's score gradients have a large sum, and an offset that the keys share
    cancels only between blocks, after their rounding. So each block leaves out its sum times
    that key, and one adds what all the sums should come to.
    """
    share = _share(operands, options)
    lse_grad = jnp.where(jnp.isneginf(operands["residual"]), 0, operands["residual_grad"])
    cotangents = {
        "out_grad": operands["out_grad"] * share[..., None],
        "residual_grad": jnp.where(share == 0, 0, lse_grad) * share,
    }
    block = attention.score_grads(operands | cotangents, options)
    grads = block.to_inputs(block.of_scores) | {"value_grad": block.of_values}

    excess = block.of_scores.sum(-1).mT
    if "given_sums" in operands:
        excess -= jnp.where(jnp.isneginf(operands["residual"]), 0, operands["given_sums"])

    query, typical = operands["query"], operands["given_keys"].astype(excess.dtype)
    typical = jnp.repeat(typical, query.shape[-2] // max(typical.shape[-2], 1), -2)
    dot = (query * typical).sum(-1)
    scale = operands["scale"][..., None, None] if options.scale is None else options.scale
    if options.softcap is not None:
        excess *= 1 - jnp.tanh(scale * dot / options.softcap) ** 2
    grads["query_grad"] -= (scale * excess)[..., None] * typical
    if options.scale is None:
        grads["scale_grad"] -= jnp.where(excess == 0, 0, excess * dot)
    return grads


def _share(operands: Arrays, options: attention.Options) -> jax.Array:
    """These keys' share of each query's weight: attention's reference normalizes over them."""
    own = attention.forward(operands, options)
    is_empty = jnp.isneginf(own["residual"])
    high = jnp.where(is_empty, 0, own["residual"]) - jnp.where(is_empty, 0, operands["residual"])
    log_share = high + (own["residual_low"] - operands["residual_low"])
    return jnp.where(is_empty, 0, jnp.exp(jnp.where(log_share > 0, 0, log_share)))


def typical_keys(operands: Arrays) -> jax.Array:
    """For each query, each feature's median of medians over nine keys of its segment up to it."""
    key, queries = jax.lax.stop_gradient(operands["key"]), operands["query"].shape[-3]
    # Queries past this shard's keys start again from its first.
    laps = -(-queries // max(key.shape[-3], 1))

    def behind(array: jax.Array, axis: int, distance: int, filler: float) -> jax.Array:
        array = jnp.concatenate([array] * max(laps, 1), axis)
        padding = [(0, 0, 0)] * array.ndim
        padding[axis] = (distance, queries - array.shape[axis] - distance, 0)
        return jax.lax.pad(array, jnp.asarray(filler, array.dtype), padding)

    def neighbour(distance: int) -> jax.Array:
        keys = behind(key, -3, distance, jnp.nan)
        counts = jnp.isfinite(keys)
        if "key_segments" in operands:
            same = behind(operands["key_segments"], -1, distance, 0) == operands["query_segments"]
            counts &= same[..., None, None]
        return jnp.where(counts, keys, jnp.nan)

    def median(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        return jnp.fmax(jnp.fmin(a, b), jnp.fmin(jnp.fmax(a, b), c))  # These pass over NaN.

    thirds = (median(*(neighbour(first + 3 * i) for i in range(3))) for first in range(3))
    return jnp.nan_to_num(median(*thirds))

"""One block of a ring's backward pass in plain JAX.

The operands are those of `attention`, where `out` and `residual` cover more keys than these. The
first block of a ring finds `typical_key` `[..., K, D]`, and the others have it as
`given_typical_key`.
"""

import jax
import jax.numpy as jnp

from jaxkern.reference import attention
from jaxkern.reference.rows import Arrays


def backward(operands: Arrays, options: attention.Options) -> Arrays:
    """These keys' part of the gradients, with the query's taken about the typical key.

    Over one block a query's score gradients have a large sum, and an offset that the keys share
    cancels only between blocks, after their rounding. So each block leaves out its sum times the
    typical key, and the first adds what all the sums should come to.
    """
    share = _share(operands, options)
    residual_grad = jnp.where(jnp.isneginf(operands["residual"]), 0, operands["residual_grad"])
    cotangents = {
        "out_grad": operands["out_grad"] * share[..., None],
        "residual_grad": jnp.where(share == 0, 0, residual_grad) * share,
    }
    block = attention.score_grads(operands | cotangents, options)
    grads = block.to_inputs(block.of_scores) | {"value_grad": block.of_values}

    excess = block.of_scores.sum(-1).mT
    if "given_typical_key" in operands:
        typical = operands["given_typical_key"]
    else:
        typical = grads["typical_key"] = _typical_key(operands["key"], block.of_values)
        excess -= residual_grad

    query = operands["query"]
    typical = jnp.repeat(typical, query.shape[-2] // typical.shape[-2], -2)[..., None, :, :]
    product = (query * typical).sum(-1)
    scale = operands["scale"][..., None, None] if options.scale is None else options.scale
    if options.softcap is not None:
        excess *= 1 - jnp.tanh(scale * product / options.softcap) ** 2
    grads["query_grad"] -= (scale * excess)[..., None] * typical
    if options.scale is None:
        grads["scale_grad"] -= jnp.where(excess == 0, 0, excess * product)
    return grads


def _share(operands: Arrays, options: attention.Options) -> jax.Array:
    """These keys' share of each query's weight: attention's reference normalizes over them."""
    own = attention.forward(operands, options)
    is_empty = jnp.isneginf(own["residual"])
    high = jnp.where(is_empty, 0, own["residual"]) - jnp.where(is_empty, 0, operands["residual"])
    log_share = high + (own["residual_low"] - operands["residual_low"])
    return jnp.where(is_empty, 0, jnp.exp(jnp.where(log_share > 0, 0, log_share)))


def _typical_key(key: jax.Array, value_grad: jax.Array) -> jax.Array:
    """Each feature's median over the keys whose value has a gradient, as no hidden key's has."""
    key = jax.lax.stop_gradient(key).astype(value_grad.dtype)
    counts = (value_grad != 0).any(-1, keepdims=True) & jnp.isfinite(key)
    return jnp.nan_to_num(jnp.nanmedian(jnp.where(counts, key, jnp.nan), -3))

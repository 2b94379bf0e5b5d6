"""Sampling in plain JAX, by a sort.

    logits [..., V]     keys [..., words]     temperature, top_k, top_p, min_p [...]

Each token draws an exponential waiting time from a hash of the key and its index. Of the tokens
that are kept, the one with the most weight per time is a sample of their weights.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _numerics
from jaxkern._numerics import Arrays
from jaxkern._ops.common import hashing


def forward(operands: Arrays, options: None) -> Arrays:
    logits = operands["logits"].astype(_numerics.wide_dtype(operands["logits"]))
    temperature, top_k, top_p, min_p = (
        jax.lax.stop_gradient(operands[name])[..., None]
        for name in ("temperature", "top_k", "top_p", "min_p")
    )
    is_bad = ~(logits < jnp.inf).all(-1) | (logits == -jnp.inf).all(-1)
    is_bad |= (~(temperature >= 0) | jnp.isnan(top_p) | jnp.isnan(min_p))[..., 0]
    logits = jnp.where(is_bad[..., None], 0, logits)

    is_greedy = temperature < np.finfo(np.float32).tiny
    rank = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    negated, order = jax.lax.sort((-jax.lax.stop_gradient(logits), rank), num_keys=2)
    distance = jnp.maximum(negated[..., :1] - negated, jnp.finfo(logits.dtype).min)
    weights = jnp.exp(distance / jnp.where(is_greedy, 1, temperature))
    weights = jnp.where((negated < jnp.inf) & ((top_k <= 0) | (rank < top_k)), weights, 0)
    ahead = jnp.cumsum(weights, -1) - weights
    kept = (top_p >= 1) | (ahead < top_p * weights.sum(-1, keepdims=True))
    kept &= (weights >= jnp.minimum(min_p, 1)) & (weights > 0) & ~is_greedy
    speeds = jnp.where(kept | (rank == 0), weights / _waiting_times(operands["keys"], order), -1)
    is_fastest = speeds == speeds.max(-1, keepdims=True)
    tokens = jnp.where(is_fastest, order, logits.shape[-1]).min(-1)

    maximum, log_sum = _numerics.log_sum_exp(logits, -1)
    log_probs = jnp.take_along_axis(logits, tokens[..., None], -1) - maximum - log_sum
    return {
        "tokens": jnp.where(is_bad, -1, tokens),
        "log_probs": jnp.where(is_bad, jnp.nan, log_probs[..., 0]),
    }


def _waiting_times(keys: jax.Array, indices: jax.Array) -> jax.Array:
    low, high = hashing.absorb(jnp.unstack(keys[..., None], axis=-2))
    # `high` is itself `mix(low + x)`, so XOR would cancel at one index, which would always win.
    bits = hashing.mix(hashing.mix(low + indices.astype(jnp.uint32) * hashing.STRIDE) + high)
    return -jnp.log1p(-(bits.astype(jnp.float32) + 0.5) * 2.0**-32)

"""Appending to a KV cache in plain JAX.

key, value [..., T, K, D]     past_lengths, new_lengths [...]     the caches, as in `cache`
"""

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays
from jaxkern._ops.kv_cache.reference import cache, packing


def flatten(operands: Arrays, per_token: tuple[str, ...]) -> Arrays:
    """The operands with one batch axis. Each packed token becomes a sequence, with an owner.

    `per_token` names those with an axis of tokens. The first has two more after it.
    """
    lengths, main = operands["past_lengths"], operands[per_token[0]]
    if not packing.is_packed(main, lengths):
        return cache.with_one_batch_axis(operands, lengths.shape)
    others = {name: x for name, x in operands.items() if name not in per_token}
    flat = cache.with_one_batch_axis(others, lengths.shape)
    pieces = packing.Packing.of(operands["new_lengths"], main.shape[-3]).cut(1)
    flat = cache.by_piece(flat, pieces)
    flat["past_lengths"] += pieces.offsets
    flat["new_lengths"] = (~pieces.is_padding).astype(jnp.int32)
    return flat | {
        name: jax.lax.collapse(x, 0, lengths.ndim)[:, None]
        for name, x in operands.items()
        if name in per_token
    }


def append(flat: Arrays, like: Arrays) -> Arrays:
    """The new caches, in the shapes that they have in `like`."""
    return {
        f"new_{side}_cache": cache.write(flat, side).reshape(like[f"{side}_cache"].shape)
        for side in cache.sides(flat)
    }


def forward(operands: Arrays, options: None) -> Arrays:
    return append(flatten(operands, cache.sides(operands)), operands)

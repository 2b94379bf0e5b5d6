"""What the declarations of the operations on KV caches share."""

import math
from typing import Any

import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays, Launch, Shaped
from jaxkern._ops.kv_cache.reference import cache

MAX_HEAD_SIZE, _MAX_LATENT_SIZE = 256, 576
# The kernels count slots, tokens and a token's elements in 32 bits.
TOO_MANY = 2**30


def cache_axes(leading: str, prefix: str = "") -> dict[str, str]:
    """Of the caches, whose first axes after the batch's are `leading`."""
    return {
        f"{prefix}key_cache": f"{leading} slots key_heads head_size",
        f"{prefix}value_cache": f"{leading} slots key_heads value_size",
    }


def _widest_head(operands: Shaped) -> int:
    return max(operands[f"{side}_cache"].shape[-1] for side in cache.sides(operands))


def uncovered(operands: Shaped, tokens: str) -> str | None:
    """`tokens` names an operand in the dtype of the new tokens."""
    keys = operands["key_cache"]
    if operands[tokens].dtype == jnp.float64:
        return f"the kernels take bfloat16, float16 or float32, but {tokens} is float64"
    slots, slot_size = math.prod(keys.shape[:-2]), keys.shape[-2] * _widest_head(operands)
    if max(slots, cache.capacity(operands), slot_size) >= TOO_MANY:
        return (
            "the kernels take fewer than 2**30 slots in a cache or a sequence, and elements in a "
            f"slot, but the caches have the shape {keys.shape} and a sequence has "
            f"{cache.capacity(operands)} slots"
        )
    return None


def head_too_large(operands: Shaped) -> str | None:
    size = _widest_head(operands)
    if size > (MAX_HEAD_SIZE if "value_cache" in operands else _MAX_LATENT_SIZE):
        return (
            f"the kernels take head sizes up to {MAX_HEAD_SIZE}, and {_MAX_LATENT_SIZE} in a "
            f"latent cache, but the caches have {size}"
        )
    return None


def launch_in_place(launch: Launch, flat: Arrays, wanted: Shaped, **shapes: Any) -> Arrays:
    """Makes a call that writes to the caches, on operands with one batch axis."""
    caches = {f"new_{name}": flat[name] for name in cache.CACHES if name in flat}
    results = launch(flat, caches | shapes)
    return {name: results[name].reshape(x.shape) for name, x in wanted.items()}

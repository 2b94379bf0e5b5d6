"""What the declarations of the operations on KV caches share."""

import math
from typing import Any

import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays, Launch, Shaped
from jaxkern._ops.kv_cache.reference import cache

MAX_HEAD_SIZE = 256
# The kernels count slots, tokens and a token's elements in 32 bits.
TOO_MANY = 2**30


def cache_axes(is_paged: bool) -> str:
    return f"{'pages ' * is_paged}slots key_heads head_size"


def uncovered(operands: Shaped, options: Any) -> str | None:
    keys = operands["key_cache"]
    if keys.dtype == jnp.float64:
        return "the kernels take bfloat16, float16 or float32, but the caches are float64"
    slots, slot_size = math.prod(keys.shape[:-2]), math.prod(keys.shape[-2:])
    if max(slots, cache.capacity(operands), slot_size) >= TOO_MANY:
        return (
            "the kernels take fewer than 2**30 slots in a cache or a sequence, and elements in a "
            f"slot, but the caches have the shape {keys.shape} and a sequence has "
            f"{cache.capacity(operands)} slots"
        )
    return None


def head_too_large(operands: Shaped) -> str | None:
    size = operands["key_cache"].shape[-1]
    if size > MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {MAX_HEAD_SIZE}, but the caches have {size}"
    return None


def launch_in_place(launch: Launch, flat: Arrays, wanted: Shaped, **shapes: Any) -> Arrays:
    """Makes a call that writes to the caches, on operands with one batch axis."""
    results = launch(flat, {f"new_{name}": flat[name] for name in cache.CACHES} | shapes)
    return {name: results[name].reshape(x.shape) for name, x in wanted.items()}

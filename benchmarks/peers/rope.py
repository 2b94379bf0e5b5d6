"""Rotary position embedding in plain JAX, on arrays of `[..., heads, head size]`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

CosSin = tuple[jax.Array, jax.Array]


def frequencies(base: float, rotary_dim: int) -> jax.Array:
    half = rotary_dim // 2
    return base ** -(jnp.arange(half) / half)


def cos_sin(positions: jax.Array, frequencies: ArrayLike) -> CosSin:
    angles = positions[..., None, None] * frequencies
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool = False) -> jax.Array:
    """Rotates as many pairs of features as there are angles, and passes on the rest."""
    rotary_dim = 2 * cos.shape[-1]
    if interleaved:
        a, b = jnp.unstack(x[..., :rotary_dim].reshape(*x.shape[:-1], -1, 2), axis=-1)
    else:
        a, b = jnp.split(x[..., :rotary_dim], 2, -1)
    parts = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        parts = [jnp.stack(parts, -1).reshape(*x.shape[:-1], -1)]
    if rotary_dim < x.shape[-1]:
        parts.append(x[..., rotary_dim:])
    return jnp.concatenate(parts, -1).astype(x.dtype)


def rope(x: jax.Array, positions: jax.Array, *, base: float) -> jax.Array:
    return rotate(x, *cos_sin(positions, frequencies(base, x.shape[-1])))


def rope_qkv(
    rope: Callable[[jax.Array, jax.Array], jax.Array],
    qkv: jax.Array,
    positions: jax.Array,
    *,
    heads: int,
    key_heads: int,
) -> tuple[jax.Array, ...]:
    """Splits a packed projection, and applies `rope` to its queries and keys."""
    each = qkv.reshape(*qkv.shape[:-1], heads + 2 * key_heads, -1)
    query, key, value = jnp.split(each, [heads, heads + key_heads], axis=-2)
    return rope(query, positions), rope(key, positions), value

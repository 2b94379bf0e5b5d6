"""The hash behind random bits that a kernel draws. All arithmetic is on wrapping 32-bit words."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

# The multipliers of MurmurHash3's finalizer, and 2**32 over the golden ratio.
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)
STRIDE = np.uint32(0x9E3779B9)


def mix(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 13)) * _SECOND
    return word ^ (word >> 16)


def absorb(words: Iterable[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two seed words that depend on all of these."""
    low = high = jnp.asarray(STRIDE)
    for word in words:
        low = mix(low ^ word) + high
        high = mix(high + low)
    return low, high

"""How 4-bit codes lie in memory.

    codes uint8 [..., K, N]     words uint32 [..., ceil(K / 32), N, 4]

A run of 32 rows of a column is four words. Word `t` has row `8j + 2t` in nibble `j`, and the next
row in nibble `j + 4`. So `(word >> 4j) & 0x000f000f` is a pair of 16-bit lanes, and the very pair
that thread `t` of a quad gives to an MMA whose rows are the weight's columns.
"""

import jax
import jax.numpy as jnp
import numpy as np

RUN, WORDS = 32, 4


def _shifts(ndim: int) -> np.ndarray:
    """Of row `8j + 2t + h`, for an array that ends in the axes `j`, `t`, `h` and `N`."""
    j, h = np.ogrid[:4, :2]
    return (4 * j + 16 * h).astype(np.uint32).reshape(*(1,) * (ndim - 4), 4, 1, 2, 1)


def pack(codes: jax.Array) -> jax.Array:
    """Rows past `K` get the code 0."""
    *leading, rows, columns = codes.shape
    padded = jnp.pad(codes, [*((0, 0) for _ in leading), (0, -rows % RUN), (0, 0)])
    runs = padded.reshape(*leading, padded.shape[-2] // RUN, 4, WORDS, 2, columns)
    return (runs.astype(np.uint32) << _shifts(runs.ndim)).sum((-4, -2), dtype=np.uint32).mT


def unpack(words: jax.Array) -> jax.Array:
    """With the rows past `K`."""
    *leading, runs, columns, _ = words.shape
    spread = words.mT[..., None, :, None, :]
    codes = (spread >> _shifts(spread.ndim)) & 15
    return codes.astype(np.uint8).reshape(*leading, runs * RUN, columns)

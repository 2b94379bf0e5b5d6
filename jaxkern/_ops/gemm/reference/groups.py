"""Grouped GEMMs in plain JAX, for at most twice the work of a dense one.

Each group is cut into tiles of the mean group's height, which makes one batched GEMM of them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim

from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import matmul


def fit(sizes: jax.Array, rows: int) -> jax.Array:
    """Whether no size is negative and their sum is at most `rows`, along the last axis."""
    ends = sizes.cumsum(-1, dtype=jnp.int32)  # One passes `rows` before any can overflow.
    return ((sizes >= 0) & (sizes <= rows) & (ends <= rows)).all(-1)


class _Tiles:
    def __init__(self, sizes: jax.Array, rows: int) -> None:
        self.rows, self.fits = rows, fit(sizes, rows)
        sizes, groups = jnp.where(self.fits, sizes, 0), len(sizes)
        height = max_dim(-(-rows // groups), 1)
        tiles = jnp.arange(min_dim((rows + groups * (height - 1)) // height, rows), dtype=jnp.int32)

        counts = -(-sizes // height)
        last_tiles, ends = (x.cumsum(dtype=jnp.int32) for x in (counts, sizes))
        # Spare tiles continue the last group, past its end.
        self.groups = (last_tiles[None, :-1] <= tiles[:, None]).sum(1)
        first = (ends - sizes)[self.groups] + (tiles - (last_tiles - counts)[self.groups]) * height
        indices = first[:, None] + jnp.arange(height, dtype=jnp.int32)[None]
        self.indices = jnp.where(indices < ends[self.groups][:, None], indices, rows)

    def checked(self, x: jax.Array) -> jax.Array:
        """Wide, and NaN in it and in its gradient if the sizes are bad."""
        return x.astype(wide_dtype(x)) * jnp.where(self.fits, 1, jnp.nan).astype(wide_dtype(x))

    def cut(self, x: jax.Array) -> jax.Array:
        return self.checked(x).at[self.indices].get(mode="fill", fill_value=0)

    def join(self, tiles: jax.Array) -> jax.Array:
        zeros = jnp.zeros((self.rows, tiles.shape[-1]), tiles.dtype)
        return self.checked(zeros.at[self.indices].add(tiles, mode="drop"))


def multiply(
    lhs: jax.Array, rhs: jax.Array, bias: jax.Array | None, sizes: jax.Array, precision: Any
) -> jax.Array:
    """`[M, K]` by `[G, K, N]`, plus `[G, N]`."""
    if not lhs.shape[0] or not len(sizes):
        return jnp.zeros((lhs.shape[0], rhs.shape[-1]), wide_dtype(lhs))
    tiles = _Tiles(sizes, lhs.shape[0])
    out = matmul.einsum("thk,tkn->thn", tiles.cut(lhs), tiles.checked(rhs)[tiles.groups], precision)
    return tiles.join(out if bias is None else out + tiles.checked(bias)[tiles.groups, None])


def sum_over_rows(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, precision: Any) -> jax.Array:
    """`[M, K]` and `[M, N]` to `[G, K, N]`."""
    zeros = jnp.zeros((len(sizes), lhs.shape[-1], rhs.shape[-1]), wide_dtype(lhs))
    if not lhs.shape[0] or not len(sizes):
        return zeros
    tiles = _Tiles(sizes, lhs.shape[0])
    partials = matmul.einsum("thk,thn->tkn", tiles.cut(lhs), tiles.cut(rhs), precision)
    return tiles.checked(zeros.at[tiles.groups].add(partials))

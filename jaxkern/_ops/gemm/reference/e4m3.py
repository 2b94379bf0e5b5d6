"""The operands of an fp8 GEMM, as the float32 numbers that their codes and scales stand for.

A scale is `amax / 448`, as in `quantize(format="fp8")`. To JAX, each rounding has the slope 1.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import E4M3_MAX, divide, round_to_e4m3

# The terms of a sum that share a scale.
RUN = 128


def in_runs(x: jax.Array, axis: int) -> jax.Array:
    """An activation or a cotangent, whose GEMM sums over that axis."""
    return _rounded(x, _amax(_magnitudes(x), axis))


def in_blocks(weight: jax.Array) -> jax.Array:
    return _rounded(weight, _amax(_amax(_magnitudes(weight), -1), -2))


def in_runs_of_groups(x: jax.Array, sizes: jax.Array) -> jax.Array:
    """`[M, K]` along `M`. Runs start anew at each group, and after the last."""
    rows, ends = jnp.arange(x.shape[0], dtype=jnp.int32), sizes.cumsum(dtype=jnp.int32)
    group_starts = jax.lax.cummax(jnp.zeros_like(rows).at[ends].max(ends, mode="drop"))
    run_starts, magnitudes = rows - (rows - group_starts) % RUN, _magnitudes(x)
    return _rounded(x, jnp.zeros_like(magnitudes).at[run_starts].max(magnitudes)[run_starts])


def _magnitudes(x: jax.Array) -> jax.Array:
    """NaN counts as infinite, since not every back end's maximum keeps it."""
    x = jax.lax.stop_gradient(x).astype(np.float32)
    return jnp.where(jnp.isnan(x), np.inf, abs(x))


def _amax(magnitudes: jax.Array, axis: int) -> jax.Array:
    """The largest of each run, in all of its places."""
    if 0 in magnitudes.shape:
        return magnitudes
    x = jnp.moveaxis(magnitudes, axis, -1)
    *leading, size = x.shape
    run = RUN if jax.export.is_symbolic_dim(size) else min(size, RUN)
    count = (size + run - 1) // run

    def grown(x: jax.Array, by: int) -> jax.Array:
        return jax.lax.pad(x, np.float32(0), [*((0, 0, 0) for _ in leading), (0, by, 0)])

    runs = grown(x, count * run - size).reshape(*leading, count, run)
    amax = jnp.broadcast_to(runs.max(-1, keepdims=True), runs.shape).reshape(*leading, count * run)
    return jnp.moveaxis(grown(amax, size - count * run), -1, axis)


@jax.custom_jvp
def _rounded(x: jax.Array, amax: jax.Array) -> jax.Array:
    """An infinite scale makes NaN of all that share it."""
    scales = divide(amax, E4M3_MAX)
    codes = round_to_e4m3(divide(x.astype(np.float32), scales))
    return jnp.where(scales < np.finfo(np.float32).smallest_normal, 0, codes * scales)


@_rounded.defjvp
def _straight_through(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _rounded(*primals), tangents[0].astype(np.float32)

"""What the references share: each reduces rows, in a dtype that may be wider than theirs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, jax.Array]

E4M3_MAX = 448.0


def wide_dtype(*arrays: Any) -> np.dtype:
    """The dtype of sums: float64 if any array has it, else float32."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32)


def padded(x: jax.Array, multiple: int, value: float = 0) -> jax.Array:
    """With `value` up to a multiple of that many columns."""
    extra = -x.shape[-1] % multiple
    widths = [(0, 0)] * (x.ndim - 1) + [(0, extra)]
    return x if extra == 0 else jnp.pad(x, widths, constant_values=value)


def mean(x: jax.Array) -> jax.Array:
    """Over the last axis, which is kept. An empty row gives 0."""
    return x.sum(-1, keepdims=True) if x.shape[-1] == 0 else x.mean(-1, keepdims=True)


def divide(dividend: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """XLA would multiply by the reciprocal of a broadcast divisor, which moves the ties."""
    full = jnp.broadcast_to(jnp.asarray(divisor, dividend.dtype), dividend.shape)
    return dividend / jax.lax.optimization_barrier(full)


def round_to_e4m3(x: jax.Array) -> jax.Array:
    """Saturates, and keeps the dtype. On a GPU, XLA drops a cast to float8 and back."""
    x = x.clip(-E4M3_MAX, E4M3_MAX)
    smallest_normal, subnormal_step = 2.0**-6, 2.0**-9
    return jnp.where(
        abs(x) < smallest_normal,
        jnp.rint(x / subnormal_step) * subnormal_step,
        jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=3),
    )


@jax.custom_jvp
def distance(x: jax.Array, maximum: jax.Array) -> jax.Array:
    """`x - maximum`, in a form that no compiler fuses with a multiplication that gave `x`.

    That would leave a huge number's rounding error in the difference.
    """
    return jnp.where(x > maximum, maximum, x) - maximum


@distance.defjvp
def _distance_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """XLA may find the largest `x` again with another last bit, which must keep its gradient."""
    return distance(*primals), tangents[0] - tangents[1]


def log_sum_exp(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Two terms with `axis` kept: the maximum, and the log of the sum of `exp(x - maximum)`.

    Their sum would lose the second beside a huge first. A row of `-inf` gives 0 and `-inf`.
    """
    maximum = jax.lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf)
    maximum = jnp.where(jnp.isneginf(maximum), 0, maximum)
    total = jnp.exp(distance(x, maximum)).sum(axis, keepdims=True)
    # The maximum cannot tell which rows are empty: on a CPU, that of a long row may skip NaN.
    empty = total == 0
    return maximum, jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, total)))

"""Rotary position embeddings (RoPE) in plain JAX.

    x, out [..., H, D]     positions [...]     frequencies [..., rotary_dim / 2]

With `axes`, `positions` is `[..., A]`. It and `frequencies` may have size 1 on any leading axis.
Beside either, `positions_low` or `frequencies_low` may hold what rounding it to float32 lost.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import Arrays, wide_dtype

DEFAULT_BASE = 10000.0
LOW = "_low"

Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Options:
    rotary_dim: int
    interleaved: bool = False
    base: float = DEFAULT_BASE
    """Unused beside `frequencies`."""
    rotary_start: int | None = None
    """None for 0, so that it is no attribute of a custom call."""
    axes: tuple[int, ...] | None = None

    @property
    def features(self) -> slice:
        """Those that rotate."""
        start = self.rotary_start or 0
        return slice(start, start + self.rotary_dim)


def forward(operands: Arrays, options: Options) -> Arrays:
    cosine, sine = _cos_sin(operands, options)
    return {"out": _rotate(operands["x"], (cosine, sine), options)}


def backward(operands: Arrays, options: Options) -> Arrays:
    """The gradients. `x` is an operand only where the angles can have one."""
    cosine, sine = _cos_sin(operands, options)
    x_grad = _rotate(operands["out_grad"], (cosine, -sine), options)
    if "x" not in operands:
        return {"x_grad": x_grad}
    (first, second), (first_grad, second_grad) = (
        _pair(x, options) for x in (operands["x"], x_grad)
    )
    angle_grad = (first * second_grad - second * first_grad).sum(-2)
    frequencies = jnp.asarray(_frequencies(operands, options), angle_grad.dtype)
    positions_grad = _sum_over_pairs(angle_grad * frequencies, operands, options)
    positions = _of_pairs(operands["positions"], options)
    return {
        "x_grad": x_grad,
        "positions_grad": positions_grad,
        "frequencies_grad": angle_grad * positions.astype(angle_grad.dtype),
    }


def _pair(x: jax.Array, options: Options) -> Pair:
    start, end = options.features.start, options.features.stop
    if options.interleaved:
        return x[..., start:end:2], x[..., start + 1 : end : 2]
    middle = start + options.rotary_dim // 2
    return x[..., start:middle], x[..., middle:end]


def _rotate_pair(pair: Pair, cos_sin: Pair) -> Pair:
    (first, second), (cosine, sine) = pair, cos_sin
    return first * cosine - second * sine, second * cosine + first * sine


def _rotate(x: jax.Array, cos_sin: Pair, options: Options) -> jax.Array:
    x = x.astype(cos_sin[0].dtype)
    pair = _rotate_pair(_pair(x, options), (cos_sin[0][..., None, :], cos_sin[1][..., None, :]))
    rotated = jnp.stack(pair, -1 if options.interleaved else -2)
    rotated = rotated.reshape(*x.shape[:-1], options.rotary_dim)
    before = [x[..., : options.rotary_start]] if options.rotary_start else []
    return jnp.concatenate([*before, rotated, x[..., options.features.stop :]], -1)


def _of_pairs(positions: jax.Array, options: Options) -> jax.Array:
    """Each pair's position, on a last axis that has size 1 if they all share one."""
    if options.axes is None:
        return positions[..., None]
    return positions[..., np.array(options.axes)] if options.axes else positions[..., :0]


def _sum_over_pairs(shares: jax.Array, operands: Arrays, options: Options) -> jax.Array:
    """The transpose of `_of_pairs`."""
    if options.axes is None:
        return shares.sum(-1)
    count = operands["positions"].shape[-1]
    sums = jnp.zeros_like(shares, shape=(*shares.shape[:-1], count))
    return sums.at[..., np.array(options.axes)].add(shares) if options.axes else sums


def _default_frequencies(options: Options) -> np.ndarray:
    return options.base ** -(np.arange(0, options.rotary_dim, 2) / options.rotary_dim)


def _frequencies(operands: Arrays, options: Options) -> jax.Array | np.ndarray:
    if "frequencies" in operands:
        return operands["frequencies"]
    leading = (1,) * (operands["positions"].ndim - (options.axes is not None))
    if options.rotary_dim == 0:
        # An empty NumPy constant inside `shard_map` crashes the compiler of jax 0.11.
        return jnp.zeros((*leading, 0), np.float32)
    return _default_frequencies(options).reshape(*leading, -1)


def _cos_sin(operands: Arrays, options: Options) -> Pair:
    """The cosine and the sine of `position * frequency`, `[..., rotary_dim / 2]`."""
    positions = _of_pairs(operands["positions"], options)
    frequencies = _frequencies(operands, options)
    if wide_dtype(*operands.values()) == np.float64:
        angles = [positions.astype(np.float64) * frequencies]
    else:
        # One float32 product would be off by up to 0.004 at position 100,000. Products of these
        # pieces are exact, apart from the last and smallest, and each is its own rotation.
        (p0, p1, p2), (f0, f1, f2) = _pieces(positions), _pieces(frequencies)
        if "positions_low" in operands:
            p2 += _of_pairs(operands["positions_low"], options)
        if "frequencies_low" in operands:
            f2 += operands["frequencies_low"]
        angles = [p0 * f0, p0 * f1, p1 * f0, p1 * f1 + (p0 + p1) * f2 + p2 * (f0 + f1 + f2)]
    if positions.dtype == np.int32:
        angles[0] += jnp.where(_is_saturated(positions), jnp.nan, 0)
    cos_sin, *others = ((jnp.cos(angle), jnp.sin(angle)) for angle in angles)
    for other in others:
        cos_sin = _rotate_pair(cos_sin, other)
    return cos_sin


def _is_saturated(positions: jax.Array) -> jax.Array:
    """Wider integers that did not fit have stopped at the two ends of int32."""
    limits = np.iinfo(np.int32)
    return (positions == limits.min) | (positions == limits.max)


def _pieces(x: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Three float32 terms of `x`: two of 12 bits, and the rest, which carries the derivative."""
    if isinstance(x, np.ndarray):
        value = jnp.asarray(x, np.float32)
        rest = jnp.asarray(x - x.astype(np.float32), np.float32)
    elif x.dtype == np.int32:
        low = jnp.where(abs(x) < 2**24, 0, x & 127)
        value, rest = (x - low).astype(np.float32), low.astype(np.float32)
    else:
        value = jax.lax.stop_gradient(x.astype(np.float32))
        rest = x - value
    head = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=11)
    return head, value - head, rest

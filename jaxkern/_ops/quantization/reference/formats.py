"""Each format of a quantized weight: its leaves, how it rounds, and what its codes stand for."""

import abc

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import E4M3_MAX, Arrays, divide, padded, round_to_e4m3, wide_dtype
from jaxkern._ops.quantization.reference import nibbles

_MANTISSA_BITS = 23  # Of float32.


class Format(abc.ABC):
    """Here `scales` and any `zero_points` are `[..., groups, N]`, whatever the format."""

    leaves: tuple[str, ...] = ("values", "scales")
    value_dtype: str
    scale_dtypes: tuple[str, ...] = ("float32",)
    run = 1
    """The rows that are packed together. With more than one, `nibbles` has the layout."""
    group_size: int | None = None
    """If the format fixes it."""
    block_columns = 1
    """How many columns `encode` gives the same scale, which a weight then holds once."""

    @abc.abstractmethod
    def encode(self, grouped: jax.Array) -> Arrays:
        """From `[..., groups, rows, N]` to the leaves, with unpacked `values` of that shape."""

    def decode(self, leaves: Arrays, dtype: np.dtype) -> jax.Array:
        """From leaves that are all `[..., K, N]`, to float32 or float64."""
        return leaves["values"].astype(dtype) * leaves["scales"].astype(dtype)

    def scale_dtype(self, dtype: np.dtype) -> str:
        """What `encode` gives for a weight of that dtype."""
        return self.scale_dtypes[0]

    @property
    def is_packed(self) -> bool:
        return self.run > 1

    def stored_shape(self, values: jax.Array) -> tuple[int, ...]:
        """`[..., K, N]`, with the rows that fill the last run."""
        if not self.is_packed:
            return tuple(values.shape)
        *leading, runs, columns, _ = values.shape
        return (*leading, runs * self.run, columns)


class Int8(Format):
    value_dtype = "int8"

    def encode(self, grouped: jax.Array) -> Arrays:
        scales = _steps(_peaks(grouped.astype(wide_dtype(grouped))), 127)
        return {"values": _whole_steps(grouped, scales), "scales": scales}


class Int4(Format):
    leaves = ("values", "scales", "zero_points", "order")
    value_dtype, scale_dtypes, run = "uint32", ("bfloat16", "float16", "float32"), nibbles.RUN

    def scale_dtype(self, dtype: np.dtype) -> str:
        return "bfloat16" if dtype.itemsize == 2 else "float32"

    def encode(self, grouped: jax.Array) -> Arrays:
        wide = grouped.astype(wide_dtype(grouped))
        low, high = wide.min(-2, initial=0), wide.max(-2, initial=0)
        scales = _steps(high / 2 - low / 2, 15 / 2)  # The whole range could overflow.
        if self.scale_dtype(grouped.dtype) == "bfloat16":
            # Upwards, so that 15 steps still span the range.
            scales = _from_bits((_bits(scales) + 0xFFFF) >> 16 << 16)
        scales = jnp.where(jnp.isfinite(grouped).all(-2), scales, jnp.nan)

        zero_points = _whole_steps(-low[..., None, :].astype(grouped.dtype), scales)
        codes = (_whole_steps(grouped, scales) + zero_points).clip(0, 15)
        return {"values": codes, "scales": scales, "zero_points": zero_points[..., 0, :]}

    def decode(self, leaves: Arrays, dtype: np.dtype) -> jax.Array:
        levels = leaves["values"].astype(dtype) - (leaves["zero_points"] & 15).astype(dtype)
        return levels * leaves["scales"].astype(dtype)


class Mxfp4(Format):
    """A code is e2m1, and a scale e8m0: the exponent field of a float32, with 255 for NaN."""

    value_dtype, scale_dtypes, run, group_size = "uint32", ("uint8",), nibbles.RUN, 32

    def encode(self, grouped: jax.Array) -> Arrays:
        # The largest exponent at which the dtype holds a 6.
        highest = 140 if grouped.dtype == np.float16 else 252
        grouped = grouped.astype(wide_dtype(grouped))
        peaks = _peaks(grouped).astype(np.float32)
        # The peak lands in [3.5, 7), so saturating at 6 costs no more than rounding from 5 does.
        rounded = (_bits(peaks) + (1 << _MANTISSA_BITS - 2)) >> _MANTISSA_BITS
        exponents, is_finite = (rounded - 2).clip(0, highest), jnp.isfinite(peaks)

        sizes = abs(grouped) * _power_of_two(254 - exponents)[..., None, :]
        # The magnitudes lie 0.5 apart up to 2, then 1 apart up to 4, and then 2.
        above_two = jnp.where(sizes < 4, jnp.rint(sizes) + 2, jnp.rint(sizes / 2) + 4)
        codes = jnp.where(sizes < 2, jnp.rint(2 * sizes), above_two.clip(max=7))
        codes = jnp.where(is_finite[..., None, :], codes + 8 * (grouped < 0), 0)
        return {"values": codes, "scales": jnp.where(is_finite, exponents, 255)}

    def decode(self, leaves: Arrays, dtype: np.dtype) -> jax.Array:
        codes, exponents = leaves["values"], leaves["scales"].astype(np.int32)
        index = (codes & 7).astype(dtype)
        sizes = jnp.where(index < 4, index / 2, jnp.where(index < 6, index - 2, 2 * index - 8))
        # 2^-127 is subnormal, and would be flushed to zero.
        sizes = jnp.where(exponents == 0, sizes / 2, sizes)
        scales = jnp.where(exponents == 255, jnp.nan, _power_of_two(exponents.clip(min=1)))
        return jnp.where(codes < 8, sizes, -sizes) * scales.astype(dtype)


class Fp8(Format):
    value_dtype, group_size, block_columns = "float8_e4m3fn", 128, 128

    def encode(self, grouped: jax.Array) -> Arrays:
        grouped = grouped.astype(wide_dtype(grouped))
        *leading, columns = (peaks := _peaks(grouped)).shape
        width = self.block_columns
        count = (columns + width - 1) // width
        blocks = padded(peaks, width).reshape(*leading, count, width)
        scales = _steps(_peaks(blocks.mT), E4M3_MAX)[..., jnp.arange(columns) // width]
        codes = round_to_e4m3(_in_steps(grouped, scales))
        return {"values": codes, "scales": scales}

    def decode(self, leaves: Arrays, dtype: np.dtype) -> jax.Array:
        # Codes get no gradient, though these are floats.
        return super().decode(leaves | {"values": jax.lax.stop_gradient(leaves["values"])}, dtype)


FORMATS: dict[str, Format] = {"int8": Int8(), "int4": Int4(), "mxfp4": Mxfp4(), "fp8": Fp8()}


def _peaks(grouped: jax.Array) -> jax.Array:
    peaks = abs(grouped).max(-2, initial=0)
    # Not every back end's maximum keeps a NaN.
    return jnp.where(jnp.isnan(grouped).any(-2), jnp.nan, peaks)


def _steps(spans: jax.Array, count: float) -> jax.Array:
    """The float32 scales of which that many make up each span."""
    scales = divide(spans, count).astype(np.float32)
    return jnp.where(scales < np.finfo(np.float32).smallest_normal, 0, scales)


def _in_steps(grouped: jax.Array, scales: jax.Array) -> jax.Array:
    """0 in a group whose scale is 0 or not finite."""
    usable = (scales > 0) & jnp.isfinite(scales)
    return jnp.where(usable[..., None, :], divide(grouped, scales[..., None, :]), 0)


def _whole_steps(grouped: jax.Array, scales: jax.Array) -> jax.Array:
    """The nearest, or the next towards 0 where that would dequantize to an infinity."""
    steps = jnp.rint(_in_steps(grouped.astype(wide_dtype(grouped)), scales))
    values, info = steps * scales[..., None, :].astype(steps.dtype), jnp.finfo(grouped.dtype)
    # XLA may keep more precision than a cast asks for.
    overflows = jnp.isinf(jax.lax.reduce_precision(values, info.nexp, info.nmant))
    return jnp.where(overflows, steps - jnp.sign(steps), steps)


def _bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, np.int32)


def _from_bits(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, np.float32)


def _power_of_two(exponents: jax.Array) -> jax.Array:
    """`2 ** (exponents - 127)`, exactly, for 1 to 254."""
    return _from_bits(exponents << _MANTISSA_BITS)

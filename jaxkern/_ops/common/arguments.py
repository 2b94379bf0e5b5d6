"""Checks that operations share. Each error gives the rule, the value received and the fix."""

import collections
import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _jax_internals
from jaxkern._mechanism import default
from jaxkern._mechanism.declaration import Implementation

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

FLOATS = {x: jnp.dtype(x) for x in ("bfloat16", "float16", "float32", "float64")}


def implementation(value: Any) -> Implementation:
    """The value or, for None, that of an enclosing `default_implementation`."""
    return default.resolved(value)


def _describe(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return f"a traced {value.dtype} array of shape {value.shape}"
    if isinstance(value, jax.Array | np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return repr(value)


def _refuse_static(name: str, kind: str, value: Any) -> TypeError:
    return TypeError(
        f"{name} must be a Python {kind}, but got {_describe(value)}. Pass a plain {kind}; under "
        "jax.jit, close over it or name it in static_argnames."
    )


def is_python_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_python_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _refuse_static(name, "bool", value)
    return bool(value)


def integer(name: str, value: Any) -> int:
    if not is_python_int(value):
        raise _refuse_static(name, "int", value)
    return int(value)


def count(name: str, value: Any) -> int:
    if integer(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, but got {value}. Pass their number.")
    return int(value)


def number(name: str, value: Any) -> float:
    if not is_python_number(value):
        raise _refuse_static(name, "number", value)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, but got {value}. Pass a finite number.")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if number(name, value) < 0:
        raise ValueError(f"{name} must not be negative, but got {value}. Pass 0 or more.")
    return float(value)


def choice(name: str, value: Any, choices: Collection[str], fix: str = "Pass one of those") -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{x}"' for x in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, but got {value!r}. {fix}.")
    return value


def softcap(value: Any) -> float | None:
    if value is None:
        return None
    if number("softcap", value) <= 0:
        raise ValueError(f"softcap must be positive, but got {value}. Pass None for no cap.")
    if not 1e-30 <= value <= 1e30:
        raise ValueError(
            f"softcap must lie in [1e-30, 1e30], since it divides and multiplies in float32, but "
            f"got {value}. Pass None for no cap."
        )
    return float(value)


def precision(value: Any, dtype: np.dtype) -> Any:
    """Reads `jax.default_matmul_precision` now, since the reference is traced only at lowering."""
    try:
        canonical = _jax_internals.canonicalize_precision(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be one that jnp.dot accepts, but got {value!r}. "
            'Pass None, "highest" or a jax.lax.Precision.'
        ) from None
    # A 16-bit matmul multiplies exactly in float32, so there is nothing to choose.
    return jax.lax.Precision.DEFAULT if dtype.itemsize == 2 else canonical


def axis(name: str, value: Any, shape: tuple[int, ...]) -> int:
    """An axis of an array, counted from the front."""
    ndim = len(shape)
    if not -ndim <= integer(name, value) < ndim:
        raise ValueError(
            f"{name} must lie in [{-ndim}, {ndim}) for the shape {shape}, but got {value}. "
            "Pass -1 for the last axis."
        )
    return int(value) % ndim


def array(name: str, value: Any) -> jax.Array | np.ndarray:
    """A JAX array as it is, and anything else as NumPy, which keeps 64-bit values whole."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        # NumPy would copy such a wrapper, a Flax parameter say, to the host and lose its sharding.
        return jnp.asarray(value)
    try:
        converted = np.asarray(value)
        if converted.dtype == bool or jnp.issubdtype(converted.dtype, jnp.number):
            return converted
    except (TypeError, ValueError):
        pass
    try:
        # Sequences of tracers.
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an array, but got {type(value).__name__}. Pass a JAX or NumPy array."
        ) from None


def floats(name: str, value: Any) -> jax.Array:
    value = array(name, value)
    stored_float_dtype(name, value.dtype, "Convert it with .astype")
    return jnp.asarray(value)


def reals(name: str, value: Any) -> jax.Array:
    """Like `floats`, but converts integers."""
    value = array(name, value)
    return floats(name, value.astype(float) if jnp.issubdtype(value.dtype, jnp.integer) else value)


def booleans(name: str, value: Any) -> jax.Array:
    value = array(name, value)
    if value.dtype != bool:
        raise TypeError(
            f"{name} must be boolean, but got {value.dtype}. Pass `{name} != 0` for ones and "
            f"zeros, or `{name} == 0` for an additive mask."
        )
    return jnp.asarray(value)


def float_dtype(name: str, value: Any) -> np.dtype:
    """The dtype of a result, as JAX will have it."""
    fix = "Pass one of those, or None for the input's"
    return jax.dtypes.canonicalize_dtype(stored_float_dtype(name, value, fix))


def stored_float_dtype(name: str, value: Any, fix: str) -> np.dtype:
    """One of `FLOATS`, and float64 even without `jax_enable_x64`."""
    try:
        # NumPy would read None as float64.
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype not in FLOATS.values():
        given = value if dtype is None else dtype
        raise TypeError(
            f"{name} must be bfloat16, float16, float32 or float64, but got {given}. {fix}."
        )
    return dtype


def integers(name: str, value: Any) -> jax.Array | np.ndarray:
    value = array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{name} must hold integers, but got {value.dtype}. Convert it with .astype(int)."
        )
    return value


def saturated_int32(name: str, value: Any) -> jax.Array:
    """Integers of any width as int32. Those out of range stop at its ends and do not wrap."""
    value = integers(name, value)
    limits = jnp.iinfo(value.dtype)
    if limits.max > INT32_MAX:
        low, high = (value.dtype.type(x) for x in (max(limits.min, INT32_MIN), INT32_MAX))
        value = value.clip(low, high)
    return jnp.asarray(value.astype(np.int32))


def require_axes(name: str, value: Any, count: int, layout: str) -> None:
    if value.ndim < count:
        raise ValueError(
            f"{name} must have the axes {layout}, but got the shape {value.shape}. "
            f"Add an axis with {name}[None]."
        )


def with_batch_axes(value: jax.Array, count: int) -> jax.Array:
    """Gives an array that all rows share that many leading axes of size 1."""
    return value.reshape((1,) * count + value.shape)


def require_shape(
    name: str, value: Any, shape: tuple[int, ...], meaning: str, fix: str | None = None
) -> None:
    """`fix` is the advice where the value's own numbers cannot fill the shape."""
    if value.shape != shape:
        raise ValueError(
            f"{name} must have the shape {shape}, {meaning}, but got {value.shape}. "
            f"{shape_fix(name, value.shape, shape, fix)}."
        )


def shape_fix(
    name: str, given: tuple[int, ...], shape: tuple[int, ...], otherwise: str | None = None
) -> str:
    """Names a reshape, a transpose or a broadcast only where it gives the shape."""
    own, wanted = ([size for size in sizes if size != 1] for sizes in (given, shape))
    is_flat = min(len(own), len(wanted)) == 1 and math.prod(own) == math.prod(wanted)
    if own == wanted or is_flat:
        return f"Pass {name}.reshape({shape})"
    if collections.Counter(given) == collections.Counter(shape):
        return "Transpose it into that order"
    if _broadcasts(given, shape):
        return f"To repeat it, pass jnp.broadcast_to({name}, {shape})"
    return otherwise or "Pass the array that belongs to the others, or pad or slice it as they were"


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    return len(given) <= len(shape) and all(size in (1, full) for size, full in pairs)


def require_dtype(name: str, array: jax.Array, other_name: str, other: jax.Array) -> None:
    if array.dtype != other.dtype:
        raise TypeError(
            f"{name} must have the dtype of {other_name}, {other.dtype}, but got {array.dtype}. "
            "Convert one of them with .astype."
        )


def require_broadcast(name: str, own: tuple[int, ...], shape: tuple[int, ...], axes: str) -> None:
    if not _broadcasts(own, shape):
        raise ValueError(
            f"{name} must broadcast to {axes} = {shape}, but got the shape {own}. "
            "Give it size 1 on each axis that it does not depend on."
        )


def broadcastable(name: str, value: jax.Array, shape: tuple[int, ...], axes: str) -> jax.Array:
    """The array with leading axes of size 1 up to the rank of `shape`, and never expanded."""
    require_broadcast(name, value.shape, shape, axes)
    return with_batch_axes(value, len(shape) - value.ndim)


def manual_axes(name: str, value: Any) -> tuple[str, ...]:
    """None, or one or several of the mesh axes of an enclosing `shard_map`, as a tuple."""
    if value is None:
        return ()
    axes = tuple(value) if isinstance(value, tuple | list) else (value,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if any(axis not in manual or axes.count(axis) > 1 for axis in axes):
        raise ValueError(
            f"{name} must name distinct mesh axes of an enclosing shard_map, which here are "
            f"{manual}, but got {value!r}. Under sharded jit, leave it out."
        )
    return axes

"""What the declarations of the pointwise operations share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkern._mechanism.declaration import Shaped
from jaxkern._ops.common import arguments, rows

# The kernels count the elements of 16 rows, and the sets of rows with one bias, in 32 bits.
_TOO_MANY = 2**26


def out_like(name: str) -> Callable[[Shaped, Any], dict[str, np.dtype]]:
    return lambda operands, options: {"out": operands[name].dtype}


def too_wide_a_dtype(operands: Shaped) -> str | None:
    for name, operand in operands.items():
        if operand.dtype == np.float64:
            return f"the kernels take 16 or 32 bits, but {name} is float64"
    return None


def uncovered(operands: Shaped, per_feature: tuple[str, ...], trailing: int = 1) -> str | None:
    """For a main array of that many axes after its leading ones."""
    if cause := too_wide_a_dtype(operands):
        return cause
    if trailing == 1 and operands.keys().isdisjoint(per_feature):
        return None  # The arrays count as flat.
    shape = rows.main(operands).shape
    if shape[-1] >= _TOO_MANY:
        return f"the kernels take rows below 2**26 elements here, but these have {shape[-1]}"
    wide = tuple(name for name in per_feature if name in operands and operands[name].shape[-1] > 1)
    if (count := rows.groups(operands, wide, shape[:-trailing])) >= _TOO_MANY:
        return f"the kernels take fewer than 2**26 mapped biases or weights, but got {count}"
    return rows.uncovered(operands, None, trailing)


def per_feature(name: str, value: Any, main_name: str, main: jax.Array) -> jax.Array:
    """A `[W]` argument, with the rank of the main array."""
    arguments.require_axes(main_name, main, 1, "[..., W]")
    value = arguments.reals(name, value)
    fix = f"Pass one number for each feature of {main_name}, split over devices as those are"
    if value.ndim > 1:
        fix = f"Add one that differs between rows to {main_name} yourself, or map with jax.vmap"
    arguments.require_shape(name, value, main.shape[-1:], f"the last axis of {main_name}", fix)
    return arguments.with_batch_axes(value, main.ndim - 1)


def like(name: str, value: Any, main_name: str, main: jax.Array) -> jax.Array:
    """An argument with the shape of the main array, and any floating dtype."""
    value = arguments.floats(name, value)
    arguments.require_shape(name, value, main.shape, f"that of {main_name}")
    return value

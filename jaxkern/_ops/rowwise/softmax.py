"""`softmax` and `log_softmax`: the public functions and the declaration of their primitives."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern import _extension
from jaxkern._mechanism import flattening, pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Operation, Pass, Shaped
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.rowwise.reference import softmax as reference

Axis = int | Sequence[int] | None


def _strided_workspace(buffers: Shaped) -> int:
    *outer, width, inner = rows.main(buffers).shape
    return _extension.kernels.strided_softmax_workspace(math.prod(outer), width, inner)


def _axes(inner: str) -> dict[str, str]:
    return dict.fromkeys(("x", "mask", "out"), f"width {inner}")


_LAST_AXIS = Operation(
    name="softmax",
    forward=Pass("jaxkern_softmax_forward", reference.forward, rows.workspace),
    backward=Pass("jaxkern_softmax_backward", reference.backward, rows.workspace),
    axes=_axes(""),
    broadcast={"mask"},
    results=lambda operands, options: {"out": options.dtype},
    saved=lambda operands, options: ("x", "mask"),
    required={"out", "x_grad", "out_grad"},
    uncovered=rows.uncovered,
    attributes=lambda options: {"log": options.log},
)
_STRIDED = dataclasses.replace(
    _LAST_AXIS,
    forward=Pass("jaxkern_strided_softmax_forward", reference.forward, _strided_workspace),
    backward=Pass("jaxkern_strided_softmax_backward", reference.backward, _strided_workspace),
    axes=_axes("inner"),
    independent={"inner"},
    uncovered=functools.partial(rows.uncovered, trailing=2),
)
# By `log` and by the axis that the passes reduce.
_OPERATIONS = {
    (log, axis): primitive.register(dataclasses.replace(operation, name=name))
    for log, name in ((False, "softmax"), (True, "log_softmax"))
    for axis, operation in ((-1, _LAST_AXIS), (-2, _STRIDED))
}


def _reduced_axes(axis: Any, shape: tuple[int, ...]) -> list[int]:
    if axis is None:
        return list(range(len(shape)))
    given = axis if isinstance(axis, tuple | list) else (axis,)
    # A scalar is a row of one, so it takes the axes 0 and -1.
    axes = sorted(arguments.axis("axis", x, shape or (1,)) for x in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not repeat an axis, but got {axis}. Name each axis once.")
    return axes if shape else []


def _over_axes(
    operands: Arrays, axes: list[int], log: bool, dtype: Any, implementation: Implementation
) -> jax.Array:
    if not axes:
        operands = {name: x[..., None] for name, x in operands.items()}
        return _over_axes(operands, [operands["x"].ndim - 1], log, dtype, implementation)[..., 0]
    first, shape = axes[-1] + 1 - len(axes), operands["x"].shape
    if first != axes[0]:
        adjacent = list(range(first, axes[-1] + 1))
        operands = {name: jnp.moveaxis(x, axes, adjacent) for name, x in operands.items()}
        out = _over_axes(operands, adjacent, log, dtype, implementation)
        return jnp.moveaxis(out, adjacent, axes)

    inner = shape[axes[-1] + 1 :]
    if all(size == 1 for size in inner):
        axis, counts = -1, {"width": len(axes) + len(inner)}
    else:
        axis, counts = -2, {"width": len(axes), "inner": len(inner)}
    operation = flattening.spread(_OPERATIONS[log, axis], **counts)
    options = reference.Options(axis, log, dtype)
    return pairing.apply(operation, operands, options, implementation, ("out",))[0]


def _from_integers(x: jax.Array, axes: list[int], mask: jax.Array | None, dtype: Any) -> jax.Array:
    """Floats with the same softmax. Subtracting the maximum first keeps large integers apart."""
    if x.dtype.itemsize < 4:
        return x.astype(dtype)
    lowest = x.dtype.type(jnp.iinfo(x.dtype).min)
    x = x if mask is None else jnp.where(mask, x, lowest)
    # The difference may wrap around, which is right once it is read as unsigned.
    below = x.max(axes, keepdims=True, initial=lowest) - x
    return -jax.lax.bitcast_convert_type(below, f"uint{8 * x.dtype.itemsize}").astype(dtype)


def _softmax(
    x: Any, axis: Any, where: Any, dtype: Any, implementation: Any, log: bool
) -> jax.Array:
    implementation = arguments.implementation(implementation)
    x = arguments.array("x", x)
    is_integer = x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)
    x = jnp.asarray(x) if is_integer else arguments.floats("x", x)
    own = np.dtype(f"float{max(32, 8 * x.dtype.itemsize)}") if is_integer else x.dtype
    dtype = own if dtype is None else arguments.float_dtype("dtype", dtype)
    axes, operands = _reduced_axes(axis, x.shape), {}
    if where is not None:
        where = arguments.booleans("where", where)
        operands["mask"] = arguments.broadcastable("where", where, x.shape, "x.shape")
    # The arithmetic is as wide as the input, and a float64 result should have all its digits.
    wide = dtype if dtype == jnp.float64 else own
    x = _from_integers(x, axes, operands.get("mask"), wide) if is_integer else x.astype(wide)
    return _over_axes({"x": x} | operands, axes, log, dtype, implementation)


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`exp(x) / sum(exp(x))` along any axes.

    A row that is fully masked, or all `-inf`, counts as masked throughout, and gives 0.

    The kernels take bfloat16, float16, float32 and float64 in any mix, and fewer than `2**30`
    elements in a row, and in the axes after `axis` together. `where` may have at most four
    separate runs of leading axes that it is not broadcast along. It is not expanded in memory,
    except over the reduced axes, or those after them, when it varies along only some of them.

    Args:
        x: Floats, integers or booleans. A scalar is a row of one.
        axis: An axis, several, or None for all. Only axes that are not adjacent cost a transpose.
        where: Boolean, True where an entry takes part. Broadcasts to `x`. A masked entry gives 0
            and gets a gradient of 0, even if it or its cotangent is NaN.
        dtype: The result's, such as float32 from bfloat16 inputs. By default that of a floating
            `x`, float64 for 64-bit integers, and else float32.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The probabilities, with the shape of `x`.

    Example:
        ```python
        where = jnp.array([[True, True, False], [False, False, False]])
        assert jk.softmax(jnp.ones((2, 3)), where=where).tolist() == [[0.5, 0.5, 0], [0, 0, 0]]
        ```
    """
    return _softmax(x, axis, where, dtype, implementation, log=False)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`x - logsumexp(x)` along any axes.

    A row that is fully masked, or all `-inf`, counts as masked throughout, and gives `-inf`. The
    kernels' dtypes and limits are those of `softmax`.

    Args:
        x: Floats, integers or booleans. A scalar is a row of one.
        axis: An axis, several, or None for all. Only axes that are not adjacent cost a transpose.
        where: Boolean, True where an entry takes part. Broadcasts to `x`. A masked entry gives
            `-inf` and gets a gradient of 0, even if it or its cotangent is NaN.
        dtype: The result's, such as float32 from bfloat16 inputs. By default that of a floating
            `x`, float64 for 64-bit integers, and else float32.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The log-probabilities, with the shape of `x`.

    Example:
        ```python
        logits = jax.random.normal(jax.random.key(0), (4, 100), jnp.bfloat16)
        log_probs = jk.log_softmax(logits, dtype=jnp.float32)
        assert jnp.allclose(jnp.exp(log_probs).sum(-1), 1, atol=1e-5)
        ```
    """
    return _softmax(x, axis, where, dtype, implementation, log=True)

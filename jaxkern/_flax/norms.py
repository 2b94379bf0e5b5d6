"""Flax's conventions for norms, which NNX and Linen share."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._mechanism.declaration import Implementation
from jaxkern._ops.common import arguments
from jaxkern._ops.rowwise import layer_norm, rms_norm


def _from_front(axes: int | Iterable[int], rank: int) -> list[int]:
    listed = axes if isinstance(axes, Iterable) else [axes]
    return sorted({int(axis) + rank * (axis < 0) for axis in listed})


def feature_shape(module: Any, x: jax.Array) -> tuple[int, ...]:
    """The shape of the module's weights."""
    return tuple(x.shape[axis] for axis in _from_front(module.feature_axes, x.ndim))


def uncovered(module: Any, x: jax.Array, mask: Any, has_weights: bool) -> str | None:
    """Why no kernel can serve a call of one of Flax's norm modules, if none can."""
    reduced = _from_front(module.reduction_axes, x.ndim)
    if mask is not None:
        return "the norm kernels take no mask"
    if module.axis_name is not None:
        return f"the norm kernels share no statistics along axis_name={module.axis_name!r}"
    if not 0 < len(reduced) <= x.ndim or reduced != list(range(x.ndim - len(reduced), x.ndim)):
        return (
            f"the norm kernels reduce the last axes, but reduction_axes={module.reduction_axes} "
            f"beside the shape {x.shape}"
        )
    if has_weights and not set(_from_front(module.feature_axes, x.ndim)) <= set(reduced):
        return (
            f"the norm kernels take weights along reduced axes, but feature_axes="
            f"{module.feature_axes} beside reduction_axes={module.reduction_axes}"
        )
    dtypes = (x.dtype, module.dtype, module.param_dtype if has_weights else None)
    if any(dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return "the norm kernels take no complex numbers"
    if not arguments.is_python_number(module.epsilon):
        return "the norm kernels take epsilon as a Python number"
    return None


def normalize(
    module: Any,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None = None,
    *,
    centers: bool,
    dtype: DTypeLike,
    implementation: Implementation,
) -> jax.Array:
    """The module's result in `dtype`, for a call that the kernels cover."""
    begin = _from_front(module.reduction_axes, x.ndim)[0]
    scale, bias = (None if w is None else _spread(w, module, x, begin) for w in (scale, bias))
    # A kernel's result has its input's dtype, and Flax rounds neither to the other's beforehand.
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    x = x.astype(jnp.promote_types(x.dtype if is_float else jnp.float32, dtype))
    options: dict[str, Any] = {
        "begin_axis": begin,
        "epsilon": module.epsilon,
        "implementation": implementation,
    }
    out = layer_norm(x, scale, bias, **options) if centers else rms_norm(x, scale, **options)
    return out.astype(dtype)


def _spread(weight: jax.Array, module: Any, x: jax.Array, begin: int) -> jax.Array:
    """A weight along the feature axes, repeated along the other reduced axes."""
    features = _from_front(module.feature_axes, x.ndim)
    shape = [x.shape[axis] if axis in features else 1 for axis in range(begin, x.ndim)]
    if weight.size != math.prod(shape):
        raise ValueError(
            f"The input must have the layer's {weight.size} features along feature_axes="
            f"{module.feature_axes}, but got the shape {x.shape}. Build the layer with "
            f"num_features={math.prod(shape)}."
        )
    return jnp.broadcast_to(weight.reshape(shape), x.shape[begin:])

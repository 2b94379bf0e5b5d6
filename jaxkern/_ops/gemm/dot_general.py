"""`fp8_dot_general`: any contraction without batch axes, as an fp8 `linear`."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxkern._mechanism import partitioning
from jaxkern._mechanism.declaration import Implementation
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm import fused
from jaxkern._ops.gemm.fp8 import PRECISION, checked_fp8
from jaxkern._ops.gemm.linear import apply_in_fp8
from jaxkern._ops.gemm.reference.kernels import Options

_DOT_GENERAL = dataclasses.replace(fused.LINEAR, name="fp8_dot_general")


def _summed_axes(lhs: jax.Array, rhs: jax.Array, numbers: Any) -> tuple[list[int], list[int]]:
    try:
        (left, right), (left_batch, right_batch) = (
            [list(map(operator.index, axes)) for axes in pair] for pair in numbers
        )
    except (TypeError, ValueError):
        raise TypeError(
            "dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
            f"rhs_batch)), but got {numbers!r}. Pass four sequences of Python ints."
        ) from None
    if left_batch or right_batch:
        raise ValueError(
            f"fp8_dot_general takes no batch axes, but got {left_batch} and {right_batch}. Map it "
            "over them with jax.vmap, or use jax.lax.dot_general."
        )
    pairs = (lhs, left), (rhs, right)
    are_axes = all(len(set(axes) & set(range(x.ndim))) == len(axes) for x, axes in pairs)
    if not are_axes or [lhs.shape[i] for i in left] != [rhs.shape[i] for i in right]:
        raise ValueError(
            f"The contracting axes must be distinct and pair equal sizes, but got {left} of "
            f"{lhs.shape} and {right} of {rhs.shape}. Count them from 0, in matching order."
        )
    return left, right


def _joined(x: jax.Array, start: int, count: int) -> jax.Array:
    """Makes one axis of that many. Only the first of them stays split over Explicit mesh axes."""
    if count == 0:
        return jnp.expand_dims(x, start)
    spec = partitioning.explicit_axes(x)
    if any(spec[start + 1 : start + count]):
        spec[start + 1 : start + count] = [()] * (count - 1)
        whole = PartitionSpec(*(axes or None for axes in spec))
        x = partitioning.moved_to(x, jax.typeof(x).sharding.update(spec=whole))
    return functools.reduce(partitioning.flatten, [start] * (count - 1), x)


def _other_axes(x: jax.Array, axes: Sequence[int]) -> list[int]:
    return [i for i in range(x.ndim) if i not in axes]


def fp8_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.dot_general` with DeepSeek-V3's block-scaled fp8, for Flax's `dot_general=`.

    The product and both of its gradients take operands rounded to e4m3, and sum in float32.
    Activations and cotangents have a scale for each run of 128 along the summed axis, which for the
    weight's gradient is the tokens. The weight has one for each 128 x 128 block. A scale is
    `max(abs(x)) / 448` of the array at hand, so there is no state. On normal inputs, each of the
    three is about 3.7% off.

    A run or block with a NaN or an infinity is NaN throughout. One whose scale would be below
    1.2e-38, such as one of zeros, is 0.

    The kernels need Hopper, whose tensor cores sum each run in about 14 bits. Other GPUs run the
    reference, with a `FallbackWarning`. It simulates the rounding in float32, and is slower than
    `jax.lax.dot_general`.

    The backward pass rounds under `"xla"` too. Forward mode and higher derivatives give each
    rounding the slope 1. Each device scales its own shard, which changes nothing where shards hold
    whole runs and blocks.

    Args:
        lhs: The activations: bfloat16, float16 or float32. Its free axes are the tokens.
        rhs: The weight. It is rounded as a matrix `[contracting axes, free axes]`.
        dimension_numbers: As in `jax.lax.dot_general`. Batch axes are refused.
        precision: Must be None.
        preferred_element_type: The result's dtype. By default, that of `lhs * rhs`.
        out_sharding: The result's, over Explicit mesh axes.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        The free axes of `lhs`, and then those of `rhs`.

    Example:
        ```python
        x, weight = jax.random.normal(jax.random.key(0), (2, 256, 256))
        y = jk.fp8_dot_general(x, weight, (((1,), (0,)), ((), ())))
        assert 0.02 < jnp.linalg.norm(y - x @ weight) / jnp.linalg.norm(y) < 0.045
        ```
    """
    implementation = arguments.implementation(implementation)
    lhs, rhs = arguments.floats("lhs", lhs), arguments.floats("rhs", rhs)
    left, right = _summed_axes(lhs, rhs, dimension_numbers)
    with jax.numpy_dtype_promotion("standard"):
        dtype = own = jnp.result_type(lhs, rhs)
        if preferred_element_type is not None:
            dtype = arguments.float_dtype("preferred_element_type", preferred_element_type)
        common = jnp.promote_types(own, dtype)
    checked_fp8(True, precision, {"lhs": lhs, "rhs": rhs, "preferred_element_type": dtype})

    tokens, outputs = _other_axes(lhs, left), _other_axes(rhs, right)
    x = _joined(lhs.transpose(tokens + left), len(tokens), len(left))
    weight = _joined(_joined(rhs.transpose(right + outputs), 0, len(right)), 1, len(outputs))
    operands = {"x": x.astype(common), "weight": weight.astype(common)}
    out = apply_in_fp8(_DOT_GENERAL, operands, Options(PRECISION, fp8=True), implementation)

    sizes = tuple(rhs.shape[i] for i in outputs)
    out = (partitioning.unflatten(out, -1, sizes) if sizes else out.squeeze(-1)).astype(dtype)
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)

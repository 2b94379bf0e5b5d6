"""The arguments of an LM head, which the functions that fuse it share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays, Shaped
from jaxkern._ops.common import arguments
from jaxkern._ops.loss.cross_entropy import uncovered as uncovered_logits


def checked_operands(x: Any, weight: Any, bias: Any) -> Arrays:
    x, weight = arguments.floats("x", x), arguments.floats("weight", weight)
    arguments.require_axes("x", x, 1, "[..., D]")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight must be [V, D] for x of shape [..., D], but got {weight.shape} and {x.shape}. "
            "Transpose a weight that is laid out as [D, V]."
        )
    if bias is None:
        return {"x": x, "weight": weight}
    bias = arguments.reals("bias", bias)
    fix = "Give each row of weight a bias, with -inf for classes that are padding"
    arguments.require_shape("bias", bias, weight.shape[:1], "one number per class", fix)
    return {"x": x, "weight": weight, "bias": bias}


def checked_chunk_size(value: Any) -> int | None:
    if value is not None and arguments.integer("chunk_size", value) < 1:
        raise ValueError(
            f"chunk_size must be positive, but got {value}. Pass a number of tokens, or None."
        )
    return None if value is None else int(value)


def gemm_dtype(operands: Shaped) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(operands["x"].dtype, operands["weight"].dtype)


def uncovered(operands: Shaped, options: Any) -> str | None:
    return uncovered_logits(gemm_dtype(operands), operands["weight"].shape[-2])

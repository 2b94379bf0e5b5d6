"""Both passes of `ragged_dot`, as compositions of grouped GEMMs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays, MeshAxes, Runner
from jaxkern._numerics import wide_dtype
from jaxkern._ops.gemm.block_scaled import gemms_for
from jaxkern._ops.gemm.kernels import Gemms
from jaxkern._ops.gemm.reference import groups, kernels


@dataclasses.dataclass(frozen=True)
class Options:
    precision: Any
    dtype: Any
    """The result's: that of the operands, or float32 beside 16 bits."""
    fp8: bool = False


def _gemms(run: Runner, operands: Arrays, options: Options) -> Gemms:
    layer = kernels.Options(options.precision, clears_rest=True, fp8=options.fp8)
    return gemms_for(run, layer, operands["group_sizes"])


def forward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    gemms, lhs, rhs = _gemms(run, operands, options), operands["lhs"], operands["rhs"]
    return {"out": gemms.matmul((lhs,), (rhs,), operands.get("bias"), options.dtype)}


def _terms(grad: jax.Array, dtype: Any) -> kernels.Parts:
    """Arrays of the operands' dtype that sum to the cotangent, which may be wider."""
    if grad.dtype == dtype:
        return (grad,)
    high = jax.lax.reduce_precision(grad, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return high.astype(dtype), jnp.where(jnp.isfinite(high), grad - high, 0).astype(dtype)


def backward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    gemms, lhs, rhs = _gemms(run, operands, options), operands["lhs"], operands["rhs"]
    if lhs.dtype == jnp.float16 != options.dtype and not options.fp8:
        # float16 lacks the cotangent's range.
        lhs, rhs = lhs.astype(options.dtype), rhs.astype(options.dtype)
    terms = (operands["out_grad"],) if options.fp8 else _terms(operands["out_grad"], lhs.dtype)
    dtype = lhs.dtype if len(terms) == 1 else wide_dtype(lhs)
    shared = tuple(map(gemms.operand, terms))
    grads = {
        "lhs_grad": gemms.matmul(shared, (rhs,) * len(terms), transposed=True),
        "rhs_grad": functools.reduce(jnp.add, (gemms.weight_grad(lhs, x, dtype) for x in shared)),
    }
    if "bias" in operands:
        grads["bias_grad"] = functools.reduce(jnp.add, map(gemms.bias_grad, terms))
    return grads


def own_sizes(operands: Arrays, mesh_axes: MeshAxes) -> Arrays:
    """The operands, with each group cut to this device's rows."""
    sizes, rows = operands["group_sizes"], operands["lhs"].shape[-2]
    ends = sizes.cumsum(-1, dtype=jnp.int32) - jax.lax.axis_index(mesh_axes) * rows
    own = ends.clip(0, rows) - (ends - sizes).clip(0, rows)
    fits = groups.fit(sizes, rows * jax.lax.axis_size(mesh_axes))
    return operands | {"group_sizes": jnp.where(fits[..., None], own, -1)}

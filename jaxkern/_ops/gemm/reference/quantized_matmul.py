"""The weight-only GEMM with its epilogue, a bias and an activation, in plain JAX.

    x [..., K]     the leaves of a weight [..., K, N]     bias, out [..., N]

The leaves and the bias have size 1 on any leading axis that shares them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, wide_dtype
from jaxkern._ops.gemm.reference import kernels
from jaxkern._ops.quantization import FORMATS, QuantizationOptions, reference_dequantize


@dataclasses.dataclass(frozen=True)
class Options:
    group_size: int | None
    """As in `QuantizationOptions`."""
    activation: str
    precision: Any
    format: str = "int8"
    rounds_weight: bool = False
    """Multiplies as a dense layer in the dtype of `x` does. Only the derivative asks for it."""
    gated: bool = False
    """Whether the columns are up's and a gate's, which leave half as many."""
    gate_first: bool = False


def activate(preactivation: jax.Array, options: Options) -> jax.Array:
    layer = kernels.Options(None, options.activation, options.gated, options.gate_first)
    return kernels.activate((preactivation,), layer)


def forward(operands: Arrays, options: Options) -> Arrays:
    wide = wide_dtype(*operands.values())
    dtype = operands["x"].dtype if options.rounds_weight else wide
    leaves = in_stored_order(operands | {"x": operands["x"].astype(dtype)})
    x = leaves["x"]
    padding = -x.shape[-1] % FORMATS[options.format].run
    to_wide = QuantizationOptions(options.group_size, wide, options.format, padding)
    weight = reference_dequantize(leaves, to_wide)["weight"]
    out = matmul(x, weight.astype(dtype), options, dtype).astype(wide)
    if "bias" in operands:
        out += operands["bias"]
    return {"out": activate(out, options)}


def in_stored_order(operands: Arrays) -> Arrays:
    """Moving x, and not the weight, lets a device that has all of x multiply by its own rows."""
    operands = dict(operands)
    if (order := operands.pop("order", None)) is not None:
        operands["x"] = jnp.take_along_axis(operands["x"], order, axis=-1)
    return operands


def matmul(x: jax.Array, weight: jax.Array, options: Options, dtype: Any) -> jax.Array:
    """Each row of `x` by its matrix, which is never repeated for the rows that share it."""
    # Without it, the reference would follow whatever precision is the default at lowering.
    precision = options.precision or jax.lax.Precision.DEFAULT
    out = jnp.matmul(x[..., None, :], weight, precision=precision, preferred_element_type=dtype)
    return out.squeeze(-2)

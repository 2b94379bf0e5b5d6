"""The weight-only int8 GEMM with its epilogue, a bias and an activation, in plain JAX.

    x [..., K]     values [..., K, N]     scales [..., G, N]     bias, out [..., N]

The weight and the bias have size 1 on any leading axis that shares them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, wide_dtype
from jaxkern._ops.pointwise import ACTIVATIONS
from jaxkern._ops.quantization import QuantizationOptions, reference_dequantize


@dataclasses.dataclass(frozen=True)
class Options:
    group_size: int | None
    """As in `QuantizationOptions`."""
    activation: str
    precision: Any
    rounds_weight: bool = False
    """Multiplies as a dense layer in the dtype of `x` does. Only the derivative asks for it."""


def forward(operands: Arrays, options: Options) -> Arrays:
    wide = wide_dtype(*operands.values())
    dtype = operands["x"].dtype if options.rounds_weight else wide
    weight = reference_dequantize(operands, QuantizationOptions(options.group_size, wide))
    out = matmul(operands["x"].astype(dtype), weight["weight"].astype(dtype), options, dtype)
    out = out.astype(wide)
    if "bias" in operands:
        out += operands["bias"]
    return {"out": ACTIVATIONS[options.activation](out)}


def matmul(x: jax.Array, weight: jax.Array, options: Options, dtype: Any) -> jax.Array:
    """Each row of `x` by its matrix, which is never repeated for the rows that share it."""
    # Without it, the reference would follow whatever precision is the default at lowering.
    precision = options.precision or jax.lax.Precision.DEFAULT
    out = jnp.matmul(x[..., None, :], weight, precision=precision, preferred_element_type=dtype)
    return out.squeeze(-2)

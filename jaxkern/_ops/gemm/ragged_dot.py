"""`ragged_dot`: the public function and the declaration of its primitives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkern._mechanism import linearization, primitive
from jaxkern._mechanism.declaration import (
    Body,
    Exchange,
    Implementation,
    MeshAxes,
    Operation,
    Pass,
)
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm import kernels, layers, passes
from jaxkern._ops.gemm.fp8 import PRECISION, checked_fp8, in_fp8
from jaxkern._ops.gemm.quantized_experts import with_leaves
from jaxkern._ops.gemm.reference import ragged_dot as reference
from jaxkern._ops.quantization import QuantizedWeight

_AXES = {
    "lhs": "rows features",
    "rhs": "groups features outputs",
    "bias": "groups outputs",
    "group_sizes": "groups",
    "out": "rows outputs",
}
_WEIGHTS = ("rhs", "bias")
_BODIES = [passes.bodies(x, _AXES, _WEIGHTS) for x in (reference.forward, reference.backward)]


def _row_parallel(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
    def on_own_rows(body: Body) -> Body:
        return lambda operands, options: body(reference.own_sizes(operands, mesh_axes), options)

    return [(on_own_rows(plain), on_own_rows(composite)) for plain, composite in _BODIES]


_RAGGED_DOT = primitive.register(
    Operation(
        name="ragged_dot",
        forward=Pass("jaxkern_ragged_dot_forward", _BODIES[0][0], composite=_BODIES[0][1]),
        backward=Pass("jaxkern_ragged_dot_backward", _BODIES[1][0], composite=_BODIES[1][1]),
        axes=_AXES,
        independent={"outputs"},
        exchange=Exchange("rows", _row_parallel),
        broadcast=_WEIGHTS,
        results=lambda operands, options: {"out": options.dtype},
        recomputes=True,
        required={"out_grad"},
        uncovered=kernels.uncovered,
        kernels=passes.KERNELS,
    )
)


def _common_dtype(lhs: jax.Array, rhs: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return (
            lhs.dtype
            if isinstance(rhs, QuantizedWeight)
            else jnp.promote_types(lhs.dtype, rhs.dtype)
        )


def _cast(operands: dict[str, Any], dtype: Any) -> dict[str, Any]:
    arrays = (name for name in ("lhs", "rhs") if not isinstance(operands[name], QuantizedWeight))
    return operands | {name: operands[name].astype(dtype) for name in arrays}


def _checked(lhs: Any, rhs: Any, group_sizes: Any, bias: Any) -> dict[str, Any]:
    lhs, rhs = arguments.floats("lhs", lhs), layers.checked_weight("rhs", rhs)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"lhs and rhs must be [M, K] and [G, K, N], but got {lhs.shape} and {rhs.shape}. "
            "Flatten the rows of lhs, and transpose matrices that are laid out as [N, K]."
        )
    sizes = arguments.saturated_int32("group_sizes", group_sizes)
    fix = "Give each matrix a size, with 0 for an empty group"
    arguments.require_shape("group_sizes", sizes, rhs.shape[:1], "one for each matrix of rhs", fix)
    operands = {"lhs": lhs, "rhs": rhs, "group_sizes": sizes}
    if bias is not None:
        operands["bias"] = arguments.reals("bias", bias)
        meaning, fix = "a row for each matrix of rhs", "Pass the biases of the same layers as rhs"
        arguments.require_shape("bias", operands["bias"], rhs.shape[::2], meaning, fix)
    return operands


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedWeight,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    bias: ArrayLike | None = None,
    fp8: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """A grouped GEMM, as `jax.lax.ragged_dot`: group `g` multiplies its rows by `rhs[g]`.

    The sizes stay on the device, may be 0 and need no alignment. Rows past the last group give 0,
    get a gradient of 0 and reach nothing, whatever they hold. A negative size, or a sum above `M`,
    makes the result and the gradients NaN.

    The kernels take bfloat16, float16 and float32, and sum in float32 and in a fixed order. `K` and
    `N` cost a padded copy unless they are multiples of 8. A float32 result of 16-bit operands makes
    the backward pass slower, since its cotangent is not rounded to 16 bits.

    A quantized `rhs`, in any format, is read in place while the mean group has up to 128 rows (64
    in float32), and only where a group has rows. More rows, `vmap`, a `K` or `N` that needs padding
    and the backward pass dequantize every matrix, to the dtype of `lhs`. No copy outlives a pass.

    With `fp8`, the gradient of `rhs` counts a group's runs of 128 rows from its first.

    Devices may split `M` or `N`. They gather `K` and the groups: `moe_mlp` leaves experts in place.

    Args:
        lhs: `[M, K]`, sorted by group.
        rhs: `[G, K, N]`: an array or a `QuantizedWeight`.
        group_sizes: `[G]`, of any integer dtype. Group `g` owns the next `group_sizes[g]` rows.
        precision: For float32, as in `jnp.dot`. TF32 on a GPU, unless `"highest"`.
        preferred_element_type: The result's dtype. By default, that of `lhs @ rhs[g]`, or that of
            `lhs` beside a quantized `rhs`.
        bias: `[G, N]`, of any floating dtype.
        fp8: Round the operands of every product to e4m3, as `fp8_dot_general` describes.
            Refused beside float64, a `precision`, or a quantized weight of another format.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `[M, N]`.

    Example:
        ```python
        lhs, rhs = jnp.ones((4, 8)), jnp.stack([jnp.ones((8, 8)), 2 * jnp.ones((8, 8))])
        out = jk.ragged_dot(lhs, rhs, jnp.array([1, 2]))
        assert out[:, 0].tolist() == [8, 16, 16, 0]
        ```
    """
    implementation = arguments.implementation(implementation)
    operands = _checked(lhs, rhs, group_sizes, bias)
    own = dtype = _common_dtype(operands["lhs"], operands["rhs"])
    if preferred_element_type is not None:
        dtype = arguments.float_dtype("preferred_element_type", preferred_element_type)
    fp8 = checked_fp8(fp8, precision, operands | {"preferred_element_type": dtype})
    operands = _cast(operands, dtype if dtype == jnp.float64 else own)
    summed = own if dtype == own else wide_dtype(operands["lhs"])
    precision = PRECISION if fp8 else arguments.precision(precision, own)
    options = reference.Options(precision, summed, fp8)
    operation = in_fp8(_RAGGED_DOT, operands) if fp8 else _RAGGED_DOT
    operation, operands = with_leaves(operation, operands, wide_dtype(operands["lhs"]))
    return linearization.apply(operation, operands, options, implementation).astype(dtype)

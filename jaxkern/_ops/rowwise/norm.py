"""The four norms: the public functions and the declaration of their primitives."""

import dataclasses
import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import fallback, flattening, pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Operation, Pass, Shaped
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.rowwise import norm_buffers
from jaxkern._ops.rowwise.reference import norm as reference


def _results(operands: Shaped, options: reference.Options) -> dict[str, Any]:
    results = {"out": operands["x"].dtype}
    if "residual" in operands:
        results["total"] = operands["residual"].dtype
    statistics = ("mean", "variance") if options.centers else ("variance",)
    return results | dict.fromkeys(statistics, wide_dtype(*operands.values()))


def _saved(operands: Shaped, options: reference.Options) -> tuple[str, ...]:
    return ("total" if "residual" in operands else "x", "scale", "mean", "variance")


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    leading = rows.main(operands).shape[:-1]
    count = rows.groups(operands, ("scale", "bias", "input_bias"), leading)
    if count >= _TOO_MANY_GROUPS:
        return f"the kernels take fewer than 2**29 broadcast or mapped weights, but got {count}"
    return rows.uncovered(operands, options)


_TOO_MANY_GROUPS = 2**29
_ROWS = ("x", "residual", "total", "scale", "bias", "input_bias", "out")

LAYER_NORM = primitive.register(
    Operation(
        name="layer_norm",
        forward=Pass("jaxkern_norm_forward", reference.forward, rows.workspace),
        backward=Pass(
            "jaxkern_norm_backward",
            reference.backward,
            norm_buffers.workspace,
            adapter=norm_buffers.adapt,
        ),
        axes=dict.fromkeys(_ROWS, "width") | {"mean": "", "variance": ""},
        broadcast={"scale", "bias", "input_bias"},
        results=_results,
        saved=_saved,
        required={"out", "total", "x_grad", "out_grad"},
        equal_grads={"residual_grad": "x_grad"},
        uncovered=_uncovered,
        attributes=rows.attributes,
    )
)
RMS_NORM, ADD_LAYER_NORM, ADD_RMS_NORM = (
    primitive.register(dataclasses.replace(LAYER_NORM, name=name))
    for name in ("rms_norm", "add_layer_norm", "add_rms_norm")
)


def _weight(name: str, value: Any, shape: tuple[int, ...], begin: int) -> jax.Array:
    """With the rank of `x`, and never expanded."""
    value, covered = arguments.reals(name, value), shape[begin:]
    if value.shape in (covered, (math.prod(covered),)):
        return arguments.with_batch_axes(value.reshape(covered), begin)
    may_broadcast = name != "input_bias"
    if may_broadcast and value.ndim == len(shape):
        return arguments.broadcastable(name, value, shape, "the shape of x")
    rule = f", or be flat, {(math.prod(covered),)}" if len(covered) > 1 else ""
    fix = "Pass one number for each element that is normalized together"
    if may_broadcast:
        rule += ", or have the rank of x and broadcast to it"
        fix += ", or add axes of size 1 where rows share it"
    raise ValueError(
        f"{name} must have the shape {covered} of the normalized axes{rule}, but got "
        f"{value.shape} beside x of shape {shape}. "
        f"{arguments.shape_fix(name, value.shape, covered, fix)}."
    )


def _with_offset(operands: Arrays, scale_offset: Any) -> Arrays:
    if (offset := arguments.number("scale_offset", scale_offset)) == 0:
        return operands
    if "scale" not in operands:
        raise ValueError(
            f"scale_offset is added to scale, but got scale_offset={offset} and no scale. "
            "Pass a scale, or leave scale_offset out."
        )
    return operands | {"scale": operands["scale"].astype(wide_dtype(*operands.values())) + offset}


def _as_wide_as_rows(
    function: str, operands: Arrays, begin: int, implementation: Implementation
) -> tuple[Arrays, Implementation]:
    """Repeats weights along the normalized axes, which the kernels read in full."""
    x, operands = operands["x"], dict(operands)
    for name, weight in operands.items():
        shape = weight.shape[:begin] + x.shape[begin:]
        if weight.shape == shape:
            continue
        if shape == x.shape and 0 not in shape and any(size != 1 for size in shape[:begin]):
            cause = (
                f"the kernels read whole rows of weights, so {name} of the shape {weight.shape} "
                f"would have to be repeated to that of x, {x.shape}"
            )
            weight, implementation = fallback.mark(weight, function, cause, implementation), "xla"
        # Widened first, so that its gradient is summed in the wide type.
        operands[name] = jnp.broadcast_to(weight.astype(wide_dtype(*operands.values())), shape)
    return operands, implementation


def _norm(
    operation: Operation,
    outputs: tuple[str, ...],
    x: Any,
    residual: Any,
    weights: dict[str, Any],
    begin_axis: Any,
    epsilon: Any,
    implementation: Any,
    scale_offset: Any = 0.0,
) -> tuple[jax.Array, ...]:
    implementation = arguments.implementation(implementation)
    x = arguments.floats("x", x)
    arguments.require_axes("x", x, 1, "[..., W]")
    begin = arguments.axis("begin_axis", begin_axis, x.shape)
    operands: Arrays = {"x": x}
    if "total" in outputs:
        operands["residual"] = arguments.floats("residual", residual)
        fix = "Pass the stream that x is added to; a bias goes in input_bias"
        arguments.require_shape("residual", operands["residual"], x.shape, "that of x", fix)
    for name, value in weights.items():
        if value is not None:
            operands[name] = _weight(name, value, x.shape, begin)
    operands = _with_offset(operands, scale_offset)
    operands, implementation = _as_wide_as_rows(operation.name, operands, begin, implementation)
    centers = operation in (LAYER_NORM, ADD_LAYER_NORM)
    options = reference.Options(centers, arguments.non_negative("epsilon", epsilon))
    operation = flattening.spread(operation, width=x.ndim - begin)
    return pairing.apply(operation, operands, options, implementation, outputs)


@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    return_stats: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    return_stats: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


def layer_norm(  # type: ignore[misc]  # The overloads abbreviate the options.
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    begin_axis: int = -1,
    epsilon: float = 1e-6,
    return_stats: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the axes from `begin_axis` on.

    The variance stays accurate when the mean is far larger than the spread, and a constant row
    gives exactly `bias`. A row whose sum of squares overflows gives NaN, as does its gradient. In
    float32 and the 16-bit dtypes that takes elements of about `2e19 / sqrt(width)`. Weight
    gradients are reduced in a fixed order, so they repeat bit for bit.

    The kernels take bfloat16, float16, float32 and float64 in any mix, and fewer than `2**30`
    elements in a row. A weight that is mapped or broadcast may vary along at most four separate
    runs of leading axes. Up to the last of those, `x` must have fewer than `2**29` entries. A
    weight for each row, with size 1 on a normalized axis, has no kernel.

    Args:
        x: An array with at least one axis.
        scale: Has the shape of the normalized axes, or is flat. Or has the rank of `x` and
            broadcasts to it, like `[B, 1, D]` (adaLN) or `[1, 1, H, D]`. Any floating dtype.
        bias: Like `scale`.
        begin_axis: The first of the normalized axes.
        epsilon: Added to the variance.
        return_stats: Also return the mean and the variance. They have the shape of the leading
            axes, are float32 or wider, and are differentiable. The variance is biased and lacks
            `epsilon`. An empty row gives 0 for both.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        An array `y` with the shape and dtype of `x`. With `return_stats`, `(y, mean, variance)`.

    Example:
        ```python
        x = 5 + 3 * jax.random.normal(jax.random.key(0), (4, 64))
        y, mean, variance = jk.layer_norm(x, jnp.ones(64), jnp.zeros(64), return_stats=True)
        assert jnp.allclose(y.std(-1), 1, atol=1e-4) and jnp.allclose(mean, x.mean(-1))

        tokens, shift = x.reshape(2, 2, 64), jnp.arange(2.0).repeat(64).reshape(2, 1, 64)
        y = jk.layer_norm(tokens, bias=shift)  # One for each batch entry.
        assert jnp.allclose(y.mean((1, 2)), jnp.arange(2), atol=1e-4)
        ```
    """
    stats = ("mean", "variance") if arguments.flag("return_stats", return_stats) else ()
    weights = {"scale": scale, "bias": bias}
    results = _norm(
        LAYER_NORM, ("out", *stats), x, None, weights, begin_axis, epsilon, implementation
    )
    return results if stats else results[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    scale_offset: float = 0.0,
    begin_axis: int = -1,
    epsilon: float = 1e-6,
    implementation: Implementation = None,
) -> jax.Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * (scale_offset + scale)`, over axes from `begin_axis`.

    Overflow, the weight's gradient, and the kernels' dtypes and limits are as in `layer_norm`.

    Args:
        x: An array with at least one axis.
        scale: Has the shape of the normalized axes, or is flat. Or has the rank of `x` and
            broadcasts to it, like `[B, 1, D]` or `[1, 1, H, D]`. Any floating dtype.
        scale_offset: Added to `scale` in float32 or wider. 1 gives Gemma's `1 + scale`.
        begin_axis: The first of the normalized axes.
        epsilon: Added to the mean square.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        ```python
        x = jax.random.normal(jax.random.key(0), (4, 64))
        y = jk.rms_norm(x, jnp.full(64, 2.0))
        assert jnp.allclose((y**2).mean(-1), 4, atol=1e-3)
        assert jnp.allclose(jk.rms_norm(x, jnp.ones(64), scale_offset=1), y)
        ```
    """
    weights = {"scale": scale}
    (out,) = _norm(
        RMS_NORM, ("out",), x, None, weights, begin_axis, epsilon, implementation, scale_offset
    )
    return out


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    input_bias: ArrayLike | None = None,
    epsilon: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`total = x + residual + input_bias` and its layer norm over the last axis, in one pass.

    Accuracy, overflow, and the kernels' dtypes and limits are as in `layer_norm`.

    Args:
        x: `[..., W]`.
        residual: The residual stream, with the shape of `x` and any floating dtype. So a float32
            stream can run under bfloat16 activations.
        scale: `[W]`, or an array of the rank of `x` that broadcasts to it. Any floating dtype.
        bias: Like `scale`, added after the norm.
        input_bias: `[W]`, of any floating dtype, added before it.
        epsilon: Added to the variance.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `(normed, total)`. `total` has the dtype of `residual`. `normed` is the norm of `total` as
            it is returned, in the dtype of `x`.

    Example:
        ```python
        x, residual = jax.random.normal(jax.random.key(0), (2, 4, 64))
        normed, total = jk.add_layer_norm(x, residual)
        assert jnp.allclose(total, x + residual)
        assert jnp.allclose(normed, jk.layer_norm(total), atol=1e-5)
        ```
    """
    weights = {"scale": scale, "bias": bias, "input_bias": input_bias}
    normed, total = _norm(
        ADD_LAYER_NORM, ("out", "total"), x, residual, weights, -1, epsilon, implementation
    )
    return normed, total


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    scale_offset: float = 0.0,
    epsilon: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`total = x + residual` and its RMS norm over the last axis, in one pass.

    Overflow, the weight's gradient, and the kernels' dtypes and limits are as in `layer_norm`.

    Args:
        x: `[..., W]`.
        residual: The residual stream, with the shape of `x` and any floating dtype.
        scale: `[W]`, or an array of the rank of `x` that broadcasts to it. Any floating dtype.
        scale_offset: Added to `scale` in float32 or wider. 1 gives Gemma's `1 + scale`.
        epsilon: Added to the mean square.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `(normed, total)`. `total` has the dtype of `residual`. `normed` is the norm of `total` as
            it is returned, in the dtype of `x`.

    Example:
        ```python
        x = jax.random.normal(jax.random.key(0), (4, 64), jnp.bfloat16)
        stream = jnp.ones((4, 64), jnp.float32)
        normed, stream = jk.add_rms_norm(x, stream, jnp.ones(64))
        assert (normed.dtype, stream.dtype) == (jnp.bfloat16, jnp.float32)
        ```
    """
    outputs, weights = ("out", "total"), {"scale": scale}
    normed, total = _norm(
        ADD_RMS_NORM, outputs, x, residual, weights, -1, epsilon, implementation, scale_offset
    )
    return normed, total

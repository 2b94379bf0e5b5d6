"""`linear_cross_entropy`: the public function and the declaration of its primitives."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import primitive, weighted_sum
from jaxkern._mechanism.declaration import (
    Arrays,
    Body,
    Exchange,
    Implementation,
    MeshAxes,
    Operation,
    Pass,
    Shaped,
)
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments
from jaxkern._ops.loss import cross_entropy
from jaxkern._ops.loss.reference import linear_cross_entropy as reference
from jaxkern._ops.loss.reference import vocab_parallel
from jaxkern._ops.loss.reference.cross_entropy import LossPass

Reduction = Literal["none", "sum", "mean"]


def _bodies(plain: LossPass, kernel: LossPass) -> list[tuple[Body, Body]]:
    """Both passes, around cross entropy's forward pass in plain JAX and in its kernels."""
    return [
        (functools.partial(body, loss_pass=plain), functools.partial(body, loss_pass=kernel))
        for body in (reference.forward, reference.backward)
    ]


def _vocab_parallel(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
    plain, kernels = vocab_parallel.Passes(mesh_axes), cross_entropy.split_kernels(mesh_axes)
    return _bodies(plain.forward, kernels.forward)


def _logits_dtype(operands: Shaped) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(operands["x"].dtype, operands["weight"].dtype)


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    return cross_entropy.uncovered(_logits_dtype(operands), operands["weight"].shape[-2])


_OPERANDS = {"x": "features", "weight": "classes features", "bias": "classes", "labels": ""}
_LOSS_KERNEL = functools.partial(cross_entropy.run_kernel, outputs=("loss", "logits_grad"))
_FORWARD, _BACKWARD = _bodies(cross_entropy.CROSS_ENTROPY.forward.reference, _LOSS_KERNEL)

LINEAR_CROSS_ENTROPY = primitive.register(
    Operation(
        name="linear_cross_entropy",
        forward=Pass("jaxkern_linear_cross_entropy_forward", _FORWARD[0], composite=_FORWARD[1]),
        backward=Pass(
            "jaxkern_linear_cross_entropy_backward", _BACKWARD[0], composite=_BACKWARD[1]
        ),
        axes=_OPERANDS | {"loss": ""},
        exchange=Exchange("classes", _vocab_parallel),
        broadcast={"weight", "bias"},
        results=lambda operands, _: {"loss": wide_dtype(operands["x"], operands["weight"])},
        saved=lambda operands, options: _OPERANDS,
        recomputes=True,
        required={"loss_grad"},
        uncovered=_uncovered,
        attributes=lambda options: {},
    )
)


def _linear_operands(x: Any, weight: Any, bias: Any) -> Arrays:
    x, weight = arguments.floats("x", x), arguments.floats("weight", weight)
    arguments.require_axes("x", x, 1, "[..., D]")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight must be [V, D] for x of shape [..., D], but got {weight.shape} and {x.shape}. "
            "Transpose a weight that is laid out as [D, V]."
        )
    shared = {"weight": weight}
    if bias is not None:
        shared["bias"] = arguments.reals("bias", bias)
        fix = "Give each row of weight a bias, with -inf for classes that are padding"
        meaning = "one number per class"
        arguments.require_shape("bias", shared["bias"], weight.shape[:1], meaning, fix)
    return {"x": x} | {name: arguments.with_batch_axes(shared[name], x.ndim - 1) for name in shared}


def _token_weights(value: Any, counted: jax.Array, dtype: Any) -> jax.Array:
    """Each token's weight, and 0 for ignored tokens."""
    if value is None:
        return counted.astype(dtype)
    value = arguments.array("token_weights", value)
    value = jnp.asarray(value) if value.dtype == bool else arguments.reals("token_weights", value)
    fix = "Give each label a weight; for weights per class, pass class_weights[labels]"
    arguments.require_shape("token_weights", value, counted.shape, "one weight per token", fix)
    return jnp.where(counted, value.astype(dtype), 0)


def _chunk_size(value: Any) -> int | None:
    if value is not None and arguments.integer("chunk_size", value) < 1:
        raise ValueError(
            f"chunk_size must be positive, but got {value}. Pass a number of tokens, or None."
        )
    return None if value is None else int(value)


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    axis_name: str | tuple[str, ...] | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The `cross_entropy` of `x @ weight.T + bias`, holding the logits of one chunk at a time.

    The logits have the dtype of `x @ weight.T`, so cast a float32 weight to get 16-bit products.

    Args:
        x: `[..., D]`.
        weight: `[V, D]`.
        labels: `[...]`, integers.
        bias: `[V]`. A class at `-inf` does not exist.
        token_weights: `[...]`. Multiplies each token's loss. A token of weight 0 adds nothing to
            the loss or the gradients, whatever its label and its `x` hold.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides the sum by the summed magnitudes of
            the weights of the tokens that are not ignored, and gives 0 if all are 0. `"none"` has
            to compute the logits again for the weight's gradient.
        ignore_index: As in `cross_entropy`, like the next three.
        label_smoothing: The share of the target to spread over all classes.
        z_loss: The weight of the squared log of the softmax denominator.
        softcap: Turns a logit `s` into `softcap * tanh(s / softcap)`.
        chunk_size: Tokens per chunk on each device. By default a quarter of them, kept between
            1,024 and 2,048. With gradients, a wider `D` takes the place of 2,048, up to 4,096.
        precision: For float32 products, as in `jnp.dot`.
        axis_name: Inside `shard_map`, the mesh axes that split `V` in `weight` and `bias`. Their
            devices hold the same tokens and labels, which count over all classes.
        implementation: None runs the kernel on an NVIDIA GPU and the reference elsewhere.
            `"xla"` always runs the reference. `"cuda"` runs the kernel or raises.

    Returns:
        A scalar, or `[...]` under `"none"`, in float32 or wider.
    """
    implementation = arguments.implementation(implementation)
    if not isinstance(reduction, str) or reduction not in ("none", "sum", "mean"):
        raise ValueError(
            f'reduction must be "none", "sum" or "mean", but got {reduction!r}. '
            'Pass "none" for one loss per token.'
        )
    operands = _linear_operands(x, weight, bias)
    tokens = operands["x"].shape[:-1]
    operands["labels"], loss_options = cross_entropy.labels_and_options(
        labels, tokens, ignore_index, label_smoothing, z_loss, softcap
    )
    precision = arguments.precision(precision, _logits_dtype(operands))
    options = reference.Options(loss_options, len(tokens), _chunk_size(chunk_size), precision)
    counted = operands["labels"] != loss_options.ignore_index
    weights = _token_weights(token_weights, counted, wide_dtype(operands["x"], operands["weight"]))
    mesh_axes = arguments.manual_axes("axis_name", axis_name)
    operation = cross_entropy.for_piece(
        LINEAR_CROSS_ENTROPY, mesh_axes, operands["weight"].shape[-2]
    )

    if reduction == "mean":
        total = abs(weights).sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    reduced = 0 if reduction == "none" else len(tokens)
    loss = weighted_sum.apply(operation, operands, weights, reduced, options, implementation)
    return cross_entropy.sum_shares(loss, mesh_axes)

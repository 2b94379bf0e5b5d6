"""`cross_entropy`: the public function and the declaration of its primitives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import _jax_internals
from jaxkern._mechanism import dispatch, pairing, primitive
from jaxkern._mechanism.declaration import (
    Arrays,
    Body,
    Call,
    Exchange,
    Implementation,
    MeshAxes,
    Operation,
    Pass,
    Result,
    Shaped,
)
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.loss.reference import cross_entropy as reference
from jaxkern._ops.loss.reference import vocab_parallel

_STATISTICS = ("maximum", "log_sum", "class_count")
_PER_ROW = ("loss", *_STATISTICS)

# What labels become when int32 cannot hold them or `ignore_index`.
_IGNORED, _OUT_OF_RANGE = -1, -2


def uncovered(dtype: np.dtype, classes: int) -> str | None:
    if dtype == jnp.float64:
        return "the kernels take bfloat16, float16 or float32, but the logits are float64"
    return rows.too_long(classes)


def _results(operands: Shaped, options: reference.Options) -> dict[str, Any]:
    logits = operands["logits"]
    fused = {"logits_grad": logits.dtype} if "loss_grad" in operands else {}
    names = [x for x in _PER_ROW if x != "class_count" or options.label_smoothing]
    return dict.fromkeys(names, wide_dtype(logits)) | fused


def run_kernel(
    operands: Arrays, options: reference.Options, outputs: tuple[str, ...], backward: bool = False
) -> Arrays:
    """One of the kernels on one device's arrays, for a composite pass."""
    dtypes = _results(operands, options)
    results = tuple(Result(name, dtypes[name]) for name in outputs if name in dtypes)
    direction, names = CROSS_ENTROPY.passes[backward], CROSS_ENTROPY.in_order(operands)
    call = Call(CROSS_ENTROPY, direction, names, results, options, "cuda")
    arrays = _jax_internals.match_varying_axes([operands[name] for name in names])
    return {x.name: y for x, y in zip(results, dispatch.run_kernel(call, *arrays), strict=True)}


def split_kernels(mesh_axes: MeshAxes) -> vocab_parallel.Passes:
    return vocab_parallel.Passes(
        mesh_axes,
        functools.partial(run_kernel, outputs=_PER_ROW),
        functools.partial(run_kernel, outputs=("logits_grad",), backward=True),
    )


def _vocab_parallel(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
    plain, kernels = vocab_parallel.Passes(mesh_axes), split_kernels(mesh_axes)
    return [(plain.forward, kernels.forward), (plain.backward, kernels.backward)]


CROSS_ENTROPY: Operation = primitive.register(
    Operation(
        name="cross_entropy",
        forward=Pass(
            "jaxkern_cross_entropy_forward",
            reference.forward,
            rows.workspace,
            aliases={"logits_grad": "logits"},
        ),
        backward=Pass("jaxkern_cross_entropy_backward", reference.backward, rows.workspace),
        axes={"logits": "classes", "labels": ""} | dict.fromkeys(_PER_ROW, ""),
        exchange=Exchange("classes", _vocab_parallel, _STATISTICS),
        results=_results,
        saved=lambda operands, options: ("logits", "labels", *_STATISTICS),
        required={"loss", "logits_grad", "loss_grad"},
        uncovered=lambda operands, _: uncovered(
            operands["logits"].dtype, operands["logits"].shape[-1]
        ),
        attributes=rows.attributes,
    )
)


def for_piece(operation: Operation, mesh_axes: MeshAxes, classes: int) -> Operation:
    """Either loss's operation on the caller's piece of the classes, if it is not all of them."""
    is_whole = not mesh_axes or jax.lax.axis_size(mesh_axes) == 1 or classes == 0
    return operation if is_whole else operation.on_shard(mesh_axes)


def sum_shares(loss: jax.Array, mesh_axes: MeshAxes) -> jax.Array:
    return jax.lax.psum(loss, mesh_axes) if mesh_axes else loss


def _as_int32(labels: Any, ignore_index: int) -> tuple[jax.Array, int]:
    """Labels and an `ignore_index` in int32 that ignore, select and miss as those given do."""
    limits = jnp.iinfo(labels.dtype)
    fits = arguments.INT32_MIN <= ignore_index <= arguments.INT32_MAX
    if fits and limits.max <= arguments.INT32_MAX:
        return jnp.asarray(labels.astype(np.int32)), ignore_index
    saturated = arguments.saturated_int32("labels", labels)
    narrow = jnp.where(saturated < 0, _OUT_OF_RANGE, saturated)
    if limits.min <= ignore_index <= limits.max:
        narrow = jnp.where(labels == labels.dtype.type(ignore_index), _IGNORED, narrow)
    return narrow, _IGNORED


def labels_and_options(
    labels: Any,
    shape: tuple[int, ...],
    ignore_index: Any,
    label_smoothing: Any,
    z_loss: Any,
    softcap: Any,
) -> tuple[jax.Array, reference.Options]:
    labels = arguments.integers("labels", labels)
    fix = "Give every row a label, with ignore_index for padding, and argmax for one-hot targets"
    arguments.require_shape("labels", labels, shape, "one class index per row", fix)
    labels, ignore_index = _as_int32(labels, arguments.integer("ignore_index", ignore_index))
    if not 0 <= arguments.number("label_smoothing", label_smoothing) <= 1:
        raise ValueError(
            f"label_smoothing must lie in [0, 1], but got {label_smoothing}. Pass the share of "
            "the target to spread over all classes, or 0 for none."
        )
    z_loss, softcap = arguments.non_negative("z_loss", z_loss), arguments.softcap(softcap)
    return labels, reference.Options(ignore_index, float(label_smoothing), z_loss, softcap)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    axis_name: str | tuple[str, ...] | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The loss of each row of logits against its label.

    With `p = softmax(logits)` after the softcap, it is
    `(1 - label_smoothing) * -log p[label] + label_smoothing * mean(-log p)`, plus
    `z_loss * logsumexp(logits) ** 2`. A class at `-inf` does not exist: the softcap leaves it
    there, and the mean leaves it out. A row whose cotangent is 0 gets a gradient of 0, whatever
    it holds.

    Args:
        logits: `[..., V]`.
        labels: `[...]`, integers. One outside `[0, V)` gives its row a loss and gradient of NaN.
        ignore_index: Rows with this label give a loss and gradient of 0, whatever they hold.
        label_smoothing: The share of the target to spread over all classes, in `[0, 1]`.
        z_loss: The weight of the squared log of the softmax denominator.
        softcap: Turns a logit `s` into `softcap * tanh(s / softcap)`.
        axis_name: Inside `shard_map`, the mesh axes that split `V`. Their devices hold the same
            rows and labels, which count over all classes. Sharded `jit` needs no such argument.
        implementation: None runs the kernel on an NVIDIA GPU and the reference elsewhere.
            `"xla"` always runs the reference. `"cuda"` runs the kernel or raises.

    Returns:
        The losses, `[...]`, in float32 or wider.
    """
    implementation = arguments.implementation(implementation)
    logits = arguments.floats("logits", logits)
    arguments.require_axes("logits", logits, 1, "[..., V]")
    labels, options = labels_and_options(
        labels, logits.shape[:-1], ignore_index, label_smoothing, z_loss, softcap
    )
    operands = {"logits": logits, "labels": labels}
    mesh_axes = arguments.manual_axes("axis_name", axis_name)
    operation = for_piece(CROSS_ENTROPY, mesh_axes, logits.shape[-1])
    (loss,) = pairing.apply(operation, operands, options, implementation, ("loss",))
    return sum_shares(loss, mesh_axes)

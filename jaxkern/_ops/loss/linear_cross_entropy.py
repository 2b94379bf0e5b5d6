"""`linear_cross_entropy`: the public function and the declaration of its primitives."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import dispatch, partitioning, primitive, weighted_sum
from jaxkern._mechanism.declaration import (
    Arrays,
    Body,
    Exchange,
    Implementation,
    MeshAxes,
    Operation,
    Pass,
)
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm import ALIGNMENT, rivals_xla
from jaxkern._ops.loss import head
from jaxkern._ops.loss.cross_entropy import (
    CROSS_ENTROPY,
    all_reduce,
    for_shard,
    labels_and_options,
    run_kernel,
    split_kernels,
)
from jaxkern._ops.loss.reference import linear_cross_entropy as reference
from jaxkern._ops.loss.reference import segments, vocab_parallel
from jaxkern._ops.loss.reference.cross_entropy import LossPass
from jaxkern._ops.loss.reference.head_kernels import KERNELS

Reduction = Literal["none", "sum", "mean"]


def _on_gpu(
    loss_kernel: Callable[[Any], LossPass], mesh_axes: MeshAxes, operands: Arrays, options: Any
) -> Arrays:
    """Where XLA's GEMM is much the faster, it writes float32 logits for the loss kernel."""
    weight = operands["weight"]
    if rivals_xla(weight.dtype) and weight.shape[-1] % ALIGNMENT == 0:
        return segments.Head(dispatch.on_gpu, mesh_axes).cross_entropy(operands, options)
    return reference.through_logits(loss_kernel(weight.dtype), operands, options)


def _bodies(mesh_axes: MeshAxes = ()) -> list[tuple[Body, Body]]:
    def loss_kernel(dtype: Any) -> LossPass:
        if mesh_axes:
            return split_kernels(mesh_axes, dtype).forward
        return functools.partial(run_kernel, outputs=("loss", "logits_grad"), grad_dtype=dtype)

    plain = (
        vocab_parallel.Passes(mesh_axes).forward if mesh_axes else CROSS_ENTROPY.forward.reference
    )
    plain_head = functools.partial(reference.through_logits, plain)
    gpu_head = functools.partial(_on_gpu, loss_kernel, mesh_axes)
    return [
        (functools.partial(body, head=plain_head), functools.partial(body, head=gpu_head))
        for body in (reference.forward, reference.backward)
    ]


_OPERANDS = {"x": "features", "weight": "classes features", "bias": "classes", "labels": ""}
_FORWARD, _BACKWARD = _bodies()

LINEAR_CROSS_ENTROPY = primitive.register(
    Operation(
        name="linear_cross_entropy",
        forward=Pass("jaxkern_linear_cross_entropy_forward", _FORWARD[0], composite=_FORWARD[1]),
        backward=Pass(
            "jaxkern_linear_cross_entropy_backward", _BACKWARD[0], composite=_BACKWARD[1]
        ),
        axes=_OPERANDS | {"loss": ""},
        exchange=Exchange("classes", _bodies),
        broadcast={"weight", "bias"},
        results=lambda operands, _: {"loss": wide_dtype(operands["x"], operands["weight"])},
        saved=lambda operands, options: _OPERANDS,
        recomputes=True,
        required={"loss_grad"},
        uncovered=head.uncovered,
        kernels=KERNELS,
    )
)


def _token_weights(value: Any, counted: jax.Array, dtype: Any) -> jax.Array:
    """Each token's weight, and 0 for ignored tokens."""
    if value is None:
        return counted.astype(dtype)
    value = arguments.array("token_weights", value)
    value = jnp.asarray(value) if value.dtype == bool else arguments.reals("token_weights", value)
    fix = "Give each label a weight; for weights per class, pass class_weights[labels]"
    arguments.require_shape("token_weights", value, counted.shape, "one weight per token", fix)
    return jnp.where(counted, partitioning.split_like(value, counted).astype(dtype), 0)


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

    This fuses the LM head with the loss. The GEMMs take the dtype of `x @ weight.T`, so cast a
    float32 weight to get bfloat16 ones. The loss comes from their float32 accumulators, and no
    logit is rounded to 16 bits first. The weight's gradient is accumulated in float32. Ignored
    tokens, bad labels and classes at `-inf` count as in `cross_entropy`. The kernels take
    bfloat16, float16 and float32, with `V` below 2^30. Forward mode works under any
    `implementation`.

    Under vocabulary parallelism, `weight` and `bias` are sharded along `V`, and no device sees
    another's logits or weights. The devices must divide `V`, so pad it with a bias of `-inf` if
    they do not.

    Under `vmap`, entries that share `weight` and `bias` share the chunks and one gradient, so they
    take the memory of one batched call, and four GEMMs. `vmap` of `grad` gives each entry its own
    gradient. Each step of a `scan` keeps its own gradient of the weight for the backward pass,
    unless the step is under `jax.checkpoint` or has `reduction="none"`.

    Args:
        x: `[..., D]`.
        weight: `[V, D]`.
        labels: `[...]`, of any integer dtype.
        bias: `[V]`. A class at `-inf` does not exist.
        token_weights: `[...]`, of either sign. Multiplies each token's loss, and gets a gradient. A
            token of weight 0 adds nothing to the loss or the other gradients, whatever its label
            and its `x` hold. In that weight's own gradient, a loss that is not finite counts as 0.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the summed magnitudes of the
            weights of the tokens that are not ignored, and is 0 if all are 0. With the weight's
            gradient, `"none"` recomputes the logits and takes four GEMMs; the others take three.
        ignore_index: The label of tokens to leave out.
        label_smoothing: The share of the target to spread over all classes, in `[0, 1]`.
        z_loss: The weight of the squared log-sum-exp (LSE), at least 0.
        softcap: Turns a logit `s` into `softcap * tanh(s / softcap)`. From 1e-30 to 1e30, or None.
        chunk_size: Tokens per chunk on each device. By default a quarter of them, at least 1,024
            and at most 2,048. With gradients, a wider `D` takes the place of 2,048, up to 4,096:
            logits no larger than the weight can borrow the memory of its gradient.
        precision: For float32 GEMMs, as in `jnp.dot`.
        axis_name: Inside `shard_map`, the mesh axes that split `V` in `weight` and `bias`. Their
            devices hold the same tokens and labels, which count over all classes. Sharded `jit`
            needs no such argument.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        A scalar, or `[...]` under `"none"`, in float32 or wider.

    Example:
        ```python
        x = jax.random.normal(jax.random.key(0), (6, 16))
        weight = jax.random.normal(jax.random.key(1), (32, 16))
        labels = jnp.arange(6)
        loss = jk.linear_cross_entropy(x, weight, labels)
        assert jnp.allclose(loss, jk.cross_entropy(x @ weight.T, labels).mean(), rtol=1e-3)
        ```
    """
    implementation = arguments.implementation(implementation)
    fix = 'Pass "none" for one loss per token'
    arguments.choice("reduction", reduction, ("none", "sum", "mean"), fix)
    operands = head.checked_operands(x, weight, bias)
    tokens = operands["x"].shape[:-1]
    operands |= {
        k: arguments.with_batch_axes(y, len(tokens)) for k, y in operands.items() if k != "x"
    }
    operands["labels"], loss_options = labels_and_options(
        labels, tokens, ignore_index, label_smoothing, z_loss, softcap
    )
    precision = arguments.precision(precision, head.gemm_dtype(operands))
    options = reference.Options(
        loss_options, len(tokens), head.checked_chunk_size(chunk_size), precision
    )
    counted = operands["labels"] != loss_options.ignore_index
    weights = _token_weights(token_weights, counted, wide_dtype(operands["x"], operands["weight"]))
    mesh_axes = arguments.manual_axes("axis_name", axis_name)
    operation = for_shard(LINEAR_CROSS_ENTROPY, mesh_axes, operands["weight"].shape[-2])

    if reduction == "mean":
        total = abs(weights).sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    reduced = 0 if reduction == "none" else len(tokens)
    loss = weighted_sum.apply(operation, operands, weights, reduced, options, implementation)
    return all_reduce(loss, mesh_axes)

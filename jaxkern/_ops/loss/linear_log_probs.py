"""`linear_log_probs`: the public function and the declaration of its primitives."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import dispatch, linearization, primitive
from jaxkern._mechanism.declaration import (
    GRAD,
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
from jaxkern._ops.loss import head
from jaxkern._ops.loss.cross_entropy import all_reduce, for_shard, labels_and_options
from jaxkern._ops.loss.reference import linear_cross_entropy as chunked
from jaxkern._ops.loss.reference import segments
from jaxkern._ops.loss.reference.head_kernels import KERNELS

# The place of the tokens' axis in the arrays that lack it.
_TOKEN_AXIS = {"weight": -3, "bias": -2}


def _with_token_axis(operands: Arrays) -> Arrays:
    shared = {k: jnp.expand_dims(operands[k], i) for k, i in _TOKEN_AXIS.items() if k in operands}
    return operands | shared


def _forward(lm_head: segments.Head, operands: Arrays, options: chunked.Options) -> Arrays:
    results = chunked.forward(_with_token_axis(operands), options, lm_head.log_probs)
    return {"out": jnp.stack([0 - results["loss"], results["entropy"]], -1)}


def _backward(lm_head: segments.Head, operands: Arrays, options: chunked.Options) -> Arrays:
    operands = _with_token_axis(operands)
    of_log_probs, of_entropy = jnp.unstack(operands.pop("out_grad") / options.temperature, axis=-1)
    operands |= {"loss_grad": -of_log_probs, "entropy_grad": of_entropy}
    summed = {name + GRAD: (axis,) for name, axis in _TOKEN_AXIS.items()}
    options = dataclasses.replace(options, summed=tuple(summed.items()))
    grads = chunked.backward(operands, options, lm_head.log_probs)
    return {name: x.squeeze(summed.get(name, ())) for name, x in grads.items()}


def _bodies(mesh_axes: MeshAxes = ()) -> list[tuple[Body, Body]]:
    plain, kernel = (segments.Head(x, mesh_axes) for x in (dispatch.in_plain_jax, dispatch.on_gpu))
    return [
        (functools.partial(x, plain), functools.partial(x, kernel)) for x in (_forward, _backward)
    ]


_FORWARD, _BACKWARD = _bodies()
_LOG_PROBS = primitive.register(
    Operation(
        name="linear_log_probs",
        forward=Pass("jaxkern_linear_log_probs_forward", _FORWARD[0], composite=_FORWARD[1]),
        backward=Pass("jaxkern_linear_log_probs_backward", _BACKWARD[0], composite=_BACKWARD[1]),
        axes={
            "x": "tokens features",
            "weight": "classes features",
            "bias": "classes",
            "labels": "tokens",
            "out": "tokens results",
        },
        fixed_sizes={"results": 2},
        independent={"tokens"},
        exchange=Exchange("classes", _bodies),
        pools="tokens",
        broadcast=tuple(_TOKEN_AXIS),
        results=lambda operands, _: {"out": wide_dtype(operands["x"], operands["weight"])},
        recomputes=True,
        required={"out_grad"},
        uncovered=head.uncovered,
        kernels=KERNELS,
    )
)


def _temperature(value: Any) -> float:
    if not 1e-30 <= arguments.number("temperature", value) <= 1e30:
        raise ValueError(
            f"temperature must be positive, from 1e-30 to 1e30, but got {value}. Pass the one that "
            "the tokens were sampled at, or 1 if they were chosen greedily."
        )
    return float(value)


def linear_log_probs(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    axis_name: str | tuple[str, ...] | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Each label's log-probability and each token's entropy, for DPO and GRPO.

    They are those of `p = softmax(softcap(x @ weight.T + bias) / temperature)`, from logits that
    are never rounded to 16 bits. Both are differentiable, and both are 0 for an ignored token and
    NaN for a bad one. The backward pass finds the logits again, a chunk at a time. Dtypes, classes
    at `-inf`, vocabulary parallelism and `vmap` are as in `linear_cross_entropy`.

    Args:
        x: `[..., D]`.
        weight: `[V, D]`.
        labels: `[...]`, of any integer dtype.
        bias: `[V]`. A class at `-inf` does not exist.
        temperature: A positive Python number.
        softcap: Turns a logit `s` into `softcap * tanh(s / softcap)`. From 1e-30 to 1e30, or None.
        ignore_index: The label of tokens to leave out.
        chunk_size: Tokens per chunk on each device, as in `linear_cross_entropy`.
        precision: For float32 GEMMs, as in `jnp.dot`.
        axis_name: Inside `shard_map`, the mesh axes that split `V` in `weight` and `bias`.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `(log_probs, entropy)`, each `[...]` and in float32 or wider.

    Example:
        ```python
        x, weight, labels = jnp.ones((2, 16)), jnp.zeros((8, 16)), jnp.array([3, -100])
        log_probs, entropy = jk.linear_log_probs(x, weight, labels)
        assert jnp.allclose(log_probs[0], -jnp.log(8)) and jnp.allclose(entropy[0], jnp.log(8))
        assert log_probs[1] == entropy[1] == 0
        ```
    """
    implementation = arguments.implementation(implementation)
    operands = head.checked_operands(x, weight, bias)
    operands["labels"], loss_options = labels_and_options(
        labels, operands["x"].shape[:-1], ignore_index, 0, 0, softcap
    )
    precision = arguments.precision(precision, head.gemm_dtype(operands))
    options = chunked.Options(
        loss_options, 1, head.checked_chunk_size(chunk_size), precision, _temperature(temperature)
    )
    mesh_axes = arguments.manual_axes("axis_name", axis_name)
    operation = for_shard(_LOG_PROBS, mesh_axes, operands["weight"].shape[0])
    both = all_reduce(linearization.apply(operation, operands, options, implementation), mesh_axes)
    return both[..., 0], both[..., 1]

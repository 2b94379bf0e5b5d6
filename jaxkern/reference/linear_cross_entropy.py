"""The cross entropy of `x @ weight.T + bias`, one chunk of tokens at a time.

    x [..., D]     labels, loss [...]     weight [..., V, D]     bias [..., V]

The last `token_axes` leading axes are the tokens, on which `weight` and `bias` have size 1. Those
before them come from `vmap`. Both passes take cross entropy's forward pass as an argument, so on
a GPU this same code runs around its kernel.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.reference import cross_entropy, rows
from jaxkern.reference.cross_entropy import LossPass
from jaxkern.reference.rows import Arrays

# From one chunk's arrays to its results for each token, and its terms of sums over the tokens.
Step = Callable[[Arrays], tuple[Arrays, Arrays]]

# Each chunk reads the weight, and with gradients also rewrites the weight's float32 gradient.
# Larger chunks hide more of that traffic behind the products.
_SMALLEST_CHUNK, _USUAL_CHUNK, _LARGEST_CHUNK = 1024, 2048, 4096
_CHUNK_STEP = 256

# The largest cotangent is brought to this, which keeps probabilities down to 6e-8 in float16's
# normal range and leaves a factor of 64 for the z-loss.
_FLOAT16_COTANGENT = 1024


@dataclasses.dataclass(frozen=True)
class Options:
    loss: cross_entropy.Options
    token_axes: int
    chunk_size: int | None
    precision: Any


def forward(operands: Arrays, options: Options, loss_pass: LossPass) -> Arrays:
    tokens, shared = _flatten(operands, options)

    # Differentiating this function must not keep the logits either.
    @jax.checkpoint
    def step(chunk: Arrays) -> tuple[Arrays, Arrays]:
        logits = _logits(_clear_ignored(chunk, options), shared, options)
        results = loss_pass({"logits": logits, "labels": chunk["labels"]}, options.loss)
        return {"loss": results["loss"]}, {}

    results, _ = _over_chunks(step, tokens, options.chunk_size, _USUAL_CHUNK)
    return {"loss": results["loss"].reshape(operands["labels"].shape)}


def backward(operands: Arrays, options: Options, loss_pass: LossPass) -> Arrays:
    """The gradients, summed over the tokens, and the loss, which comes with them for free."""
    tokens, shared = _flatten(operands, options)
    # XLA would otherwise keep the forward pass's last chunk of logits until this pass.
    tokens["x"] = jax.lax.optimization_barrier(tokens["x"])
    weight = shared["weight"]
    wide = rows.wide_dtype(weight)
    unit: jax.Array | int = 1
    if weight.dtype == jnp.float16:
        unit = _float16_unit(tokens, options)
        tokens["loss_grad"] /= unit

    def product(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(
            spec, left, right, precision=options.precision, preferred_element_type=wide
        )

    def step(chunk: Arrays) -> tuple[Arrays, Arrays]:
        x = _clear_ignored(chunk, options)
        given = {name: chunk[name] for name in ("labels", "loss_grad")}
        results = loss_pass({"logits": _logits(x, shared, options)} | given, options.loss)
        logits_grad = results["logits_grad"].astype(weight.dtype)
        sums = {"weight_grad": product("...nv,...nd->...vd", logits_grad, x.astype(weight.dtype))}
        if "bias" in shared:
            sums["bias_grad"] = logits_grad.sum(-2, dtype=wide)
        x_grad = product("...nv,...vd->...nd", logits_grad, weight)
        return {"loss": results["loss"], "x_grad": x_grad}, sums

    per_token, sums = _over_chunks(step, tokens, options.chunk_size, _largest_chunk(weight))
    mapped = tokens["labels"].ndim - 1
    grads = {"x_grad": per_token["x_grad"].reshape(operands["x"].shape)} | {
        name: x.reshape(*x.shape[:mapped], *(1,) * options.token_axes, *x.shape[mapped:])
        for name, x in sums.items()
    }
    if isinstance(unit, jax.Array):
        for name, grad in grads.items():
            grads[name] = grad * unit.reshape(unit.shape[:mapped] + (1,) * (grad.ndim - mapped))
    return grads | {"loss": per_token["loss"].reshape(operands["labels"].shape)}


def _flatten(operands: Arrays, options: Options) -> tuple[Arrays, Arrays]:
    """The tokens' arrays with one token axis, and the weights with none, in the logits' dtype."""
    end = operands["labels"].ndim
    start = end - options.token_axes
    dtype = jnp.promote_types(operands["x"].dtype, operands["weight"].dtype)
    tokens, shared = {}, {}
    for name, x in operands.items():
        if name in ("weight", "bias"):
            shared[name] = x.reshape(x.shape[:start] + x.shape[end:]).astype(dtype)
        else:
            count = math.prod(x.shape[start:end])
            tokens[name] = x.reshape(*x.shape[:start], count, *x.shape[end:])
    return tokens, shared


def _clear_ignored(chunk: Arrays, options: Options) -> jax.Array:
    """`x` with zeros for ignored tokens, where a NaN would reach the weight's gradient."""
    return jnp.where(chunk["labels"][..., None] == options.loss.ignore_index, 0, chunk["x"])


def _logits(x: jax.Array, shared: Arrays, options: Options) -> jax.Array:
    weight = shared["weight"]
    x = x.astype(weight.dtype)
    logits = jnp.einsum("...nd,...vd->...nv", x, weight, precision=options.precision)
    return logits + shared["bias"][..., None, :] if "bias" in shared else logits


def _float16_unit(tokens: Arrays, options: Options) -> jax.Array:
    """The unit in which to measure cotangents so that the logits' gradient does not underflow."""
    size = abs(jax.lax.stop_gradient(tokens["loss_grad"]))
    counts = jnp.isfinite(size) & (tokens["labels"] != options.loss.ignore_index)
    unit = jnp.where(counts, size, 0).max(-1, keepdims=True, initial=0) / _FLOAT16_COTANGENT
    return jnp.where(unit >= jnp.finfo(unit.dtype).tiny, unit, 1)


def _largest_chunk(weight: jax.Array) -> int:
    """With gradients. The logits of `D` tokens have the weight's size, so XLA can keep them in the
    buffer that its gradient fills only afterwards."""
    width = weight.shape[-1]
    if jax.export.is_symbolic_dim(width):
        return _USUAL_CHUNK
    return min(max(width // _CHUNK_STEP * _CHUNK_STEP, _USUAL_CHUNK), _LARGEST_CHUNK)


def _over_chunks(
    step: Step, tokens: Arrays, size: int | None, largest: int
) -> tuple[Arrays, Arrays]:
    """What one step over all tokens would give."""
    axis, count = tokens["labels"].ndim - 1, tokens["labels"].shape[-1]
    if jax.export.is_symbolic_dim(count):
        return step(tokens)
    if size is None:
        quarter = math.ceil(count / (4 * _CHUNK_STEP)) * _CHUNK_STEP
        size = min(max(quarter, _SMALLEST_CHUNK), largest)
    if count <= size:
        return step(tokens)

    def chunk(start: Any, length: int) -> Arrays:
        return {x: jax.lax.dynamic_slice_in_dim(tokens[x], start, length, axis) for x in tokens}

    # The last chunk, which may be ragged, goes first: its terms start the sums in place of zeros.
    whole_chunks = (count - 1) // size
    done = whole_chunks * size
    last, sums = step(chunk(done, count - done))
    results = {
        name: jnp.pad(x, [(done if dim == axis else 0, 0) for dim in range(x.ndim)])
        for name, x in last.items()
    }

    def add_chunk(index: jax.Array, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        (results, sums), (new, terms) = state, step(chunk(index * size, size))
        update = jax.lax.dynamic_update_slice_in_dim
        results = {name: update(results[name], x, index * size, axis) for name, x in new.items()}
        return results, {name: sums[name] + x for name, x in terms.items()}

    # A real loop, because XLA may overlap unrolled chunks and hold all their logits at once.
    return jax.lax.fori_loop(0, whole_chunks, add_chunk, (results, sums))

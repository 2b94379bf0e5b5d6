"""The cross entropy of `x @ weight.T + bias`, one chunk of tokens at a time.

    x [..., D]     labels, loss [...]     weight [..., V, D]     bias [..., V]

The last `token_axes` leading axes are the tokens, on which `weight` and `bias` have size 1. Those
before them come from `vmap`, and entries that share the weights share the chunks too. Both passes
take the step from a chunk to its loss as an argument, so on a GPU this code runs around a kernel.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import _numerics
from jaxkern._mechanism import padding
from jaxkern._numerics import Arrays
from jaxkern._ops.loss.reference import cross_entropy
from jaxkern._ops.loss.reference.cross_entropy import LossPass

# From one chunk's arrays to its results for each token, and its partial sums over the tokens.
Step = Callable[[Arrays], tuple[Arrays, Arrays]]

# Each chunk reads the weight, and with gradients also rewrites the weight's float32 gradient.
# Larger chunks hide more of that traffic behind the GEMMs.
_SMALLEST_CHUNK, _USUAL_CHUNK, _LARGEST_CHUNK = 1024, 2048, 4096
_CHUNK_STEP = 256

# The largest cotangent is brought to this, which keeps probabilities down to 6e-8 in float16's
# normal range and leaves a factor of 64 for the z-loss.
_FLOAT16_COTANGENT = 1024

_SHARED = ("weight", "bias")


@dataclasses.dataclass(frozen=True)
class Options:
    loss: cross_entropy.Options
    token_axes: int
    chunk_size: int | None
    precision: Any
    temperature: float = 1.0
    summed: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """For the backward pass: each gradient, with the axes to sum it over, counted from the end."""


# From a chunk's `x` and `labels`, the weight and any bias, to results for each token. Given their
# cotangents, it also gives `logits_grad`.
Head = Callable[[Arrays, Options], Arrays]


def through_logits(loss_pass: LossPass, operands: Arrays, options: Options) -> Arrays:
    """A head that writes the logits, in float32 or wider."""
    weight = operands["weight"]
    x, wide = operands["x"].astype(weight.dtype), _numerics.wide_dtype(weight)
    logits = jnp.einsum(
        "...nd,...vd->...nv", x, weight, precision=options.precision, preferred_element_type=wide
    )
    logits = logits + operands["bias"][..., None, :] if "bias" in operands else logits
    given = {name: operands[name] for name in ("labels", "loss_grad") if name in operands}
    results = loss_pass({"logits": logits} | given, options.loss)
    return {name: results[name] for name in ("loss", "logits_grad") if name in results}


class _Layout:
    """Joins the token axes and the `pooled` mapped axes into one. The latter stay, with size 1."""

    def __init__(self, labels: jax.Array, options: Options, pooled: Collection[int]) -> None:
        self.shape, self.mapped = labels.shape, labels.ndim - options.token_axes
        self.pooled = sorted(pooled)
        self.beside_tokens = range(self.mapped - len(pooled), self.mapped)

    def flatten(self, operands: Arrays) -> tuple[Arrays, Arrays]:
        """The tokens' arrays with one token axis; the weight and the bias with none."""
        dtype = jnp.promote_types(operands["x"].dtype, operands["weight"].dtype)
        dtypes = {"weight": dtype, "bias": jnp.promote_types(dtype, jnp.float32)}
        mapped = [1 if i in self.pooled else self.shape[i] for i in range(self.mapped)]
        count = math.prod([*(self.shape[i] for i in self.pooled), *self.shape[self.mapped :]])
        tokens, shared = {}, {}
        for name, x in operands.items():
            own = x.shape[len(self.shape) :]
            if name in _SHARED:
                shared[name] = x.reshape(x.shape[: self.mapped] + own).astype(dtypes[name])
            else:
                x = jnp.moveaxis(x, self.pooled, self.beside_tokens)
                tokens[name] = x.reshape(*mapped, count, *own)
        return tokens, shared

    def restore_tokens(self, x: jax.Array) -> jax.Array:
        order = sorted(range(self.mapped), key=lambda i: i in self.pooled)
        leading = (*(self.shape[i] for i in order), *self.shape[self.mapped :])
        x = x.reshape(leading + x.shape[self.mapped + 1 :])
        return jnp.moveaxis(x, self.beside_tokens, self.pooled)

    def restore_shared(self, x: jax.Array) -> jax.Array:
        return jnp.expand_dims(x, range(self.mapped, len(self.shape)))


def forward(operands: Arrays, options: Options, head: Head) -> Arrays:
    mapped = range(operands["labels"].ndim - options.token_axes)
    shapes = [operands[name].shape for name in _SHARED if name in operands]
    pooled = [axis for axis in mapped if all(shape[axis] == 1 for shape in shapes)]
    layout = _Layout(operands["labels"], options, pooled)
    tokens, shared = layout.flatten(operands)

    # Differentiating this function must not keep the logits either.
    @jax.checkpoint
    def step(chunk: Arrays) -> tuple[Arrays, Arrays]:
        return head(_with_finite_tokens(chunk, options) | shared, options), {}

    results, _ = _over_chunks(step, tokens, options.chunk_size, _USUAL_CHUNK)
    return {name: layout.restore_tokens(x) for name, x in results.items()}


def backward(operands: Arrays, options: Options, head: Head) -> Arrays:
    """The gradients, summed over the tokens, and the loss, which comes with them for free."""
    summed = _summed_mapped_axes(operands, options)
    layout = _Layout(operands["labels"], options, set.intersection(*summed.values()))
    tokens, shared = layout.flatten(operands)
    # XLA would otherwise keep the forward pass's last chunk of logits until this pass.
    tokens["x"] = jax.lax.optimization_barrier(tokens["x"])
    weight, token_axis = shared["weight"], layout.mapped
    wide = _numerics.wide_dtype(weight)
    unit = None
    if weight.dtype == jnp.float16:
        unit = _float16_unit(tokens, options, (*set.union(*summed.values()), token_axis))
        tokens |= {name: x / unit for name, x in _cotangents(tokens).items()}
    settings = {"precision": options.precision, "preferred_element_type": wide}

    def weight_grad(logits_grad: jax.Array, x: jax.Array) -> jax.Array:
        # Pooled axes have size 1, and contracting them would only complicate the GEMM.
        axes = sorted(summed["weight"].difference(layout.pooled))
        kept = [axis for axis in range(token_axis) if axis not in axes]
        dimensions = (([*axes, token_axis],) * 2, (kept, kept))
        return jnp.expand_dims(jax.lax.dot_general(logits_grad, x, dimensions, **settings), axes)

    def step(chunk: Arrays) -> tuple[Arrays, Arrays]:
        chunk = _with_finite_tokens(chunk, options)
        x, results = chunk["x"], head(chunk | shared, options)
        logits_grad = results["logits_grad"].astype(weight.dtype)
        sums = {"weight_grad": weight_grad(logits_grad, x.astype(weight.dtype))}
        if "bias" in shared:
            each = logits_grad.sum(token_axis, dtype=wide)
            sums["bias_grad"] = each.sum(tuple(summed["bias"]), keepdims=True)
        x_grad = jnp.einsum("...nv,...vd->...nd", logits_grad, weight, **settings)
        return {"loss": results["loss"], "x_grad": x_grad}, sums

    def rescaled(grad: jax.Array) -> jax.Array:
        return grad if unit is None else grad * jnp.expand_dims(unit, range(unit.ndim, grad.ndim))

    per_token, sums = _over_chunks(step, tokens, options.chunk_size, _largest_chunk(weight))
    return {
        "loss": layout.restore_tokens(per_token["loss"]),
        "x_grad": layout.restore_tokens(rescaled(per_token["x_grad"])),
    } | {name: layout.restore_shared(rescaled(x)) for name, x in sums.items()}


def _summed_mapped_axes(operands: Arrays, options: Options) -> dict[str, set[int]]:
    """For the weight and the bias, the mapped axes that their gradients are summed over."""
    mapped, summed = range(operands["labels"].ndim - options.token_axes), dict(options.summed)
    return {
        name: {axis for axis in mapped if axis - x.ndim in summed[f"{name}_grad"]}
        for name, x in operands.items()
        if name in _SHARED
    }


def _with_finite_tokens(chunk: Arrays, options: Options) -> Arrays:
    """A NaN in `x` would reach the weight's gradient even from padding, so such a token gets
    zeros, and a label out of range that keeps its loss NaN."""
    ignore_index = options.loss.ignore_index
    ignored, bad = chunk["labels"] == ignore_index, ~jnp.isfinite(chunk["x"]).all(-1)
    x = jnp.where(ignored[..., None], 0, padding.cleared(chunk["x"], bad[..., None]))
    labels = jnp.where(bad & ~ignored, -2 if ignore_index == -1 else -1, chunk["labels"])
    return chunk | {"x": x, "labels": labels}


def _cotangents(tokens: Arrays) -> Arrays:
    return {name: x for name, x in tokens.items() if name.endswith("_grad")}


def _float16_unit(tokens: Arrays, options: Options, axes: tuple[int, ...]) -> jax.Array:
    """The unit in which to measure cotangents so that the logits' gradient does not underflow."""
    size = sum(abs(jax.lax.stop_gradient(x)) for x in _cotangents(tokens).values())
    counts = jnp.isfinite(size) & (tokens["labels"] != options.loss.ignore_index)
    unit = jnp.where(counts, size, 0).max(axes, keepdims=True, initial=0) / _FLOAT16_COTANGENT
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
    if count >= 2**31:  # A chunk's start is an int32.
        raise ValueError(f"the LM head takes fewer than 2**31 tokens, but got {count}")
    if size is None:
        quarter = math.ceil(count / (4 * _CHUNK_STEP)) * _CHUNK_STEP
        size = min(max(quarter, _SMALLEST_CHUNK), largest)
    if count <= size:
        return step(tokens)

    def chunk(start: Any, length: int) -> Arrays:
        return {x: jax.lax.dynamic_slice_in_dim(tokens[x], start, length, axis) for x in tokens}

    # The last chunk, which may be ragged, goes first: it starts the accumulators in place of zeros.
    whole_chunks = (count - 1) // size
    done = whole_chunks * size
    last, sums = step(chunk(done, count - done))
    results = {
        name: jnp.pad(x, [(done if dim == axis else 0, 0) for dim in range(x.ndim)])
        for name, x in last.items()
    }

    def add_chunk(index: jax.Array, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        (results, sums), (new, partials) = state, step(chunk(index * size, size))
        update = jax.lax.dynamic_update_slice_in_dim
        results = {name: update(results[name], x, index * size, axis) for name, x in new.items()}
        return results, {name: sums[name] + x for name, x in partials.items()}

    # A real loop, because XLA may overlap unrolled chunks and hold all their logits at once.
    return jax.lax.fori_loop(0, whole_chunks, add_chunk, (results, sums))

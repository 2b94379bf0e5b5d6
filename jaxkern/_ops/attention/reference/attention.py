"""Attention in plain JAX.

Operands come by name, all with the same number of leading batch axes:

    query [..., T, H, D]     key [..., S, K, D]     value [..., S, K, E]
    scale, query_offset, window_left, window_right, query_lengths, key_lengths [...]
    query_segments [..., T]     key_segments [..., S]
    bias, mask [..., H, T, S]     alibi_slopes, sinks [..., H]     dropout_seeds [..., H, 2]
    mask_blocks [..., H, T / 128, S / 128]     mask_bits [..., room, 8, 8, 16]

Only the first three are always present. `bias` and the masks may have size 1 on any axis.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxkern._numerics import Arrays, distance, wide_dtype
from jaxkern._ops.attention.reference import block_mask
from jaxkern._ops.common import dropout, matmul, positions

_WINDOW = ("window_left", "window_right")


@dataclasses.dataclass(frozen=True)
class Options:
    """The Python values of a call. One that is an operand instead is None here."""

    scale: float | None
    query_offset: int | None
    is_causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    dropout_rate: float
    precision: Any
    reproducible: bool


class _Softmax(NamedTuple):
    """Over the scores `[..., H, T, S]`. The other arrays are `[..., H, T]`."""

    weights: jax.Array
    exps: jax.Array
    """The weights times `row_sum`, of which the largest is 1 unless a sink outweighs it."""
    row_sum: jax.Array
    sink_weights: jax.Array
    lse: jax.Array
    lse_low: jax.Array
    sees_keys: jax.Array


class ScoreGrads(NamedTuple):
    """The backward pass up to the scores, and the way on from there."""

    softmax: _Softmax
    row_grad: jax.Array
    """What each score gets through the denominator, per unit of weight: `dLSE - rowsum(dO * O)`."""
    of_scores: jax.Array
    of_values: jax.Array
    to_inputs: Callable[[jax.Array], Arrays]


def forward(operands: Arrays, options: Options) -> Arrays:
    """`out` and the log-sum-exp (LSE) `residual`, each with its rounding error."""
    value = _zero_past(operands["value"], _lengths(operands, "key"))
    softmax = _softmax(_scores(_expand(operands), options), operands.get("sinks"))
    # The kernels round the exponentials, so a dominant key's stays exact. Derivatives skip that.
    row_sum, weights = stop_gradient(softmax.row_sum), _where_weighted(softmax, softmax.weights)
    exps = stop_gradient(softmax.exps).astype(value.dtype).astype(row_sum.dtype)
    exps += (weights - stop_gradient(weights)) * row_sum[..., None]
    # A power of two keeps them exact, and the sum of huge values finite.
    step = 2 * jax.lax.reduce_precision(row_sum, jnp.finfo(row_sum.dtype).nexp, mantissa_bits=0)
    out = _pv_matmul(_drop(exps / step[..., None], operands, options), value, options)
    out /= (row_sum / step * (1 - options.dropout_rate)).mT[..., None]
    # A weight of zero stops no NaN, whether in a value or in these rows' cotangent. A sink's shows.
    out = jnp.where((softmax.sees_keys | jnp.isnan(row_sum)).mT[..., None], out, 0)
    out, out_low = round_keeping_error(out, operands["query"].dtype)
    return {
        "out": out,
        "out_low": out_low,
        "residual": softmax.lse.mT,
        "residual_low": softmax.lse_low.mT,
    }


def round_keeping_error(array: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The array as `dtype` holds it, and what that lost. XLA may skip a cast, but not this."""
    value, exponent_bits = stop_gradient(array), jnp.finfo(array.dtype).nexp
    lost = value - jax.lax.reduce_precision(value, exponent_bits, jnp.finfo(dtype).nmant)
    lost = jnp.where(jnp.isfinite(lost), lost, 0)
    return array - lost, lost


def backward(operands: Arrays, options: Options) -> Arrays:
    """The gradients, as the kernels find them: from `out`, with no saved probabilities.

    That of `bias` has every axis in full, and `scale_grad` holds each row's share, `[..., T, H]`.
    """
    softmax, row_grad, of_scores, of_values, to_inputs = score_grads(operands, options)
    rounded = of_scores.astype(operands["key"].dtype).astype(of_scores.dtype)
    grads = to_inputs(of_scores) | {"key_grad": to_inputs(rounded)["key_grad"]}
    grads["value_grad"] = of_values
    if "sinks" in operands:
        grads["sinks_grad"] = (softmax.sink_weights * row_grad).sum(-1)

    # `out` comes from rounded weights, which offsets all of a row's score gradients alike. Their
    # sum shows by how much. Whatever the keys share would carry that into the query's gradient.
    share = softmax.weights.sum(-1)
    lse_grad = operands["residual_grad"].mT if "residual_grad" in operands else 0
    due = share * lse_grad + softmax.sink_weights * (lse_grad - row_grad)
    excess = jnp.where(softmax.sees_keys, of_scores.sum(-1) - due, 0)
    balanced = to_inputs(of_scores - softmax.weights * excess[..., None])
    return grads | {x: balanced[x] for x in ("query_grad", "scale_grad") if x in balanced}


def score_grads(operands: Arrays, options: Options) -> ScoreGrads:
    value = _zero_past(operands["value"], _lengths(operands, "key"))
    out_grad = _zero_past(operands["out_grad"], _lengths(operands, "query"))
    expanded = _expand(operands)
    names = [x for x in ("query", "key", "scale", "bias", "alibi_slopes") if x in operands]
    scores, scores_vjp = jax.vjp(
        lambda inputs: _scores(expanded | inputs, options), {x: expanded[x] for x in names}
    )
    # Not exp(scores - LSE): XLA need not find huge scores twice with the same last bit.
    softmax = _softmax(scores, operands.get("sinks"))

    out = operands["out"].astype(scores.dtype) + operands.get("out_low", 0)
    row_grad = -(out * out_grad).sum(-1).mT
    if "residual_grad" in operands:
        row_grad += operands["residual_grad"].mT
    row_grad = jnp.where(jnp.isneginf(softmax.lse), 0, row_grad)

    gain = 1 / (1 - options.dropout_rate)
    weights_grad = _drop(_qk_matmul(out_grad, value, options), operands, options) * gain
    weights_grad = _where_weighted(softmax, weights_grad)
    dropped = _drop(softmax.weights, operands, options).astype(value.dtype)
    grouped = _group(dropped, -3, value), _group(out_grad, -2, value)

    def to_inputs(of_scores: jax.Array) -> Arrays:
        # Over empty arrays JAX makes constants, which have forgotten `shard_map`'s varying axes.
        of_scores = of_scores if of_scores.size else scores
        return {f"{name}_grad": grad for name, grad in scores_vjp(of_scores)[0].items()}

    return ScoreGrads(
        softmax,
        row_grad,
        softmax.weights * (weights_grad + row_grad[..., None]),
        matmul.einsum("...kgts,...tkge->...ske", *grouped, options.precision) * gain,
        to_inputs,
    )


def _scores(operands: Arrays, options: Options) -> jax.Array:
    """`[..., H, T, S]`, after score modification, and `-inf` where masked."""
    visible = _mask(operands, options)
    query = _zero_past(operands["query"], _lengths(operands, "query"))
    # Clears the gradient of a query that sees nothing, whatever the keys hold.
    query = jnp.where(visible.any(-1).mT[..., None], query, 0)
    key = _zero_past(operands["key"], _lengths(operands, "key"))
    scores = _qk_matmul(query, key, options)
    scores *= operands["scale"].mT[..., None] if options.scale is None else options.scale
    if options.softcap is not None:
        scores = options.softcap * jnp.tanh(scores / options.softcap)

    if "bias" in operands:
        scores += operands["bias"]
    if "alibi_slopes" in operands:
        gaps = positions.distance(scores, operands.get("query_offset", options.query_offset))
        scores -= operands["alibi_slopes"][..., None, None] * gaps
    return jnp.where(visible, scores, -jnp.inf)


def _mask(operands: Arrays, options: Options) -> jax.Array:
    """All masks in one. Broadcasts to `[..., H, T, S]`, and has the last two axes in full."""
    *batch, queries, _, _ = operands["query"].shape
    visible = jnp.ones((1,) * (len(batch) + 1) + (queries, operands["key"].shape[-3]), bool)
    i, j = positions.indices(visible)
    offset = operands.get("query_offset", options.query_offset)
    conditions: list[jax.Array | bool] = []
    if "bias" in operands:
        # Adding it alone would make a NaN of a score that is not finite.
        conditions.append(~jnp.isneginf(operands["bias"]))
    if "mask" in operands:
        conditions.append(operands["mask"])
    if "mask_blocks" in operands:
        blocks, bits = block_mask.pooled(operands["mask_blocks"], operands["mask_bits"])
        conditions.append(block_mask.to_dense(blocks, bits, *visible.shape[-2:]))
    if options.is_causal:
        conditions.append(positions.in_band(visible, offset, None, 0))
    if options.window is not None:
        conditions.append(positions.in_band(visible, offset, *_window_sides(operands, options)))
    if "query_lengths" in operands:
        conditions.append(i < operands["query_lengths"][..., None, None, None])
    if "key_lengths" in operands:
        conditions.append(j < operands["key_lengths"][..., None, None, None])
    if "query_segments" in operands:
        query_segments = operands["query_segments"][..., None, :, None]
        conditions.append(query_segments == operands["key_segments"][..., None, None, :])
    return functools.reduce(jnp.logical_and, conditions, visible)


def _window_sides(operands: Arrays, options: Options) -> list[Any]:
    """Left and right: each an array, an int, or None for no bound."""
    static = options.window or (None, None)
    return [operands.get(name, side) for name, side in zip(_WINDOW, static, strict=True)]


def _softmax(scores: jax.Array, sinks: jax.Array | None) -> _Softmax:
    """A row that sees nothing and has no sink gets weights of 0 and an LSE of `-inf`."""
    row_max = stop_gradient(scores).max(-1, initial=-jnp.inf)
    # `row_max` cannot tell: on a CPU, the maximum of a long row may skip NaN.
    sees_keys = (scores != -jnp.inf).any(-1)
    if sinks is not None:
        row_max = jnp.maximum(row_max, stop_gradient(sinks)[..., None])
    empty = jnp.isneginf(row_max) & ~sees_keys
    row_max = jnp.where(empty, 0, row_max)
    exps = jnp.exp(distance(scores, row_max[..., None]))
    sink_exps = 0 if sinks is None else jnp.exp(sinks[..., None] - row_max)
    row_sum = jnp.where(empty, 1, exps.sum(-1) + sink_exps)
    lse, lse_low = add_keeping_error(row_max, jnp.log(row_sum))
    return _Softmax(
        weights=exps / row_sum[..., None],
        exps=exps,
        row_sum=row_sum,
        sink_weights=sink_exps / row_sum,
        lse=jnp.where(empty, -jnp.inf, lse),
        lse_low=lse_low,
        sees_keys=sees_keys,
    )


def _where_weighted(softmax: _Softmax, array: jax.Array) -> jax.Array:
    """A huge masked value makes its weight's gradient infinite, and 0 times that is NaN."""
    return jnp.where(softmax.exps == 0, 0, array)


def add_keeping_error(row_max: jax.Array, log_sum: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Their sum, and what rounding it lost: beside a huge `row_max`, all of `log_sum`."""
    lse = row_max + log_sum
    return lse, stop_gradient((row_max - lse) + log_sum)


def _drop(weights: jax.Array, operands: Arrays, options: Options) -> jax.Array:
    """The gain on the weights that remain is left to the caller."""
    if "dropout_seeds" not in operands:
        return weights
    queries, keys = weights.shape[-2:]
    keep = dropout.keep(operands["dropout_seeds"], queries, keys, options.dropout_rate)
    return jnp.where(keep, weights, 0)


def _expand(operands: Arrays) -> Arrays:
    """Gives the query and the scores' small operands the shape and dtype of their gradients."""
    *batch, queries, heads, _ = operands["query"].shape
    wide = wide_dtype(operands["query"])
    shapes: dict[str, tuple[int, ...]] = {"bias": (heads, queries, operands["key"].shape[-3])}
    expanded = operands | {"query": operands["query"].astype(wide)}
    if "scale" in operands:
        expanded["scale"] = operands["scale"][..., None, None]
        shapes["scale"] = (queries, heads)
    for name in sorted(shapes.keys() & operands.keys()):
        expanded[name] = jnp.broadcast_to(expanded[name].astype(wide), (*batch, *shapes[name]))
    return expanded


def _lengths(operands: Arrays, side: str) -> jax.Array | None:
    """Of the queries or the keys. Where the other side has none, none of these is read."""
    own = operands.get(f"{side}_lengths")
    other = operands.get("key_lengths" if side == "query" else "query_lengths")
    if other is None:
        return own
    return jnp.where(other > 0, operands[side].shape[-3] if own is None else own, 0)


def _zero_past(rows: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Clears varlen padding, where a NaN would survive being multiplied by a weight of zero."""
    if lengths is None:
        return rows
    position = jax.lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 3)
    return jnp.where(position < lengths[..., None, None, None], rows, 0)


def _qk_matmul(query: jax.Array, key: jax.Array, options: Options) -> jax.Array:
    """`[..., T, H, D]` by `[..., S, K, D]` to `[..., H, T, S]`: `Q K^T`, and also `dO V^T`."""
    # An offset that the keys share cancels in the query's gradient.
    multiply = matmul.einsum_with_exact_left_grad if key.dtype.itemsize == 2 else matmul.einsum
    scores = multiply("...tkgd,...skd->...kgts", _group(query, -2, key), key, options.precision)
    return scores.reshape(*query.shape[:-3], query.shape[-2], *scores.shape[-2:])


def _pv_matmul(weights: jax.Array, value: jax.Array, options: Options) -> jax.Array:
    """`[..., H, T, S]` by `[..., S, K, E]` to `[..., T, H, E]`."""
    out = matmul.einsum(
        "...kgts,...ske->...tkge", _group(weights, -3, value), value, options.precision
    )
    return out.reshape(*out.shape[:-3], weights.shape[-3], value.shape[-1])


def _group(array: jax.Array, dim: int, key: jax.Array) -> jax.Array:
    """For GQA, splits the query heads at `dim` into KV heads and the group that shares each."""
    key_heads = key.shape[-2]
    group = array.shape[dim] // key_heads if key_heads else 1
    return array.reshape(*array.shape[:dim], key_heads, group, *array.shape[dim:][1:])

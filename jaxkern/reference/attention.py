"""Attention in plain JAX.

Operands come by name, all with the same number of leading batch axes:

    query [..., T, H, D]     key [..., S, K, D]     value [..., S, K, E]
    scale, query_offset, query_lengths, key_lengths [...]
    query_segments [..., T]     key_segments [..., S]
    bias, mask [..., H, T, S]     alibi_slopes, sinks [..., H]     dropout_seeds [..., H, 2]

Only the first three are always present. `bias` and `mask` may have size 1 on any axis.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.reference import dropout, positions
from jaxkern.reference.rows import Arrays, wide_dtype


@dataclasses.dataclass(frozen=True)
class Options:
    """The Python values of a call. `scale` and `query_offset` are None when they are operands."""

    scale: float | None
    query_offset: int | None
    is_causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    dropout_rate: float
    precision: Any
    reproducible: bool


def forward(operands: Arrays, options: Options) -> Arrays:
    """`out`, the log of the softmax denominator `residual`, and `residual_low`, which it lost."""
    value = _zero_past(operands["value"], operands.get("key_lengths"))
    scores = _scores(_expand(operands), options)
    weights, residual, residual_low = _softmax(scores, operands.get("sinks"))
    weights = _dropout(weights, operands, options)
    out = _weighted_values(weights.astype(value.dtype), value, options)
    # These rows are zero already. This stops whatever their cotangent holds.
    out = _zero_past(out, operands.get("query_lengths"))
    return {"out": out, "residual": residual.mT, "residual_low": residual_low.mT}


def backward(operands: Arrays, options: Options) -> Arrays:
    """The gradients, as the kernels find them: from `out`, with no saved probabilities.

    That of `bias` has every axis in full, and `scale_grad` holds each row's share, `[..., T, H]`.
    """
    value = _zero_past(operands["value"], operands.get("key_lengths"))
    out_grad = _zero_past(operands["out_grad"], operands.get("query_lengths"))
    expanded = _expand(operands)
    names = [x for x in ("query", "key", "scale", "bias", "alibi_slopes") if x in operands]
    scores, scores_vjp = jax.vjp(
        lambda inputs: _scores(expanded | inputs, options), {x: expanded[x] for x in names}
    )
    # Not exp(scores - residual), which loses a row whose scores all carry a bias like -1e9.
    weights, residual, _ = _softmax(scores, operands.get("sinks"))

    # What every logit of a row receives through the denominator, per unit of its weight.
    row_grad = -(operands["out"].astype(scores.dtype) * out_grad.astype(scores.dtype)).sum(-1).mT
    if "residual_grad" in operands:
        row_grad += operands["residual_grad"].mT
    row_grad = jnp.where(jnp.isneginf(residual), 0, row_grad)

    weights_grad = _dropout(_products(out_grad, value, options), operands, options)
    (inputs_grad,) = scores_vjp(weights * (weights_grad + row_grad[..., None]))
    grads = {f"{name}_grad": grad for name, grad in inputs_grad.items()}

    dropped = _dropout(weights, operands, options).astype(value.dtype)
    grouped = _group(dropped, -3, value), _group(out_grad, -2, value)
    grads["value_grad"] = _einsum("...kgts,...tkge->...ske", *grouped, options)
    if "sinks" in operands:
        sinks = operands["sinks"][..., None]
        sink_weights = jnp.exp(sinks - jnp.where(jnp.isneginf(residual), 0, residual))
        grads["sinks_grad"] = (sink_weights * row_grad).sum(-1)
    return grads


def _scores(operands: Arrays, options: Options) -> jax.Array:
    """The logits of the softmax, `[..., H, T, S]`, with `-inf` for hidden keys."""
    query = _zero_past(operands["query"], operands.get("query_lengths"))
    key = _zero_past(operands["key"], operands.get("key_lengths"))
    scores = _products(query, key, options)
    scores *= operands["scale"].mT[..., None] if options.scale is None else options.scale
    if options.softcap is not None:
        scores = options.softcap * jnp.tanh(scores / options.softcap)

    i, j = positions.indices(scores)
    offset = operands.get("query_offset", options.query_offset)
    conditions: list[jax.Array | bool] = []
    if "bias" in operands:
        scores += operands["bias"]
        # The sum alone would be NaN for a score that is not finite.
        conditions.append(~jnp.isneginf(operands["bias"]))
    if "alibi_slopes" in operands:
        scores -= operands["alibi_slopes"][..., None, None] * positions.distance(scores, offset)
    if "mask" in operands:
        conditions.append(operands["mask"])
    if options.is_causal:
        conditions.append(positions.in_band(scores, offset, None, 0))
    if options.window is not None:
        conditions.append(positions.in_band(scores, offset, *options.window))
    if "query_lengths" in operands:
        conditions.append(i < operands["query_lengths"][..., None, None, None])
    if "key_lengths" in operands:
        conditions.append(j < operands["key_lengths"][..., None, None, None])
    if "query_segments" in operands:
        query_segments = operands["query_segments"][..., None, :, None]
        conditions.append(query_segments == operands["key_segments"][..., None, None, :])
    for visible in conditions:
        scores = jnp.where(visible, scores, -jnp.inf)
    return scores


def _softmax(scores: jax.Array, sinks: jax.Array | None) -> tuple[jax.Array, ...]:
    """The weights, the log of their denominator, and what rounding that log lost.

    A row that sees nothing gets 0, `-inf` and 0.
    """
    peak = scores.max(-1, initial=-jnp.inf)
    if sinks is not None:
        sinks = sinks[..., None]
        peak = jnp.maximum(peak, sinks)
    empty = jnp.isneginf(peak)
    peak = jax.lax.stop_gradient(jnp.where(empty, 0, peak))
    terms = jnp.exp(scores - peak[..., None])
    total = terms.sum(-1) if sinks is None else terms.sum(-1) + jnp.exp(sinks - peak)
    total = jnp.where(empty, 1, total)
    log_total = jnp.log(total)
    residual = peak + log_total
    lost = jax.lax.stop_gradient((peak - residual) + log_total)
    return terms / total[..., None], jnp.where(empty, -jnp.inf, residual), lost


def _dropout(weights: jax.Array, operands: Arrays, options: Options) -> jax.Array:
    if "dropout_seeds" not in operands:
        return weights
    queries, keys = weights.shape[-2:]
    keep = dropout.keep(operands["dropout_seeds"], queries, keys, options.dropout_rate)
    return jnp.where(keep, weights / (1 - options.dropout_rate), 0)


def _expand(operands: Arrays) -> Arrays:
    """Gives the small operands of the scores the shape and dtype of their gradients."""
    *batch, queries, heads, _ = operands["query"].shape
    wide = wide_dtype(operands["query"])
    shapes: dict[str, tuple[int, ...]] = {"bias": (heads, queries, operands["key"].shape[-3])}
    expanded = dict(operands)
    if "scale" in operands:
        expanded["scale"] = operands["scale"][..., None, None]
        shapes["scale"] = (queries, heads)
    for name in sorted(shapes.keys() & operands.keys()):
        expanded[name] = jnp.broadcast_to(expanded[name].astype(wide), (*batch, *shapes[name]))
    return expanded


def _zero_past(rows: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Clears the padding, where a NaN would survive being multiplied by a weight of zero."""
    if lengths is None:
        return rows
    position = jax.lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 3)
    return jnp.where(position < lengths[..., None, None, None], rows, 0)


def _products(query: jax.Array, key: jax.Array, options: Options) -> jax.Array:
    """`[..., T, H, D]` by `[..., S, K, D]` to `[..., H, T, S]`."""
    products = _einsum("...tkgd,...skd->...kgts", _group(query, -2, key), key, options)
    return products.reshape(*query.shape[:-3], query.shape[-2], *products.shape[-2:])


def _weighted_values(weights: jax.Array, value: jax.Array, options: Options) -> jax.Array:
    """`[..., H, T, S]` by `[..., S, K, E]` to `[..., T, H, E]`."""
    out = _einsum("...kgts,...ske->...tkge", _group(weights, -3, value), value, options)
    return out.reshape(*out.shape[:-3], weights.shape[-3], value.shape[-1])


def _group(array: jax.Array, dim: int, key: jax.Array) -> jax.Array:
    """Splits the query heads at `dim` into key heads and the heads that share each."""
    key_heads = key.shape[-2]
    group = array.shape[dim] // key_heads if key_heads else 1
    return array.reshape(*array.shape[:dim], key_heads, group, *array.shape[dim:][1:])


def _einsum(spec: str, left: jax.Array, right: jax.Array, options: Options) -> jax.Array:
    wide = wide_dtype(left)
    return jnp.einsum(spec, left, right, precision=options.precision, preferred_element_type=wide)

"""Adapts one device's attention arrays to the custom calls' buffers, and their results back.

With aligned sizes nothing is added around the custom call.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _extension
from jaxkern._mechanism.declaration import GRAD, Arrays, Launch, Shape, Shaped
from jaxkern._numerics import padded
from jaxkern._ops.attention.reference import block_mask
from jaxkern._ops.attention.reference.attention import Options

_MAX_HEAD_SIZE = 512
# The kernels load rows in vectors of this many elements.
_ALIGNMENT = 8
# They take four runs of broadcast axes and four of others. `vmap` may add one to a gradient.
_MAX_RUNS = 7
# The arrays whose last axis is a head's features, as is that of their gradients.
_FEATURES = ("query", "key", "value", "qkv", "kv", "out", "out_low", "given_keys")

# Queries and keys that a gradient reduces over are folded into one such tile.
_TILE_ROWS, _TILE_COLUMNS = 128, 64
# Four thread blocks for each SM of an H100. A constant, so that the reduction order is one too.
_ENOUGH_BLOCKS = 528
_FEWEST_STEPS = 4


class _Sizes(NamedTuple):
    """Named as `attention_workspace`'s arguments are."""

    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int


def uncovered(operands: Shaped, options: Options) -> str | None:
    inputs = {name: x for name, x in operands.items() if name in _FEATURES}
    for name, array in inputs.items():
        if array.dtype == jnp.float64:
            return "the kernels take bfloat16, float16 or float32, but the inputs are float64"
        if array.shape[-1] > _MAX_HEAD_SIZE:
            return (
                f"the kernels take head sizes up to {_MAX_HEAD_SIZE}, but {name} has "
                f"{array.shape[-1]}"
            )
    full = _batch_and_heads(operands)
    for name in ("bias", "mask", "mask_blocks"):
        own = operands[name].shape[:-2] if name in operands else full
        in_full = (x == size for x, size in zip(own, full, strict=True) if size > 1)
        if len(list(itertools.groupby(in_full))) > _MAX_RUNS:
            return (
                f"the kernels take at most {_MAX_RUNS} alternating runs of broadcast and other "
                f"axes, but {name} has the batch axes and heads {own} beside {full}"
            )
    return None


def _batch_and_heads(operands: Shaped) -> Shape:
    if "key" in operands:
        *batch, _, heads, _ = operands["query"].shape
        return (*batch, heads)
    *leading, _, batch_size, heads, _, _ = _packed(operands).shape
    return (*leading, batch_size, heads)


def _packed(operands: Shaped) -> Any:
    return operands["qkv" if "qkv" in operands else "kv"]


def _has_features(name: str) -> bool:
    return name.removesuffix(GRAD) in _FEATURES


def adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: Options) -> Arrays:
    """For query, key and value that are `[..., tokens, heads, features]`."""
    dtype = next(iter(operands.values())).dtype
    buffers = {
        name: padded(x, _ALIGNMENT) if _has_features(name) else x for name, x in operands.items()
    }
    if "bias" in operands:
        buffers["bias"] = _bias(operands["bias"], dtype)
    if "mask_blocks" in operands:
        buffers["mask_blocks"], buffers["mask_bits"] = block_mask.pooled(
            operands["mask_blocks"], operands["mask_bits"]
        )
    if "query_segments" in operands:
        buffers |= _int32_segments(operands["query_segments"], operands["key_segments"])

    lse = {**operands, **wanted}["residual"]
    sizes = _sizes(buffers, lse.shape)
    shapes = {name: _result_buffer(name, x, sizes, lse, dtype) for name, x in wanted.items()}
    if "out_grad" in buffers and "given_keys" not in buffers:
        # Without this buffer, the query gradient goes uncorrected.
        shape = (sizes.batch, sizes.key_heads, sizes.head_size)
        shapes["typical_key"] = jax.ShapeDtypeStruct(shape, np.float32)
    scratch = _workspace(buffers | shapes, sizes, dtype, options)
    results = launch(buffers, shapes | {"workspace": jax.ShapeDtypeStruct((scratch,), np.uint8)})
    return {name: _finalize(name, results[name], x) for name, x in wanted.items()}


def adapt_time_first(launch: Launch, operands: Arrays, wanted: Shaped, options: Options) -> Arrays:
    """For interleaved projections, which the kernels take with no axis before time."""
    leading = _packed(operands).shape[:-5]
    if not leading:
        return adapt(launch, operands, wanted, options)
    rank = len(leading)

    def folded(shape: Shape) -> Shape:
        return (shape[rank], math.prod(leading) * shape[rank + 1], *shape[rank + 2 :])

    def unfold(array: jax.Array, shape: Shape) -> jax.Array:
        return jnp.moveaxis(array.reshape(shape[rank], *leading, *shape[rank + 1 :]), 0, rank)

    buffers = {
        name: jnp.moveaxis(x, rank, 0).reshape(folded(x.shape)) if _has_features(name) else x
        for name, x in operands.items()
    }
    shapes = {
        name: jax.ShapeDtypeStruct(folded(x.shape), x.dtype) if _has_features(name) else x
        for name, x in wanted.items()
    }
    return {
        name: unfold(x, wanted[name].shape) if _has_features(name) else x
        for name, x in adapt(launch, buffers, shapes, options).items()
    }


def _sizes(buffers: Shaped, lse_shape: Shape) -> _Sizes:
    *batch, queries, heads = lse_shape
    if "key" in buffers:
        keys, key_heads, head_size = buffers["key"].shape[-3:]
        value_size = buffers["value"].shape[-1]
    else:
        keys, _, key_heads, _, head_size = _packed(buffers).shape
        value_size = head_size
    return _Sizes(math.prod(batch), queries, keys, heads, key_heads, head_size, value_size)


def _workspace(buffers: Shaped, sizes: _Sizes, dtype: np.dtype, options: Options) -> int:
    mask = buffers["mask"].shape if "mask" in buffers else None
    if "mask_blocks" in buffers:  # It needs no room for bits.
        mask = (*buffers["mask_blocks"].shape[:-2], 0, 0)
    return _extension.kernels.attention_workspace(
        is_backward="out_grad" in buffers,
        **sizes._asdict(),
        itemsize=dtype.itemsize,
        mask_shape=None if mask is None else (math.prod(mask[:-3]), *mask[-3:]),
        has_segments="query_segments" in buffers,
        reproducible=options.reproducible,
        corrects_query_grad="typical_key" in buffers or "given_keys" in buffers,
    )


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _aligned(size: int) -> int:
    return _ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def _bias(bias: jax.Array, dtype: np.dtype) -> jax.Array:
    bias = bias if bias.dtype == dtype else bias.astype(jnp.float32)
    if bias.shape[-1] == 1:
        return jnp.broadcast_to(bias, (*bias.shape[:-1], _ALIGNMENT))
    return padded(bias, _ALIGNMENT)


def _int32_segments(query_ids: jax.Array, key_ids: jax.Array) -> Arrays:
    if query_ids.dtype != jnp.int32:
        # Ranks keep the ids apart, and in the order that lets the kernels skip tiles.
        known = jnp.sort(jnp.concatenate([query_ids.ravel(), key_ids.ravel()]))
        query_ids, key_ids = (
            jnp.searchsorted(known, ids).astype(jnp.int32) for ids in (query_ids, key_ids)
        )
    return {"query_segments": query_ids, "key_segments": key_ids}


def _result_buffer(name: str, wanted: Any, sizes: _Sizes, lse: Any, dtype: np.dtype) -> Any:
    if _has_features(name):
        return jax.ShapeDtypeStruct((*wanted.shape[:-1], _aligned(wanted.shape[-1])), wanted.dtype)
    if name == "bias_grad":
        return _partial_sums(wanted.shape, sizes, dtype if wanted.dtype == dtype else jnp.float32)
    if name == "alibi_slopes_grad":
        return _partial_sums((*wanted.shape, 1, 1), sizes, jnp.float32)
    return jax.ShapeDtypeStruct(lse.shape, jnp.float32)


def _partial_sums(shape: Shape, sizes: _Sizes, dtype: Any) -> jax.ShapeDtypeStruct:
    """The buffer in which the kernel sums score gradients towards `[..., H, T, S]` = `shape`.

    It has `dtype` only if nothing is left to sum.
    """
    *kept, own_rows, own_columns = shape
    rows, columns = sizes.queries, _aligned(sizes.keys)
    tiles = sizes.batch * sizes.heads * _tile_count(rows, columns)
    sums_rows, sums_columns = own_rows != sizes.queries, own_columns != sizes.keys
    rows = min(rows, _TILE_ROWS) if sums_rows else rows
    columns = min(columns, _TILE_COLUMNS) if sums_columns else columns

    blocks = math.prod(kept) * _tile_count(rows, columns)
    parts = max(min(_ceil_div(_ENOUGH_BLOCKS, blocks), tiles // blocks // _FEWEST_STEPS), 1)
    is_final = parts == 1 and not sums_rows and not sums_columns
    return jax.ShapeDtypeStruct((parts, *kept, rows, columns), dtype if is_final else jnp.float32)


def _tile_count(rows: int, columns: int) -> int:
    return _ceil_div(rows, _TILE_ROWS) * _ceil_div(columns, _TILE_COLUMNS)


def _finalize(name: str, buffer: jax.Array, wanted: Any) -> jax.Array:
    if name == "sinks_grad":
        return buffer.sum(-2)
    if name == "alibi_slopes_grad":
        return buffer.sum((0, -2, -1))
    if name == "bias_grad":
        buffer = buffer.sum(0) if len(buffer) > 1 else buffer.squeeze(0)
        folded = tuple(dim for dim in (-2, -1) if wanted.shape[dim] == 1 < buffer.shape[dim])
        buffer = buffer.sum(folded, keepdims=True) if folded else buffer
    return buffer[..., : wanted.shape[-1]].astype(wanted.dtype)

"""Checks attention's arguments and brings each to the form that the primitives take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism.declaration import Arrays, Shape
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, dropout


def query_key_value(query: Any, key: Any, value: Any) -> Arrays:
    layouts = {"query": "[..., T, H, D]", "key": "[..., S, K, D]", "value": "[..., S, K, E]"}
    arrays = {
        name: arguments.floats(name, array)
        for name, array in zip(layouts, (query, key, value), strict=True)
    }
    for name, array in arrays.items():
        if array.ndim < 3:
            raise ValueError(
                f"{name} must have at least three axes, {layouts[name]}, but got the shape "
                f"{array.shape}. For a single head, add an axis with {name}[..., None, :]."
            )
    query, key, value = arrays.values()
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value must have one dtype, but got {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Convert them with .astype."
        )

    def refuse(rule: str, fix: str) -> ValueError:
        shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
        return ValueError(f"{rule}, but got {shapes}. {fix}.")

    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        raise refuse(
            "query, key and value must have the same batch axes",
            "Use jnp.broadcast_to on those that the batch shares",
        )
    if key.shape[-3:-1] != value.shape[-3:-1]:
        raise refuse(
            "key and value must have the same length S and head count K",
            "Lay them out as [..., S, K, D] and [..., S, K, E]",
        )
    if query.shape[-1] != key.shape[-1]:
        raise refuse(
            "query and key must have the same head size D",
            "Lay them out as [..., T, H, D] and [..., S, K, D]",
        )
    # GQA: each KV head serves H / K query heads.
    heads, key_heads = query.shape[-2], key.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise refuse(
            f"The {key_heads} key heads must divide the {heads} query heads",
            "Put the heads on the second axis from the end, with H a multiple of K",
        )
    return arrays


def default_scale(query: Any) -> float | jax.Array:
    head_size = query.shape[-1]
    if jax.export.is_symbolic_dim(head_size):
        return jnp.asarray(head_size) ** -0.5
    return max(head_size, 1) ** -0.5


def scale(value: Any, like: Any) -> float | jax.Array:
    """A Python number, or an array that broadcasts to the batch shape of queries or scores."""
    if arguments.is_python_number(value):
        return arguments.number("scale", value)
    value = arguments.reals("scale", value)
    fix = "For a scale that varies, multiply the queries or the scores by it and pass scale=1"
    arguments.require_shape("scale", value, (), "one number for all scores", fix)
    return value.astype(wide_dtype(like)).reshape((1,) * (like.ndim - 3))


def _unbatched(value: jax.Array, batch_rank: int, rank: int) -> jax.Array:
    """Drops the batch axis of size 1 that `jax.nn` takes beside inputs that have none."""
    extra = batch_rank == 0 and value.ndim == rank + 1 and value.shape[0] == 1
    return value[0] if extra else value


def bias_and_mask(bias: Any, mask: Any, scores: Shape) -> Arrays:
    arrays = {}
    if bias is not None:
        arrays["bias"] = arguments.reals("bias", bias)
    if mask is not None:
        arrays["mask"] = arguments.booleans("mask", mask)
    arrays = {name: _unbatched(x, len(scores) - 3, 3) for name, x in arrays.items()}
    layout = "[..., H, T, S]"
    return {name: arguments.broadcastable(name, x, scores, layout) for name, x in arrays.items()}


def query_offset(value: Any, batch: Shape) -> int | jax.Array:
    """A Python int, or an array that broadcasts to the batch shape."""
    if arguments.is_python_int(value):
        return min(max(int(value), arguments.INT32_MIN), arguments.INT32_MAX)
    value = arguments.saturated_int32("query_offset", value)
    if value.ndim:
        meaning = "one per batch entry, or be a scalar"
        fix = "Pass the position of each entry's first query alone"
        arguments.require_shape("query_offset", value, batch, meaning, fix)
        return value
    return value.reshape((1,) * len(batch))


def lengths(name: str, value: Any, batch: Shape) -> jax.Array:
    """The length of each sequence of a padded varlen batch."""
    value = _unbatched(arguments.saturated_int32(name, value), len(batch), 0)
    fix = "Pass each entry's number of real tokens, which is mask.sum(-1) for a padding mask"
    arguments.require_shape(name, value, batch, "one length per batch entry", fix)
    return value


def per_head(name: str, value: Any, batch: Shape, heads: int) -> jax.Array:
    value = arguments.reals(name, value)
    fix = "Map over a batch of them with jax.vmap"
    if value.ndim == 1:
        fix = "Use jnp.repeat on numbers per key head; inside shard_map, split them like the heads"
    arguments.require_shape(name, value, (heads,), "one number per query head", fix)
    return arguments.with_batch_axes(value, len(batch))


def _is_pair(value: Any, batch_rank: int) -> bool:
    return isinstance(value, tuple) or (
        isinstance(value, list) and len(value) == 2 and np.ndim(value[0]) > batch_rank
    )


def segment_pair(value: Any, batch_rank: int) -> list[Any]:
    """The ids of the queries and of the keys."""
    is_pair = _is_pair(value, batch_rank)
    if is_pair and len(value) != 2:
        raise ValueError(
            f"segment_ids must be an array or a pair of arrays, but got a tuple of {len(value)}. "
            "Pass (query_ids, key_ids)."
        )
    ids = [arguments.integers("segment_ids", x) for x in (value if is_pair else (value, value))]
    if all(isinstance(x, np.ndarray) for x in ids):
        # Renumbering keeps 64-bit ids apart, which JAX would cut to 32 bits.
        known = np.union1d(*ids)
        ids = [np.asarray(np.searchsorted(known, x), np.int32) for x in ids]
    return ids


def segments(value: Any, batch: Shape, queries: int, keys: int) -> Arrays:
    if queries != keys and not _is_pair(value, len(batch)):
        raise ValueError(
            f"A single segment_ids array needs as many queries as keys, but got {queries} and "
            f"{keys}. Pass a pair, (query_ids, key_ids)."
        )
    ids = segment_pair(value, len(batch))
    fix = "Pad or slice the ids as you do the tokens, and put the queries' first in a pair"
    arguments.require_shape("segment_ids", ids[0], (*batch, queries), "one id per query", fix)
    arguments.require_shape("segment_ids", ids[1], (*batch, keys), "one id per key", fix)
    dtype = jnp.int32 if all(x.dtype.itemsize <= 4 for x in ids) else jnp.result_type(int)
    for x in ids:
        is_cut = isinstance(x, np.ndarray) and x.dtype.itemsize > np.dtype(dtype).itemsize
        if is_cut and np.any(x.astype(dtype) != x):
            raise ValueError(
                f"Beside a JAX array, NumPy segment_ids must fit int32, but got {x.min()} to "
                f"{x.max()}. Renumber them, or pass both as NumPy arrays."
            )
    query_ids, key_ids = (jnp.asarray(x.astype(dtype)) for x in ids)
    return {"query_segments": query_ids, "key_segments": key_ids}


def window(value: Any) -> tuple[int | None, int | None] | None:
    """The sliding window's two sides, with None for one so wide that it is no bound."""
    if value is None:
        return None
    sides = value if isinstance(value, tuple | list) else (value, value)
    sides = [arguments.integer("local_window_size", side) for side in sides]
    if len(sides) != 2 or min(sides) < 0:
        raise ValueError(
            f"local_window_size must be an int or a pair (left, right), none negative, but got "
            f"{value}. Pass (W - 1, 0) for the last W keys, or None for no window."
        )
    left, right = (None if side > arguments.INT32_MAX else side for side in sides)
    return left, right


def traced_window(value: Any, batch: Shape) -> tuple[tuple[int | None, int | None] | None, Arrays]:
    """Like `window`, but a side that is an array is None there, and an operand beside it."""
    name = "local_window_size"
    if _is_array(value) and value.shape == (2,):
        value = value[0, ...], value[1, ...]  # NumPy's sides stay arrays too.
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2 or not any(map(_is_array, sides)):
        return window(value), {}
    operands = {}
    for operand, side in zip(("window_left", "window_right"), sides, strict=True):
        if _is_array(side):
            side = arguments.saturated_int32(name, side)
            fix = "Map over a batch of windows with jax.vmap"
            arguments.require_shape(name, side, (), "one number for each side", fix)
            operands[operand] = arguments.with_batch_axes(side, len(batch))
    unbounded = arguments.INT32_MAX + 1
    return window(tuple(unbounded if _is_array(x) else x for x in sides)), operands


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def dropout_rate(value: Any) -> float:
    if not 0 <= arguments.number("dropout_rate", value) < 1:
        raise ValueError(
            f"dropout_rate must lie in [0, 1), but got {value}. Pass the share of probabilities "
            "to drop, or 0 for none."
        )
    return float(value)


def dropout_seeds(rng: Any, rate: float, shared: bool, batch: Shape, heads: int) -> Arrays:
    if rng is None and rate:
        raise ValueError(
            f"Dropout needs a key, but got dropout_rate={rate} and dropout_rng=None. "
            "Pass dropout_rng=jax.random.key(seed)."
        )
    key = None if rng is None else _typed_key(rng)
    if key is None or not rate:
        return {}
    if shared:
        batch, heads = (1,) * len(batch), 1
    return {"dropout_seeds": dropout.seeds(key, batch, heads)}


def _typed_key(rng: Any) -> jax.Array:
    key = rng = arguments.array("dropout_rng", rng)
    if rng.dtype == np.uint32 and rng.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
        key = jax.random.wrap_key_data(jnp.asarray(rng))
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape:
        raise TypeError(
            f"dropout_rng must be one JAX key, but got {rng.dtype} of shape {rng.shape}. "
            "Make one with jax.random.key(seed)."
        )
    return jnp.asarray(key)

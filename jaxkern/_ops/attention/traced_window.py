"""Runs a traced sliding window on kernels that take only a static one, in linear memory.

Cut the keys into chunks as wide as the window. A window is then the end of one chunk and the start
of the next, and segment ids can pick each chunk. That leaves one bound for each: the lower for the
first, and the upper for the second. So the kernels get the keys twice, with a gap that puts those
bounds a static distance apart:

    keys       | 0 . . . . . . . . S | gap | 0 . . . . . . . . S |
    band            [================================]
    segments      [ chunk c - 1 ]                 [ chunk c ]

The gap shrinks as the window grows. The kernels skip it, and every other block that the segments
hide. It is still one softmax, so only the gradients of keys and values are rounded once more.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import GRAD, Arrays, Shaped
from jaxkern._ops.attention.reference.attention import WINDOW, Options, window_sides
from jaxkern._ops.common import arguments, positions

# One pass of the kernels, from its operands, the shapes wanted and the options.
Run = Callable[[Arrays, Shaped, Options], Arrays]

# These go by a key's index, which its second copy does not keep.
_BY_INDEX = {
    "bias": "bias",
    "mask": "mask",
    "alibi_slopes": "ALiBi",
    "dropout_seeds": "dropout",
}
_COPIED = ("key", "value")


def is_in(operands: Shaped) -> bool:
    return any(name in operands for name in WINDOW)


def uncovered(operands: Shaped) -> str | None:
    if not is_in(operands):
        return None
    if "key" not in operands:
        return "the kernels take no traced local_window_size for interleaved projections"
    if others := [text for name, text in _BY_INDEX.items() if name in operands]:
        return f"the kernels take no traced local_window_size beside {' or '.join(others)}"
    return None


def run_as_static(run: Run, operands: Arrays, wanted: Shaped, options: Options) -> Arrays:
    queries, keys = operands["query"].shape[-3], operands["key"].shape[-3]
    last, width, widest = _band(operands, options)
    length = jnp.clip(operands.get("key_lengths", keys), 0, keys).astype(jnp.int32)
    length = jnp.where(width > 0, length, 0)[..., None]
    last, width = last[..., None], jnp.maximum(width, 1)[..., None]
    second = keys + widest - width

    def along_tokens(count: int) -> jax.Array:
        return arguments.with_batch_axes(jnp.arange(count, dtype=jnp.int32), width.ndim - 1)

    slot = along_tokens(2 * keys + widest - 1)
    is_first = slot < second
    j = jnp.where(is_first, slot, slot - second)
    # The gap repeats real keys: padding may hold NaN, and zeros would skew the typical key.
    source = j % jnp.maximum(length, 1)

    query_ids = (along_tokens(queries) + last) // width
    key_ids = j // width + is_first.astype(jnp.int32)
    if "query_segments" in operands:
        copied = jnp.take_along_axis(operands["key_segments"], source, -1, mode="clip")
        given = operands["query_segments"], copied
        query_ids, key_ids = _ranks_of_pairs(given, (query_ids, key_ids))

    static = {name: x for name, x in operands.items() if name not in WINDOW}
    static |= {name: _rows(operands[name], source) for name in _COPIED}
    static |= {
        "query_offset": (second + last)[..., 0],
        "key_lengths": jnp.where(length > 0, second + length, 0)[..., 0],
        "query_segments": query_ids,
        "key_segments": jnp.where(j < length, key_ids, arguments.INT32_MAX),
    }
    folded = {x + GRAD: static[x] for x in _COPIED if x + GRAD in wanted}
    shapes = {name: jax.ShapeDtypeStruct(x.shape, wanted[name].dtype) for name, x in folded.items()}
    window = (keys + widest - 1, 0)
    options = dataclasses.replace(options, query_offset=None, is_causal=False, window=window)
    results = run(static, {**wanted, **shapes}, options)
    for name in folded:
        grad = results[name]
        results[name] = grad[..., :keys, :, :] + _rows(grad, second + along_tokens(keys))
    return results


def _band(operands: Arrays, options: Options) -> tuple[jax.Array, jax.Array, int]:
    """The greatest visible `j - i`, the count of such distances, and a static bound on that."""
    *batch, queries, _, _ = operands["query"].shape
    nearest, farthest = 1 - queries, operands["key"].shape[-3] - 1
    offset = jnp.asarray(operands.get("query_offset", options.query_offset), jnp.int32)
    first, last = positions.band(offset, *window_sides(operands, options))
    if options.is_causal:
        last = jnp.minimum(last, offset)
        if options.query_offset is not None:
            farthest = min(farthest, max(options.query_offset, nearest))
    first = jnp.broadcast_to(jnp.clip(first, nearest, farthest + 1), batch).astype(jnp.int32)
    last = jnp.broadcast_to(jnp.clip(last, nearest - 1, farthest), batch).astype(jnp.int32)
    return last, last - first + 1, farthest - nearest + 1


def _rows(array: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, tokens[..., None, None], -3, mode="clip")


def _ranks_of_pairs(major: tuple[jax.Array, ...], minor: tuple[jax.Array, ...]) -> list[jax.Array]:
    """One id for each pair of ids, in their order, for the queries and for the keys."""
    pairs = [jnp.concatenate(ids, -1) for ids in (major, minor)]
    tokens = jax.lax.broadcasted_iota(jnp.int32, pairs[0].shape, pairs[0].ndim - 1)
    a, b, tokens = jax.lax.sort((*pairs, tokens), num_keys=2)
    ranks = jnp.cumsum((a != jnp.roll(a, 1, -1)) | (b != jnp.roll(b, 1, -1)), -1, jnp.int32)
    ranks = jnp.put_along_axis(ranks, tokens, ranks, -1, inplace=False)
    return jnp.split(ranks, [major[0].shape[-1]], -1)

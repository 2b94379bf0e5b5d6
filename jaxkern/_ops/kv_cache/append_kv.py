"""`append_kv`: the public function and the declaration of its primitive."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Launch, Operation, Pass, Shaped
from jaxkern._ops.common import arguments
from jaxkern._ops.kv_cache import cache_arguments, cache_buffers
from jaxkern._ops.kv_cache.reference import append_kv as reference
from jaxkern._ops.kv_cache.reference import cache

# The results that overwrite an operand.
IN_PLACE = {f"new_{name}": name for name in cache.CACHES}


def declare_writer(
    per_sequence: Mapping[str, str], shared: Mapping[str, str], **fields: Any
) -> Callable[[Arrays], Operation]:
    """Declares an operation that writes to the caches, and gives its form for some operands.

    Sequences that write to one pool of pages cannot go to different devices. So there they have
    named axes, which stay whole, in place of batch axes.
    """

    @functools.cache
    def declare(is_paged: bool, sequence_axes: int) -> Operation:
        sequences = " ".join(f"sequences{i}" for i in range(sequence_axes))
        own = {**per_sequence, "past_lengths": "", "new_lengths": "", "page_table": "table_pages"}
        axes = dict.fromkeys((*cache.CACHES, *IN_PLACE), cache_buffers.cache_axes(is_paged))
        axes |= {name: f"{sequences} {x}" for name, x in own.items()} | dict(shared)
        return Operation(axes=axes, independent={"key_heads"}, broadcast=shared, **fields)

    def form(operands: Arrays) -> Operation:
        is_paged = "page_table" in operands
        return declare(is_paged, operands["past_lengths"].ndim if is_paged else 0)

    primitive.register(declare(False, 0))
    return form


def _uncovered(operands: Shaped, options: None) -> str | None:
    *batch, tokens, _, _ = shape = operands["key"].shape
    if max(math.prod(batch), tokens) >= cache_buffers.TOO_MANY:
        return f"the kernels take fewer than 2**30 sequences and tokens, but key has {shape}"
    return cache_buffers.uncovered(operands, options)


def _adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: None) -> Arrays:
    flat = cache.with_one_batch_axis(operands, operands["past_lengths"].shape)
    return cache_buffers.launch_in_place(launch, flat, wanted)


_operation_for = declare_writer(
    dict.fromkeys(("key", "value"), "tokens key_heads head_size"),
    {},
    name="append_kv",
    forward=Pass("jaxkern_append_kv", reference.forward, aliases=IN_PLACE, adapter=_adapt),
    results=lambda operands, options: dict.fromkeys(IN_PLACE, operands["key_cache"].dtype),
    required=IN_PLACE,
    uncovered=_uncovered,
    attributes=lambda options: {},
)


def append_kv(
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    past_lengths: ArrayLike,
    *,
    new_lengths: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Writes new keys and values to a KV cache: in place, if it is donated or a loop's carry.

    | Layout | Each cache | Slot `s` of sequence `b` |
    |---|---|---|
    | Contiguous | `[..., capacity, K, D]` | `cache[b, s]` |
    | Paged | `[pages, page_size, K, D]` | `cache[page_table[b, s // page_size], s % page_size]` |

    Any page size works. A token is dropped if its slot is negative or beyond the capacity, or its
    page number is out of range. If a table sends two new tokens to one slot, that slot is left
    with any mix of their features.

    The kernel takes bfloat16, float16 and float32, and fewer than `2**30` slots in a cache,
    elements in a slot, sequences and new tokens. Derivatives are plain JAX.

    Args:
        key_cache: `[..., capacity, K, D]`, or `[pages, page_size, K, D]` beside `page_table`.
        value_cache: With the shape and dtype of `key_cache`.
        key: `[..., T, K, D]`, in the dtype of the caches.
        value: With the shape and dtype of `key`.
        past_lengths: The slot of each sequence's first new token. Integers `[...]` or a scalar, and
            may be traced.
        new_lengths: How many of the `T` tokens are real, by default all, in the same form. The rest
            are not written.
        page_table: Integers `[..., max_pages]`, the block table of a paged cache.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The new `key_cache` and `value_cache`.

    Example:
        ```python
        empty = jnp.zeros((2, 8, 1, 4))  # [B, capacity, K, D]
        new = jnp.ones((2, 2, 1, 4))  # Two tokens for each sequence.
        keys, values = jk.append_kv(empty, empty, new, new, past_lengths=jnp.array([0, 3]))
        assert keys[1, :, 0, 0].tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
        ```
    """
    implementation = arguments.implementation(implementation)
    rows = {"key": arguments.floats("key", key), "value": arguments.floats("value", value)}
    arguments.require_axes("key", rows["key"], 3, "[..., T, K, D]")
    batch = rows["key"].shape[:-3]
    operands = cache_arguments.caches(key_cache, value_cache, page_table, batch)
    keys = operands["key_cache"]
    shape = (*rows["key"].shape[:-2], *keys.shape[-2:])
    for name, array in rows.items():
        fix = "Give key and value the same tokens, and allocate the caches with their K and D"
        meaning = f"[..., T, K, D] for caches of {keys.shape}"
        arguments.require_shape(name, array, shape, meaning, fix)
        arguments.require_dtype(name, array, "key_cache", keys)
    operands |= rows
    operands |= cache_arguments.per_sequence(
        batch, past_lengths=past_lengths, new_lengths=new_lengths
    )
    new_keys, new_values = pairing.apply(
        _operation_for(operands), operands, None, implementation, tuple(IN_PLACE)
    )
    return new_keys, new_values

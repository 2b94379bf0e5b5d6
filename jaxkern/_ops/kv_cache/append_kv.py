"""`append_kv`: the public function and the declaration of its primitive."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Launch, Operation, Pass, Shaped
from jaxkern._ops.common import arguments
from jaxkern._ops.kv_cache import cache_arguments, cache_buffers
from jaxkern._ops.kv_cache.cache_arguments import Layout
from jaxkern._ops.kv_cache.reference import append_kv as reference
from jaxkern._ops.kv_cache.reference import cache

# The results that overwrite an operand.
IN_PLACE = {f"new_{name}": name for name in cache.CACHES}


def declare_writer(
    per_token: Mapping[str, str], shared: Mapping[str, str], **fields: Any
) -> Callable[[Layout], Operation]:
    """Declares an operation that writes to the caches, and gives its form for a layout.

    Sequences that write to one pool of pages, or share their packed tokens, cannot go to different
    devices. So there they have named axes, which stay whole, in place of batch axes.
    """
    shared = {**shared, **dict.fromkeys(cache.SCALES, "key_heads")}

    @functools.cache
    def declare(is_paged: bool, is_packed: bool, sequence_axes: int) -> Operation:
        sequences = " ".join(f"sequences{i}" for i in range(sequence_axes))
        leading = "pages" if is_paged else sequences
        axes = cache_buffers.cache_axes(leading) | cache_buffers.cache_axes(leading, "new_")
        axes |= {k: f"{sequences * (not is_packed)} tokens {x}" for k, x in per_token.items()}
        axes |= dict.fromkeys(("past_lengths", "new_lengths", "starts"), sequences)
        axes |= {"page_table": f"{sequences} table_pages", **shared}
        return Operation(axes=axes, independent={"key_heads"}, broadcast=shared, **fields)

    def form(layout: Layout) -> Operation:
        return declare(
            layout.is_paged, layout.is_packed, len(layout.sequences) - batch_rank(layout)
        )

    primitive.register(declare(False, False, 0))
    return form


def batch_rank(layout: Layout) -> int:
    """Of a writer's operands."""
    return 0 if layout.is_paged else len(layout.batch)


def new_caches(operands: Shaped) -> dict[str, Any]:
    """The results' names and dtypes."""
    return {name: operands[x].dtype for name, x in IN_PLACE.items() if x in operands}


def written(new_cache: jax.Array) -> jax.Array:
    """A cotangent has its array's dtype, and in fp8 most would underflow to 0 unseen."""
    return _without_gradient(new_cache) if new_cache.dtype == cache.FP8 else new_cache


@jax.custom_vjp
def _without_gradient(new_cache: jax.Array) -> jax.Array:
    return new_cache


def _refuse_gradient(_: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise TypeError(
            "No gradient passes through a write to an fp8 cache, because JAX would round it to "
            "fp8 too. Use a cache in the dtype of the new tokens, or jax.lax.stop_gradient on "
            "what is written."
        )
    return (None,)


_without_gradient.defvjp(lambda x: (x.value, None), _refuse_gradient, symbolic_zeros=True)


def _uncovered(operands: Shaped, options: None) -> str | None:
    *batch, tokens, _, _ = shape = operands["key"].shape
    if max(math.prod(batch), tokens) >= cache_buffers.TOO_MANY:
        return f"the kernels take fewer than 2**30 sequences and tokens, but key has {shape}"
    return cache_buffers.uncovered(operands, "key")


def _adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: None) -> Arrays:
    flat = reference.flatten(operands, cache.sides(operands))
    return cache_buffers.launch_in_place(launch, flat, wanted)


_operation_for = declare_writer(
    {"key": "key_heads head_size", "value": "key_heads value_size"},
    {},
    name="append_kv",
    forward=Pass("jaxkern_append_kv", reference.forward, aliases=IN_PLACE, adapter=_adapt),
    results=lambda operands, options: new_caches(operands),
    required=IN_PLACE,
    uncovered=_uncovered,
)


def append_kv(
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    key: ArrayLike,
    value: ArrayLike | None,
    past_lengths: ArrayLike,
    *,
    new_lengths: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    packed: bool = False,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, Any]:
    """Writes new keys and values to a KV cache: in place, if it is donated or a loop's carry.

    | Layout | Each cache | Slot `s` of sequence `b` |
    |---|---|---|
    | Contiguous | `[..., capacity, K, D]` | `cache[b, s]` |
    | Paged | `[pages, page_size, K, D]` | `cache[page_table[b, s // page_size], s % page_size]` |

    Any page size works. A token is dropped if its slot is negative or beyond the capacity, or its
    page number is out of range. If a table sends two new tokens to one slot, that slot is left
    with any mix of their features.

    The caches have the dtype of the new tokens, or are `float8_e4m3fn`. A slot of those holds
    `x / scale`, saturated at ±448 and rounded to nearest.

    The kernel takes bfloat16, float16 and float32, and fewer than `2**30` slots in a cache,
    elements in a slot, sequences and new tokens. Derivatives are plain JAX, and refused for an fp8
    cache.

    Args:
        key_cache: `[..., capacity, K, D]`, or `[pages, page_size, K, D]` beside `page_table`.
        value_cache: Like `key_cache`, with a head size `E` of its own. None for a latent cache.
        key: `[..., T, K, D]`.
        value: `[..., T, K, E]`, in the dtype of `key`. None for a latent cache.
        past_lengths: The slot of each sequence's first new token. Integers `[...]` or a scalar, and
            may be traced.
        new_lengths: How many of the `T` tokens are real, by default all, in the same form. The rest
            are not written.
        page_table: Integers `[..., max_pages]`, the block table of a paged cache.
        packed: The tokens are `[N, K, D]`, and sequence `b` owns the next `new_lengths[b]` of them.
            The rest are padding. With a negative count, or a sum above `N`, nothing is written.
        key_scale: For an fp8 cache: a scalar or `[K]`, by default 1. May be traced.
        value_scale: Likewise.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The new `key_cache` and `value_cache`, or None in its place.

    Example:
        ```python
        empty = jnp.zeros((2, 8, 1, 4))  # [B, capacity, K, D]
        new = jnp.ones((2, 2, 1, 4))  # Two tokens for each sequence.
        keys, values = jk.append_kv(empty, empty, new, new, past_lengths=jnp.array([0, 3]))
        assert keys[1, :, 0, 0].tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
        ```
    """
    implementation = arguments.implementation(implementation)
    if (value is None) != (value_cache is None):
        raise ValueError(
            "value and value_cache go together, but one is None. Pass None for both for a latent "
            "cache."
        )
    given = {"key": key} if value is None else {"key": key, "value": value}
    rows = {name: arguments.floats(name, x) for name, x in given.items()}
    arguments.require_axes("key", rows["key"], 3, "[..., T, K, D]")
    tokens = rows["key"].shape[:-2]
    operands, layout = cache_arguments.caches(key_cache, value_cache, page_table, tokens, packed)
    for name, array in rows.items():
        own = operands[f"{name}_cache"]
        fix = "Give key and value the same tokens, and allocate the caches with their K and D"
        meaning = f"[..., T, K, D] for caches of {own.shape}"
        arguments.require_shape(name, array, (*tokens, *own.shape[-2:]), meaning, fix)
        cache_arguments.require_dtype(name, array, own)
        arguments.require_dtype(name, array, "key", rows["key"])
    operands |= rows | cache_arguments.scales(operands, batch_rank(layout), key_scale, value_scale)
    operands |= cache_arguments.per_sequence(
        layout, past_lengths=past_lengths, new_lengths=new_lengths
    )
    names = tuple(new_caches(operands))
    results = pairing.apply(_operation_for(layout), operands, None, implementation, names)
    new_keys, *new_values = map(written, results)
    return new_keys, new_values[0] if new_values else None

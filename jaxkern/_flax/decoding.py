"""Gives the one query of a decode step its place in the sequence.

Flax's modules do not tell their `attention_fn` that they decode, or at which position, and a
function in between need not pass new keywords on. So this finds the module among the callers.
"""

import inspect
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._ops.common import arguments, attention_arguments

_POSITIONAL = ("local_window_size", "alibi_slopes", "query_seq_lengths", "segment_ids", "bias")


def at_decoded_position(
    flax_module: type, query: jax.Array, key: jax.Array, value: jax.Array, options: dict[str, Any]
) -> dict[str, Any]:
    """Attention's options, which describe the whole sequence, for the query at hand.

    They stay as they are unless a call of `flax_module` is decoding. `options` has the bias and
    the mask too.
    """
    is_positional = any(options.get(name) is not None for name in _POSITIONAL)
    if not (is_positional or options.get("is_causal", False) is not False):
        return options
    if query.shape[-3:-2] != (1,) or key.shape[-3:-2] == (1,):
        return options
    caller = _variables_of_call(flax_module)
    if caller is None or not caller.get("decode", caller["self"].decode):
        return options
    module, offset = caller["self"], options.get("query_offset", 0)
    bound = getattr(module.attention_fn, "keywords", {})
    if isinstance(offset, jax.Array) and offset is not bound.get("query_offset"):
        return options  # A function in between has found the position itself.

    position = _position(caller, (query, key, value), options["mask"])
    offset = arguments.saturated_int32("query_offset", offset)
    moved: dict[str, Any] = {"query_offset": offset + position}
    if (lengths := options.get("query_seq_lengths")) is not None:
        lengths = arguments.saturated_int32("query_seq_lengths", lengths)
        moved["query_seq_lengths"] = (position < lengths).astype(jnp.int32)
    if (ids := options.get("segment_ids")) is not None:
        query_ids, key_ids = attention_arguments.segment_pair(ids, query.ndim - 3)
        moved["segment_ids"] = _row(query_ids, position, -1), key_ids
    for name in ("bias", "mask"):
        if options[name] is not None:
            moved[name] = _row(arguments.array(name, options[name]), position, -2)
    return options | moved


def _variables_of_call(flax_module: type) -> dict[str, Any] | None:
    """The local variables of the innermost call of that class."""
    code = inspect.unwrap(flax_module.__call__).__code__
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else dict(frame.f_locals)


def _position(caller: dict[str, Any], inputs: tuple[jax.Array, ...], mask: Any) -> jax.Array:
    module = caller["self"]
    if any(x is own for x in (*inputs, mask) if x is not None for own in caller.values()):
        is_nnx = hasattr(module, "cache_index")
        index = module.cache_index[...] if is_nnx else module.get_variable("cache", "cache_index")
        # The module has already counted this token, unless Linen is only creating the cache.
        return jnp.maximum(index - 1, 0).astype(jnp.int32)
    # No array came straight from the module, so a `jit` may lie in between, which would keep the
    # first step's index for ever. The cache's mask ends at the query too, and is an argument.
    if mask is None:
        raise ValueError(
            "A decoded query needs its position, but the attention_fn that calls jaxkern's passes "
            "on neither the mask nor any of the module's arrays. Give it a parameter `mask`, and "
            "pass that on."
        )
    slots = jnp.broadcast_to(jnp.arange(mask.shape[-1], dtype=jnp.int32), mask.shape)
    return jnp.where(mask.astype(bool), slots, 0).max(initial=0)


def _row(array: Any, position: jax.Array, axis: int) -> Any:
    """The query's entry along an axis of queries. One that is broadcast stays."""
    if array.ndim < -axis or array.shape[axis] == 1:
        return array
    return jax.lax.dynamic_slice_in_dim(array, position, 1, axis % array.ndim)

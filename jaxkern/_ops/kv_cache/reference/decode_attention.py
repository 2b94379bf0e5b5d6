"""Attention over a KV cache in plain JAX.

query [..., T, H, D]     lengths, new_lengths, starts, scale [...]
alibi_slopes, sinks [..., H]     the caches, as in `cache`
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jaxkern._numerics import Arrays
from jaxkern._ops.attention import AttentionOptions, reference_forward
from jaxkern._ops.kv_cache.reference import cache


@dataclasses.dataclass(frozen=True)
class Options:
    """The Python values of a call. `scale` is None when it is an operand."""

    scale: float | None
    window_left: int | None
    softcap: float | None

    def for_attention(self, query: jax.Array) -> AttentionOptions:
        """float32 keeps its accuracy, so that prefill and decode agree."""
        precision = Precision.DEFAULT if query.dtype.itemsize == 2 else Precision.HIGHEST
        return AttentionOptions(
            scale=self.scale,
            query_offset=None,
            is_causal=True,
            window=None if self.window_left is None else (self.window_left, None),
            softcap=self.softcap,
            dropout_rate=0.0,
            precision=(precision, precision),
            reproducible=False,
        )


def forward(operands: Arrays, options: Options) -> Arrays:
    flat = cache.with_one_batch_axis(operands, operands["lengths"].shape)
    live = cache.live(flat, flat["query"].shape[1], options.window_left)
    slots = jnp.arange(cache.capacity(flat), dtype=jnp.int32)[None]
    is_live = (live.first[:, None] <= slots) & (slots < live.end[:, None])
    # The others are cleared, since a NaN would survive a weight of zero.
    key, value = (
        jnp.where(is_live[..., None, None], cache.read(flat[name], flat), 0)
        for name in cache.CACHES
    )
    dense: Arrays = {x: flat[x] for x in ("query", "scale", "alibi_slopes", "sinks") if x in flat}
    dense |= {"key": key, "value": value, "mask": is_live[:, None, None]}
    dense |= {"query_offset": live.position, "query_lengths": live.queries}
    results = reference_forward(dense, options.for_attention(dense["query"]))

    is_bad, shape = live.is_bad[:, None, None], operands["query"].shape
    return {
        "out": jnp.where(is_bad[..., None], jnp.nan, results["out"]).reshape(shape),
        "residual": jnp.where(is_bad, jnp.nan, results["residual"]).reshape(shape[:-1]),
    }


def gather(operands: Arrays, options: None) -> Arrays:
    """Each sequence's slots from `starts` on, moved to the front of dense arrays.

    Only those before `lengths` count. There is one batch axis.
    """
    slots = (
        operands["starts"][:, None] + jnp.arange(cache.capacity(operands), dtype=jnp.int32)[None]
    )
    pages = operands["page_table"].shape[1:] if "page_table" in operands else ()
    results = {}
    for name, result in zip(cache.CACHES, ("key", "value"), strict=True):
        every = cache.read(operands[name], operands)
        moved = jnp.take_along_axis(every, slots[..., None, None], 1, mode="clip")
        results[result] = moved.reshape(len(slots), *pages, *operands[name].shape[1:])
    return results

"""The contract rows of the operations on caches, whose derivatives are the references'."""

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from contract_rows import Row


def _table(x, pages):
    """The same pages for every sequence of `x`, of which `shard_map` shows only some."""
    return np.tile(pages, (len(x), 1))


def _append(key_cache, value_cache, key, *, implementation):
    options = {"new_lengths": 2, "implementation": implementation}
    return jk.append_kv(key_cache, value_cache, key, 2 * key, 1, **options)


def _append_to_pages(key_cache, value_cache, key, *, implementation):
    options = {"page_table": np.array([[3, 0], [1, 4]]), "implementation": implementation}
    return jk.append_kv(key_cache, value_cache, key, 2 * key, np.array([1, 0]), **options)


def _decode(query, key_cache, value_cache, sinks, *, implementation):
    options = {"starts": 1, "sinks": sinks, "softcap": 5.0, "implementation": implementation}
    return jk.decode_attention(query, key_cache, value_cache, 5, return_residual=True, **options)


def _decode_from_pages(query, key_cache, value_cache, scale, *, implementation):
    options = {"page_table": _table(query, [4, 0, 2]), "scale": 0.25 + scale / 64}
    out = jk.decode_attention(
        query, key_cache, value_cache, 5, implementation=implementation, **options
    )
    return (out,)


def _cached_attention(key_cache, value_cache, qkv, *, implementation):
    options = {"heads": 2, "rotary_dim": 4, "implementation": implementation}
    out, *caches = jk.inference.cached_attention(qkv, key_cache, value_cache, 3, **options)
    return *caches, out


_HEADS, _POOLED = P("data", None, "model"), P(None, None, "model")

ROWS = [
    Row(
        "append_kv",
        _append,
        shapes=((2, 5, 2, 4), (2, 5, 2, 4), (2, 3, 2, 4)),
        dtypes=(jnp.bfloat16,) * 3,
        specs=(_HEADS,) * 3,
        result_specs=(_HEADS,) * 2,
        custom_calls=("jaxkern_append_kv",),
    ),
    Row(
        "append_kv_paged",
        _append_to_pages,
        shapes=((5, 2, 2, 4), (5, 2, 2, 4), (2, 3, 2, 4)),
        dtypes=(jnp.float32,) * 3,
        specs=(_POOLED,) * 3,
        result_specs=(_POOLED,) * 2,
        custom_calls=("jaxkern_append_kv",),
    ),
    Row(
        "decode_attention",
        _decode,
        shapes=((2, 2, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8), (4,)),
        dtypes=(jnp.float32,) * 4,
        specs=(_HEADS, _HEADS, _HEADS, P("model")),
        result_specs=(_HEADS,) * 2,
        custom_calls=("jaxkern_decode_attention",),
        kernel_shard=(1, 6, 1, 8),
    ),
    Row(
        "decode_attention_paged",
        _decode_from_pages,
        shapes=((2, 2, 4, 8), (5, 2, 2, 8), (5, 2, 2, 8), ()),
        dtypes=(jnp.float32,) * 4,
        specs=(_HEADS, _POOLED, _POOLED, P()),
        result_specs=(_HEADS,),
        custom_calls=("jaxkern_decode_attention",),
        kernel_shard=(5, 2, 1, 8),
    ),
    Row(
        "cached_attention",
        _cached_attention,
        shapes=((2, 6, 1, 4), (2, 6, 1, 4), (2, 2, 16)),
        dtypes=(jnp.float32,) * 3,
        specs=(P("data"),) * 3,
        result_specs=(P("data"),) * 3,
        custom_calls=("jaxkern_rope_append_kv", "jaxkern_decode_attention"),
    ),
]

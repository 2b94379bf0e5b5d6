"""The first half of `cached_attention` in plain JAX: split, rotate and append.

    qkv [..., T, G, (H + 2K) * D / G]     past_lengths, new_lengths, starts [...]
    frequencies [..., rotary_dim / 2]     query_heads [..., K, H / K]     the caches, as in `cache`

`query_heads` numbers the heads. Split over devices with the caches, it tells each device which
heads of `qkv` are its own.
"""

import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import Arrays
from jaxkern._ops.kv_cache.reference import append_kv, cache
from jaxkern._ops.pointwise import RopeOptions, reference_rope, ungrouped


def own_heads(operands: Arrays) -> Arrays:
    """The operands without `query_heads`, and with only those heads in each group of `qkv`."""
    others = dict(operands)
    qkv, numbers = operands["qkv"], others.pop("query_heads")
    (key_heads, sharing), head_size = numbers.shape[-2:], operands["key_cache"].shape[-1]
    *leading, groups, width = qkv.shape
    own_width = key_heads // groups * (sharing + 2) * head_size
    if own_width == width:
        return others
    keys_in_group = width // head_size // (sharing + 2)
    queries = numbers.reshape(groups, -1) % (keys_in_group * sharing)
    keys = keys_in_group * sharing + queries[:, ::sharing] // sharing
    heads = jnp.concatenate([queries, keys, keys + keys_in_group], -1)
    taken = qkv.reshape(*leading, groups, -1, head_size)[..., np.c_[:groups], heads, :]
    return others | {"qkv": taken.reshape(*leading, groups, own_width)}


def forward(operands: Arrays, options: RopeOptions) -> Arrays:
    key_heads, sharing = operands["query_heads"].shape[-2:]
    operands = own_heads(operands)
    qkv, head_size = operands.pop("qkv"), operands["key_cache"].shape[-1]
    tokens, groups, heads = qkv.shape[:-2], qkv.shape[-2], key_heads * sharing
    qkv = qkv.reshape(*tokens, groups, (heads + 2 * key_heads) // groups, head_size)
    parts = jnp.split(qkv, [heads // groups, (heads + key_heads) // groups], -2)
    query, key, value = map(ungrouped, parts)
    rotated = jnp.concatenate([query, key], -2)

    if options.rotary_dim:
        first = operands["past_lengths"] - operands.get("starts", 0)
        arrays = {"x": rotated, "positions": first[..., None] + jnp.indices(tokens, jnp.int32)[-1]}
        for name in ("frequencies", "frequencies_low"):
            if name in operands:
                *leading, pairs = operands[name].shape
                ones = (1,) * (len(tokens) - len(leading))
                arrays[name] = operands[name].reshape(*leading, *ones, pairs)
        rotated = reference_rope(arrays, options)["out"].astype(qkv.dtype)

    kept = (*cache.CACHES, "past_lengths", "new_lengths", "page_table")
    appended = {name: operands[name] for name in kept if name in operands}
    results = append_kv.forward(appended | {"key": rotated[..., heads:, :], "value": value}, None)
    query = rotated[..., :heads, :].reshape(*tokens, key_heads, sharing, head_size)
    return results | {"query": query}

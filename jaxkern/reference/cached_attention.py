"""The first half of `cached_attention` in plain JAX: split, turn and append.

    qkv [..., T, (H + 2K) * D]     past_lengths, new_lengths, starts [...]
    frequencies [..., rotary_dim / 2]     query_heads [..., K, H / K]     the caches, as in `cache`

`query_heads` numbers the heads. Split over devices with the caches, it tells each device which
heads of `qkv` are its own.
"""

import jax.numpy as jnp

from jaxkern.reference import append_kv, cache, rope
from jaxkern.reference.rows import Arrays


def own_heads(operands: Arrays) -> Arrays:
    """The operands without `query_heads`, and with only those heads in `qkv`."""
    others = dict(operands)
    qkv, numbers = operands["qkv"], others.pop("query_heads")
    (key_heads, group), head_size = numbers.shape[-2:], operands["key_cache"].shape[-1]
    width = key_heads * (group + 2) * head_size
    if width == qkv.shape[-1]:
        return others
    all_heads = qkv.shape[-1] // head_size
    all_key_heads = all_heads // (group + 2)
    queries = numbers.reshape(-1)
    keys = all_key_heads * group + queries[::group] // group
    heads = jnp.concatenate([queries, keys, keys + all_key_heads])
    taken = jnp.take(qkv.reshape(*qkv.shape[:-1], all_heads, head_size), heads, -2, mode="clip")
    return others | {"qkv": taken.reshape(*qkv.shape[:-1], width)}


def forward(operands: Arrays, options: rope.Options) -> Arrays:
    key_heads, group = operands["query_heads"].shape[-2:]
    operands = own_heads(operands)
    qkv, head_size = operands.pop("qkv"), operands["key_cache"].shape[-1]
    tokens, heads = qkv.shape[:-1], key_heads * group
    qkv = qkv.reshape(*tokens, heads + 2 * key_heads, head_size)
    turned, value = qkv[..., : heads + key_heads, :], qkv[..., heads + key_heads :, :]

    if options.rotary_dim:
        first = operands["past_lengths"] - operands.get("starts", 0)
        arrays = {"x": turned, "positions": first[..., None] + jnp.indices(tokens, jnp.int32)[-1]}
        if "frequencies" in operands:
            *leading, pairs = operands["frequencies"].shape
            ones = (1,) * (len(tokens) - len(leading))
            arrays["frequencies"] = operands["frequencies"].reshape(*leading, *ones, pairs)
        turned = rope.forward(arrays, options)["out"].astype(qkv.dtype)

    kept = (*cache.CACHES, "past_lengths", "new_lengths", "page_table")
    appended = {name: operands[name] for name in kept if name in operands}
    results = append_kv.forward(appended | {"key": turned[..., heads:, :], "value": value}, None)
    return results | {"query": turned[..., :heads, :].reshape(*tokens, key_heads, group, head_size)}

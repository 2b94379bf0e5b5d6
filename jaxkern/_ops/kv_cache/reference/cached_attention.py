"""The first half of `cached_attention` in plain JAX: split, normalize, rotate and append.

    qkv [..., T, G, (H + 2K) * D / G]     past_lengths, new_lengths, starts [...]
    positions [..., T]     frequencies [..., rotary_dim / 2]     query_heads [..., K, H / K]
    query_norm_scale, key_norm_scale [..., D]     the caches, as in `cache`

`query_heads` numbers the heads. Split over devices with the caches, it tells each device which
heads of `qkv` are its own.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import Arrays
from jaxkern._ops.kv_cache.reference import append_kv
from jaxkern._ops.pointwise import RopeOptions, reference_rope, ungrouped
from jaxkern._ops.rowwise import NormOptions, reference_norm


@dataclasses.dataclass(frozen=True)
class Options:
    rotation: RopeOptions
    norm_epsilon: float | None


def flatten(operands: Arrays) -> Arrays:
    return append_kv.flatten(_own_heads(operands), ("qkv", "positions"))


def _own_heads(operands: Arrays) -> Arrays:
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


def _normalized(x: jax.Array, scale: jax.Array | None, epsilon: float | None) -> jax.Array:
    if scale is None or epsilon is None:
        return x
    operands = {"x": x, "scale": scale[:, None, None]}
    return reference_norm(operands, NormOptions(centers=False, epsilon=epsilon))["out"].astype(
        x.dtype
    )


def _rotated(x: jax.Array, flat: Arrays, options: RopeOptions) -> jax.Array:
    if options.rotary_dim == 0:
        return x
    first = flat["past_lengths"] - flat.get("starts", 0)
    by_slot = first[:, None] + jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    arrays = {"x": x, "positions": flat.get("positions", by_slot)}
    arrays |= {k: flat[k][:, None] for k in ("frequencies", "frequencies_low") if k in flat}
    return reference_rope(arrays, options)["out"].astype(x.dtype)


def forward(operands: Arrays, options: Options) -> Arrays:
    key_heads, sharing = operands["query_heads"].shape[-2:]
    flat, head_size = flatten(operands), operands["key_cache"].shape[-1]
    (*tokens, groups, _), heads = flat["qkv"].shape, key_heads * sharing
    qkv = flat["qkv"].reshape(*tokens, groups, (heads + 2 * key_heads) // groups, head_size)
    if "new_lengths" in flat:  # Or a NaN in padding would reach the norms' gradients.
        is_real = jnp.arange(tokens[1])[None] < flat["new_lengths"][:, None]
        qkv = jnp.where(is_real[..., None, None, None], qkv, 0)
    parts = jnp.split(qkv, [heads // groups, (heads + key_heads) // groups], -2)
    query, key, value = map(ungrouped, parts)
    query = _normalized(query, flat.get("query_norm_scale"), options.norm_epsilon)
    key = _normalized(key, flat.get("key_norm_scale"), options.norm_epsilon)
    rotated = _rotated(jnp.concatenate([query, key], -2), flat, options.rotation)
    query, key = jnp.split(rotated, [heads], -2)
    query = query.reshape(*operands["qkv"].shape[:-2], key_heads, sharing, head_size)
    return append_kv.append(flat | {"key": key, "value": value}, operands) | {"query": query}

"""The fused interleaved functions behind the signature of `dot_product_attention`."""

import jax.numpy as jnp

import jaxkern as jk


def _pack(*parts):
    """Arrays of the shape `[..., B, S, H, D]` as one `[..., S, B, H*parts*D]`."""
    heads = jnp.concatenate(parts, axis=-1).swapaxes(-4, -3)
    return heads.reshape(*heads.shape[:-2], -1)


def _unpack(out, residual, heads):
    return out.reshape(*out.shape[:-1], heads, -1).swapaxes(-4, -3), residual


def self_attention(query, key, value, **options):
    heads = query.shape[-2]
    results = jk.interleaved.self_attention(_pack(query, key, value), heads=heads, **options)
    return _unpack(*results, heads)


def cross_attention(query, key, value, **options):
    heads = query.shape[-2]
    results = jk.interleaved.cross_attention(
        _pack(query), _pack(key, value), heads=heads, **options
    )
    return _unpack(*results, heads)

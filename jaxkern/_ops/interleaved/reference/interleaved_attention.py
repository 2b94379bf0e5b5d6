"""Attention over interleaved projections in plain JAX: unpacks, attends, and packs again.

    qkv [..., S, B, H, 3, D]   or   query [..., T, B, H, D] and kv [..., S, B, H, 2, D]
    out, out_low [..., T, B, H, D]

Every other array is as in `attention`, with `B` as its last batch axis.
"""

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays
from jaxkern._ops.attention import AttentionOptions, reference_backward, reference_forward

_PARTS = {"qkv": ("query", "key", "value"), "kv": ("key", "value")}


def forward(operands: Arrays, options: AttentionOptions) -> Arrays:
    results = reference_forward(_unpack(operands), options)
    return results | {x: _swap_time_and_batch(results[x]) for x in ("out", "out_low")}


def backward(operands: Arrays, options: AttentionOptions) -> Arrays:
    grads = reference_backward(_unpack(operands), options)
    for name in ("query_grad", "key_grad", "value_grad"):
        grads[name] = _swap_time_and_batch(grads[name])
    for name in _PARTS.keys() & operands.keys():
        grads[f"{name}_grad"] = jnp.stack([grads[f"{x}_grad"] for x in _PARTS[name]], axis=-2)
    if "bias" in operands and operands["bias"].shape[-1] == 1:
        # `qkv` names its time axis after the queries, so the caller may not know of more keys.
        grads["bias_grad"] = grads["bias_grad"].sum(-1, keepdims=True)
    return grads


def _unpack(operands: Arrays) -> Arrays:
    arrays = dict(operands)
    for name in _PARTS.keys() & operands.keys():
        arrays |= zip(_PARTS[name], jnp.unstack(arrays.pop(name), axis=-2), strict=True)
    time_first = ("query", "key", "value", "out", "out_low", "out_grad")
    return {
        name: _swap_time_and_batch(x) if name in time_first else x for name, x in arrays.items()
    }


def _swap_time_and_batch(array: jax.Array) -> jax.Array:
    return array.swapaxes(-4, -3)

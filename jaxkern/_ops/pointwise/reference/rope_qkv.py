"""Unpacking a QKV projection and rotating its queries and keys, in plain JAX.

    qkv [..., G, H + 2K, D]     query [..., G, H, D]     key, value [..., G, K, D]

`H` and `K` count the heads of one of the `G` groups. The angles are as in `rope`.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays
from jaxkern._ops.pointwise.reference import rope


@dataclasses.dataclass(frozen=True)
class Options:
    rotation: rope.Options
    query_heads: int
    key_heads: int


def forward(operands: Arrays, options: Options) -> Arrays:
    qk, value = _split_qk_and_value(operands["qkv"], options)
    rotated = rope.forward(operands | {"x": ungrouped(qk)}, options.rotation)["out"]
    query, key = jnp.split(rotated.reshape(qk.shape), [options.query_heads], -2)
    return {"query": query, "key": key, "value": value}


def backward(operands: Arrays, options: Options) -> Arrays:
    """The gradients. `qkv` is an operand only where the angles can have one."""
    qk_grad = jnp.concatenate([operands["query_grad"], operands["key_grad"]], -2)
    arrays = operands | {"out_grad": ungrouped(qk_grad)}
    if "qkv" in operands:
        arrays["x"] = ungrouped(_split_qk_and_value(operands["qkv"], options)[0])
    grads = rope.backward(arrays, options.rotation)
    parts = grads.pop("x_grad").reshape(qk_grad.shape), operands["value_grad"]
    return grads | {"qkv_grad": jnp.concatenate(parts, -2)}


def _split_qk_and_value(qkv: jax.Array, options: Options) -> list[jax.Array]:
    return jnp.split(qkv, [options.query_heads + options.key_heads], -2)


def ungrouped(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x, x.ndim - 3, x.ndim - 1)

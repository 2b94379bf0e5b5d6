"""MXNet's interleaved matmuls in plain JAX.

Operands come by name, all with the same number of leading batch axes:

    packed [..., S, B, H, parts, D]     query [..., T, B, H, D]     weights [..., B, H, T, S]

The last two parts of `packed` are the keys and the values. Without `query`, the queries are a
third part before those.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, wide_dtype
from jaxkern._ops.common import matmul

_QUERIES, _KEYS, _VALUES = -3, -2, -1

# Named for the K dimension, which each contracts.
_OVER_FEATURES = "...tbhd,...sbhd->...bhts"
_OVER_KEYS = "...bhts,...sbhd->...tbhd"
_OVER_QUERIES = "...bhts,...tbhd->...sbhd"


@dataclasses.dataclass(frozen=True)
class Options:
    precision: Any


def scores_forward(operands: Arrays, options: Options) -> Arrays:
    query, key = _query_and_key(operands)
    return {"scores": _matmul(_OVER_FEATURES, query, key, options) * _scale(key)}


def scores_backward(operands: Arrays, options: Options) -> Arrays:
    query, key = _query_and_key(operands)
    query_grad = _matmul(_OVER_KEYS, operands["scores_grad"], key, options) * _scale(key)
    key_grad = _matmul(_OVER_QUERIES, operands["scores_grad"], query, options) * _scale(key)
    packed_grad = _pack({_QUERIES: query_grad, _KEYS: key_grad}, operands["packed"])
    return {"query_grad": query_grad, "packed_grad": packed_grad}


def values_forward(operands: Arrays, options: Options) -> Arrays:
    value = operands["packed"][..., _VALUES, :]
    return {"out": _matmul(_OVER_KEYS, operands["weights"], value, options)}


def values_backward(operands: Arrays, options: Options) -> Arrays:
    packed, out_grad = operands["packed"], operands["out_grad"]
    value_grad = _matmul(_OVER_QUERIES, operands["weights"], out_grad, options)
    return {
        "packed_grad": _pack({_VALUES: value_grad}, packed),
        "weights_grad": _matmul(_OVER_FEATURES, out_grad, packed[..., _VALUES, :], options),
    }


def _query_and_key(operands: Arrays) -> tuple[jax.Array, jax.Array]:
    packed = operands["packed"]
    query = operands["query"] if "query" in operands else packed[..., _QUERIES, :]
    return query, packed[..., _KEYS, :]


def _scale(key: jax.Array) -> jax.Array:
    """`1 / sqrt(D)`, which stays finite for heads with no features."""
    return 1 / jnp.sqrt(jnp.maximum(jnp.asarray(key.shape[-1], wide_dtype(key)), 1))


def _matmul(spec: str, left: jax.Array, right: jax.Array, options: Options) -> jax.Array:
    return matmul.einsum(spec, left, right, options.precision)


def _pack(parts: dict[int, jax.Array], like: jax.Array) -> jax.Array:
    """An array with those of the given parts that `like` has, and zeros for its others."""
    zeros = jnp.zeros_like(like[..., 0, :])
    every = [parts.get(i, zeros).astype(like.dtype) for i in range(-like.shape[-2], 0)]
    return jnp.stack(every, axis=-2)

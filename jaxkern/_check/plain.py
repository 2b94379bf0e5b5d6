"""The checked calls as a program without jaxkern writes them.

These are what is timed. The references spend work on accuracy and on rare inputs, and would make
the kernels look faster than they are.
"""

from typing import Any

import jax
import jax.numpy as jnp

Array = jax.Array


def decode(query: Array, keys: Array, values: Array, lengths: Array, **options: Any) -> Array:
    ones = jnp.ones_like(lengths)
    return jax.nn.dot_product_attention(
        query, keys, values, query_seq_lengths=ones, key_value_seq_lengths=lengths, **options
    )


def selfatt_qk(qkv: Array, *, heads: int) -> Array:
    query, key, _ = jnp.unstack(qkv.reshape(*qkv.shape[:2], heads, 3, -1), axis=3)
    scores = jnp.einsum("tbhd,sbhd->bhts", query * query.shape[-1] ** -0.5, key)
    return jax.lax.collapse(scores, 0, 2)


def layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6) * scale + bias).astype(x.dtype)


def softmax(x: Array) -> Array:
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def rope(x: Array, positions: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    angles = positions[:, None, None] * 1e4 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, -1).astype(x.dtype)


def mlp(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return swiglu(x @ gate, x @ up) @ down


def moe_mlp(x: Array, gate: Array, up: Array, down: Array, weights: Array, experts: Array) -> Array:
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=len(gate)).astype(jnp.int32)
    rows = x[order // experts.shape[1]]
    hidden = swiglu(*(jax.lax.ragged_dot(rows, w, sizes) for w in (gate, up)))
    rows = jax.lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
    return jnp.einsum("tk,tkd->td", weights, rows.reshape(*experts.shape, -1))


def cross_entropy(logits: Array, labels: Array) -> Array:
    wide = logits.astype(jnp.float32)
    # A mask, because the gradient of a gather is a scatter, which XLA cannot fuse.
    is_label = jnp.arange(wide.shape[-1]) == labels[:, None]
    return jax.nn.logsumexp(wide, -1) - jnp.where(is_label, wide, 0).sum(-1)


def linear_cross_entropy(x: Array, weight: Array, labels: Array) -> Array:
    return cross_entropy(x @ weight.T, labels).mean()


def sample(logits: Array, keys: Array, *, top_p: float) -> Array:
    ordered, tokens = jax.lax.top_k(logits, logits.shape[-1])
    weights = jax.nn.softmax(ordered)
    kept = jnp.where(jnp.cumsum(weights, -1) - weights < top_p, ordered, -jnp.inf)
    return tokens[jnp.arange(len(keys)), jax.vmap(jax.random.categorical)(keys, kept)]

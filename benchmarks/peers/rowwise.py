"""Row-wise operations as a careful user writes them in plain JAX, with sums in float32 or wider.

On bfloat16 arrays they are the peer, and on float64 arrays the oracle.
"""

import jax
import jax.numpy as jnp

EPSILON = 1e-6


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = _widen(x)
    centered = wide - wide.mean(-1, keepdims=True)
    variance = jnp.square(centered).mean(-1, keepdims=True)
    return (centered * jax.lax.rsqrt(variance + EPSILON) * scale + bias).astype(x.dtype)


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float = EPSILON) -> jax.Array:
    wide = _widen(x)
    mean_square = jnp.square(wide).mean(-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + epsilon) * scale).astype(x.dtype)


def add_rms_norm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> tuple[jax.Array, ...]:
    # The norm is that of the total as returned, and XLA would otherwise skip this rounding.
    info = jnp.finfo(x.dtype)
    total = jax.lax.reduce_precision(x + residual, info.nexp, info.nmant)
    return rms_norm(total, scale), total


def softmax(x: jax.Array, axis: int = -1) -> jax.Array:
    return jax.nn.softmax(_widen(x), axis).astype(x.dtype)


def causal_softmax(scores: jax.Array) -> jax.Array:
    return softmax(jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = _widen(logits)
    # A mask, because the gradient of a gather is a scatter, which XLA cannot fuse.
    is_label = jnp.arange(wide.shape[-1]) == labels[..., None]
    return jax.nn.logsumexp(wide, -1) - jnp.where(is_label, wide, 0).sum(-1)


def linear_cross_entropy(x: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return cross_entropy(x @ weight.T, labels).mean()

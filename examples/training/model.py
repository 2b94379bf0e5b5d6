"""A byte-level GPT, on jaxkern's functions or on plain JAX's."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxkern as jk

VOCABULARY = 256


class Ops(NamedTuple):
    """The functions that jaxkern replaces."""

    attention: Callable[..., jax.Array]
    rms_norm: Callable[..., jax.Array]
    add_rms_norm: Callable[..., tuple[jax.Array, jax.Array]]
    cross_entropy: Callable[..., jax.Array]


def plain_rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.square(wide).mean(-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + 1e-6) * scale).astype(x.dtype)


def plain_add_rms_norm(
    x: jax.Array, residual: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    return plain_rms_norm(total, scale), total


def plain_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


OPS = {
    "jaxkern": Ops(jk.dot_product_attention, jk.rms_norm, jk.add_rms_norm, jk.cross_entropy),
    "jax": Ops(
        jax.nn.dot_product_attention, plain_rms_norm, plain_add_rms_norm, plain_cross_entropy
    ),
}


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    head_size: int
    context: int
    batch: int
    steps: int
    learning_rate: float

    @property
    def width(self) -> int:
        return self.heads * self.head_size


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, length, heads, head size]`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: Config, ops: Ops, rngs: nnx.Rngs) -> None:
        width = config.width
        self.qkv_shape = (-1, config.context, 3, config.heads, config.head_size)
        self.ops = ops
        self.attention_scale = nnx.Param(jnp.ones(width))
        self.qkv = linear(width, 3 * width, rngs)
        self.mix_heads = linear(width, width, rngs)
        self.mlp_scale = nnx.Param(jnp.ones(width))
        self.up = linear(width, 4 * width, rngs)
        self.down = linear(4 * width, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.ops.rms_norm(x, self.attention_scale[...])
        query, key, value = jnp.unstack(self.qkv(normed).reshape(self.qkv_shape), axis=2)
        attended = self.ops.attention(rotate(query), rotate(key), value, is_causal=True)
        mixed = self.mix_heads(attended.reshape(x.shape))
        normed, x = self.ops.add_rms_norm(mixed, x, self.mlp_scale[...])
        return x + self.down(jax.nn.gelu(self.up(normed)))


class GPT(nnx.Module):
    def __init__(self, config: Config, ops: Ops, rngs: nnx.Rngs) -> None:
        self.ops = ops
        self.embed = nnx.Embed(
            VOCABULARY,
            config.width,
            dtype=jnp.bfloat16,
            embedding_init=nnx.initializers.normal(1.0),
            rngs=rngs,
        )
        self.blocks = nnx.Sequential(*(Block(config, ops, rngs) for _ in range(config.layers)))
        self.scale = nnx.Param(jnp.ones(config.width))
        self.unembed = linear(config.width, VOCABULARY, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        # One row a token: on CPUs, some versions of XLA multiply two axes much faster than three.
        x = self.blocks(self.embed(tokens.ravel()))
        logits = self.unembed(self.ops.rms_norm(x, self.scale[...]))
        return logits.reshape(*tokens.shape, VOCABULARY)

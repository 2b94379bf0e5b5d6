"""One decode step of `examples/serving`'s Llama in plain JAX, with the same fused weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from peers import rope
from peers.rowwise import rms_norm

KeysAndValues = tuple[jax.Array, jax.Array]


@functools.partial(jax.jit, static_argnames=("config", "attention", "dtype"))
def _layer(
    layer: Any,
    stream: jax.Array,
    cache: KeysAndValues,
    lengths: jax.Array,
    cos_sin: rope.CosSin,
    *,
    config: Any,
    attention: str,
    dtype: DTypeLike,
) -> tuple[jax.Array, KeysAndValues]:
    batch = len(stream)
    x = rms_norm(stream, layer.attention_norm.scale, config.epsilon).astype(dtype)
    qkv = (x @ layer.qkv.weight).reshape(batch, -1, config.head_size)
    query, key, value = jnp.split(qkv, [config.heads, config.heads + config.key_heads], axis=1)
    keys, values = (
        old.at[jnp.arange(batch), lengths].set(new.astype(old.dtype), unique_indices=True)
        for old, new in zip(cache, (rope.rotate(key, *cos_sin), value), strict=True)
    )
    x = jax.nn.dot_product_attention(
        rope.rotate(query, *cos_sin)[:, None],
        keys.astype(dtype),
        values.astype(dtype),
        key_value_seq_lengths=lengths + 1,
        implementation=attention,
    )
    stream += x.reshape(batch, -1) @ layer.attention_out.weight
    x = rms_norm(stream, layer.mlp_norm.scale, config.epsilon).astype(dtype)
    gate, up = jnp.split(x @ layer.mlp_in.weight, 2, axis=-1)
    return stream + (jax.nn.silu(gate) * up) @ layer.mlp_out.weight, (keys, values)


def step(
    model: Any,
    caches: list[KeysAndValues],
    tokens: jax.Array,
    lengths: jax.Array,
    *,
    attention: str = "xla",
    dtype: DTypeLike = jnp.bfloat16,
) -> tuple[jax.Array, list[KeysAndValues]]:
    """`attention` is `jax.nn`'s implementation, and `dtype` that of the activations."""
    stream = model.embedding[tokens].astype(jnp.float32)
    cos_sin = rope.cos_sin(lengths, model.rope_frequencies)
    options = {"config": model.config, "attention": attention, "dtype": dtype}
    updated = []
    for layer, cache in zip(model.layers, caches, strict=True):
        stream, cache = _layer(layer, stream, cache, lengths, cos_sin, **options)
        updated.append(cache)
    x = rms_norm(stream, model.final_norm.scale, model.config.epsilon).astype(dtype)
    return x @ model.head.weight, updated

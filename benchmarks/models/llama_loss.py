"""A Llama's next-token loss, on jaxkern's functions or on plain JAX's, with the same weights.

With experts in place of its MLP, it has Qwen3-MoE's shape but for the QK norm.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxkern as jk
from peers import experts, rope, rowwise

ROPE_BASE = 5e5
# What the backward pass computes again, in place of keeping it.
# `jk.mlp` never keeps the activation.
RECOMPUTED = ("nothing", "activation", "MLP")
_SWIGLU: dict[str, Any] = {"activation": "silu", "gated": True}


class Shape(NamedTuple):
    """Llama-3.2-1B's, by default."""

    layers: int = 16
    width: int = 2048
    heads: int = 32
    key_heads: int = 8
    head_size: int = 64
    inner: int = 8192
    vocabulary: int = 128256
    batch: int = 4
    length: int = 4096
    experts: int = 0
    choices: int = 0


class Layer(NamedTuple):
    attention_norm: jax.Array
    qkv: Sequence[jax.Array]  # One weight, or the query's, the key's and the value's.
    attention_out: jax.Array
    mlp_norm: jax.Array
    gate: jax.Array
    up: jax.Array
    down: jax.Array
    router: jax.Array | None = None  # With one, the three before it have an axis of experts.


class Weights(NamedTuple):
    embedding: jax.Array
    layers: list[Layer]
    final_norm: jax.Array


class Ops(NamedTuple):
    linear: Callable[..., jax.Array]
    attention: Callable[..., jax.Array]
    rms_norm: Callable[..., jax.Array]
    add_rms_norm: Callable[..., tuple[jax.Array, ...]]
    rope: Callable[..., jax.Array]
    rope_qkv: Callable[..., tuple[jax.Array, ...]]
    mlp: Callable[..., jax.Array]
    experts: Callable[..., jax.Array]
    linear_cross_entropy: Callable[..., jax.Array]


def _plain_add_rms_norm(
    x: jax.Array, residual: jax.Array, scale: jax.Array
) -> tuple[jax.Array, ...]:
    # Not the row-wise peer, whose forced rounding would only hinder XLA here.
    total = x + residual
    return rowwise.rms_norm(total, scale), total


def _plain_mlp(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, recomputed: str
) -> jax.Array:
    # No gradient needs the last GEMM's result, so a checkpoint never repeats that GEMM.
    def narrow(gate: jax.Array, up: jax.Array) -> jax.Array:
        return (jax.nn.silu(gate) * up) @ down

    return (jax.checkpoint(narrow) if recomputed == "activation" else narrow)(x @ gate, x @ up)


def plain_ops(attention: str) -> Ops:
    """`attention` is `jax.nn`'s implementation."""
    plain_rope = functools.partial(rope.rope, base=ROPE_BASE)
    return Ops(
        jnp.matmul,
        functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=attention),
        rowwise.rms_norm,
        _plain_add_rms_norm,
        plain_rope,
        functools.partial(rope.rope_qkv, plain_rope),
        _plain_mlp,
        functools.partial(experts.swiglu_experts, jax.lax.ragged_dot),
        rowwise.linear_cross_entropy,
    )


OUR_OPS = Ops(
    jnp.matmul,
    functools.partial(jk.dot_product_attention, is_causal=True),
    jk.rms_norm,
    jk.add_rms_norm,
    functools.partial(jk.rope, base=ROPE_BASE),
    functools.partial(jk.rope_qkv, base=ROPE_BASE),
    lambda x, gate, up, down, _: jk.mlp(x, (gate, up), None, down, **_SWIGLU),
    lambda x, chosen, weights, gate, up, down: jk.moe_mlp(
        x, chosen, weights, (gate, up), None, down, **_SWIGLU
    ),
    jk.linear_cross_entropy,
)
FP8_OPS = OUR_OPS._replace(
    linear=functools.partial(jk.linear, fp8=True),
    mlp=lambda x, gate, up, down, _: jk.mlp(x, (gate, up), None, down, **_SWIGLU, fp8=True),
)


@functools.partial(jax.jit, static_argnums=1)
def random_normal(key: jax.Array, shape: tuple[int, ...], deviation: float) -> jax.Array:
    return (deviation * jax.random.normal(key, shape, jnp.float32)).astype(jnp.bfloat16)


def random_weights(shape: Shape) -> Weights:
    keys = map(jax.random.key, itertools.count())
    width, stack = shape.width, (shape.experts,) if shape.experts else ()
    query_width, key_width = shape.heads * shape.head_size, shape.key_heads * shape.head_size

    def norm() -> jax.Array:
        return 1 + random_normal(next(keys), (width,), 0.1).astype(jnp.float32)

    def linear(*sizes: int) -> jax.Array:
        return random_normal(next(keys), sizes, sizes[-2] ** -0.5)

    def layer() -> Layer:
        return Layer(
            attention_norm=norm(),
            qkv=[linear(width, query_width + 2 * key_width)],
            attention_out=linear(query_width, width),
            mlp_norm=norm(),
            gate=linear(*stack, width, shape.inner),
            up=linear(*stack, width, shape.inner),
            down=linear(*stack, shape.inner, width),
            router=linear(width, shape.experts) if stack else None,
        )

    embedding = random_normal(next(keys), (shape.vocabulary, width), width**-0.5)
    return Weights(embedding, [layer() for _ in range(shape.layers)], norm())


def with_qkv_apart(weights: Weights) -> Weights:
    """The same model, or its gradients, with three weights in place of any joint one."""

    def apart(layer: Layer) -> Layer:
        if len(layer.qkv) == 3:
            return layer
        width, all_three = len(layer.attention_out), layer.qkv[0].shape[1]
        return layer._replace(qkv=jnp.split(layer.qkv[0], [width, (width + all_three) // 2], 1))

    return weights._replace(layers=list(map(apart, weights.layers)))


def _attention(ops: Ops, shape: Shape, layer: Layer, x: jax.Array) -> jax.Array:
    tokens, positions = (len(x) // shape.length, shape.length), jnp.arange(shape.length)
    projections = [ops.linear(x, weight).reshape(*tokens, -1) for weight in layer.qkv]
    if len(projections) == 1:
        heads = {"heads": shape.heads, "key_heads": shape.key_heads}
        query, key, value = ops.rope_qkv(*projections, positions, **heads)
    else:
        query, key, value = (each.reshape(*tokens, -1, shape.head_size) for each in projections)
        query, key = ops.rope(query, positions), ops.rope(key, positions)
    return ops.linear(ops.attention(query, key, value).reshape(len(x), -1), layer.attention_out)


def _mlp(ops: Ops, shape: Shape, recomputed: str, layer: Layer, x: jax.Array) -> jax.Array:
    def mlp(x: jax.Array) -> jax.Array:
        if layer.router is None:
            return ops.mlp(x, layer.gate, layer.up, layer.down, recomputed)
        scores, chosen = jax.lax.top_k((x @ layer.router).astype(jnp.float32), shape.choices)
        return ops.experts(x, chosen, jax.nn.softmax(scores), layer.gate, layer.up, layer.down)

    return jax.checkpoint(mlp)(x) if recomputed == "MLP" else mlp(x)


def loss(weights: Weights, tokens: jax.Array, ops: Ops, shape: Shape, recomputed: str) -> jax.Array:
    """`tokens` is `[batch, length + 1]`. `recomputed` is one of `RECOMPUTED`."""
    stream = weights.embedding[tokens[:, :-1].ravel()]
    scales = [*(layer.attention_norm for layer in weights.layers), weights.final_norm]
    x = ops.rms_norm(stream, scales[0])
    for layer, next_scale in zip(weights.layers, scales[1:], strict=True):
        x, stream = ops.add_rms_norm(_attention(ops, shape, layer, x), stream, layer.mlp_norm)
        x, stream = ops.add_rms_norm(_mlp(ops, shape, recomputed, layer, x), stream, next_scale)
    return ops.linear_cross_entropy(x, weights.embedding, tokens[:, 1:].ravel())

"""A small decoder with every kind of step that a chain has."""

import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from gemm_trial import like_activations, normal
from quantized_oracle import weight_in

HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 64


def draw(
    kind="plain",
    dtype=jnp.bfloat16,
    batch=3,
    tokens=1,
    layers=2,
    width=272,
    capacity=320,
    cache_dtype=None,
    page_size=None,
):
    """The arguments of `decoder`. `kind` is one of `weight_in`'s, or `"plain"`."""
    rng = np.random.default_rng(0)

    def matrix(*shape):
        if kind == "plain":
            return normal(rng, shape, dtype, shape[0] ** -0.5)
        return weight_in(kind, shape, 128, seed=rng.integers(1000))

    def layer():
        return {
            "norms": tuple(1 + normal(rng, width, np.float32, 0.2) for _ in range(2)),
            "qkv": matrix(width, (HEADS + 2 * KEY_HEADS) * HEAD_SIZE),
            "out": matrix(HEADS * HEAD_SIZE, width),
            "in": matrix(width, 4 * width),
            "down": matrix(2 * width, width),
        }

    slots = (batch * capacity // page_size, page_size) if page_size else (batch, capacity)
    cache = (*slots, KEY_HEADS, HEAD_SIZE)
    arrays = {
        "update": like_activations(rng, (batch, tokens, width), dtype),
        "stream": like_activations(rng, (batch, tokens, width), np.float32),
        "layers": [layer() for _ in range(layers)],
        "caches": [
            tuple(normal(rng, cache, cache_dtype or dtype) for _ in "kv") for _ in range(layers)
        ],
        "lengths": rng.integers(0, capacity - tokens, batch, np.int32),
    }
    if page_size:
        arrays["page_table"] = np.int32(rng.permutation(slots[0]).reshape(batch, -1))
    return arrays


def decoder(update, stream, layers, caches, lengths, implementation=None, **options):
    written = []
    with jk.default_implementation(implementation):
        for layer, cache in zip(layers, caches, strict=True):
            x, stream = jk.add_rms_norm(update, stream, layer["norms"][0])
            x, *cache = jk.inference.cached_attention(
                jk.linear(x, layer["qkv"]), *cache, lengths, heads=HEADS, rotary_dim=32, **options
            )
            x, stream = jk.add_layer_norm(jk.linear(x, layer["out"]), stream, layer["norms"][1])
            update = jk.mlp(x, layer["in"], None, layer["down"], activation="silu", gated=True)
            written.append(tuple(cache))
    return update, stream, written


chained_decoder = jk.inference.chain(decoder)

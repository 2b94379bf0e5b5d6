"""A pre-norm transformer's forward pass. `Config` makes it GPT-2 or one of the Llama family."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from serving import InputError
from serving.cache import Cache, Layers

Matrix = jax.Array | jk.QuantizedWeight  # [inputs, outputs], after any axis of experts.


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    key_heads: int
    head_size: int
    max_positions: int
    norm: Literal["layer", "rms"]
    epsilon: float
    activation: str
    gated: bool
    # Each layer's sliding window in keys, the query's own included. `None` is full attention.
    windows: tuple[int | None, ...] | None = None
    attention_factor: float = 1  # YaRN's, on both queries and keys.
    experts_per_token: int = 0
    normalize_routing: bool = True  # The weights of a token's experts sum to 1.


class Norm(NamedTuple):
    scale: jax.Array
    bias: jax.Array | None = None


class Linear(NamedTuple):
    """Tuples hold neighbouring columns that are stored apart."""

    weight: Matrix | tuple[Matrix, ...]
    bias: jax.Array | tuple[jax.Array, ...] | None = None


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear  # The gate and then the up projection, if gated.
    mlp_out: Linear
    router: Linear | None = None  # With one, the MLP is a mixture of experts.
    query_norm: jax.Array | None = None
    key_norm: jax.Array | None = None
    sinks: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    config: Config = dataclasses.field(metadata={"static": True})
    embedding: jax.Array
    layers: list[Layer]
    final_norm: Norm
    head: Linear | None  # None if it is tied to the embedding.
    # A model has one of the two.
    position_embedding: jax.Array | None = None
    rope_frequencies: jax.Array | None = None


def empty_layers(
    model: Model, pages: int, page_size: int, dtype: DTypeLike | None = None
) -> Layers:
    """For a contiguous cache, a page is a sequence's whole block. `dtype` may be float8_e4m3fn."""
    shape = (pages, page_size, model.config.key_heads, model.config.head_size)
    dtype = dtype or model.embedding.dtype
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in model.layers]


def require_vocabulary(model: Model, tokens: Sequence[int], what: str) -> None:
    size = len(model.embedding)
    if unknown := [token for token in tokens if not 0 <= token < size]:
        raise InputError(
            f"{what} holds the token {max(unknown)}, but the model has only "
            f"{size:,}; is the tokenizer another model's?"
        )


def _precision(model: Model) -> AbstractContextManager[None]:
    """float32 is chosen for its accuracy, which a GPU's default of TF32 would lose."""
    exact = model.embedding.dtype == jnp.float32
    return jax.default_matmul_precision("highest") if exact else nullcontext()


def _add_norm(
    config: Config, norm: Norm, update: jax.Array, stream: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if config.norm == "rms":
        return jk.add_rms_norm(update, stream, norm.scale, epsilon=config.epsilon)
    return jk.add_layer_norm(update, stream, norm.scale, norm.bias, epsilon=config.epsilon)


def _linear(x: jax.Array, linear: Linear) -> jax.Array:
    if not isinstance(linear.weight, tuple):
        return jk.linear(x, *linear)
    parts = itertools.zip_longest(linear.weight, linear.bias or ())
    return jnp.concatenate([jk.linear(x, *part) for part in parts], axis=-1)


def _mlp(config: Config, layer: Layer, x: jax.Array) -> jax.Array:
    gate_first = config.gated and not isinstance(layer.mlp_in.weight, tuple)
    options = {"activation": config.activation, "gated": config.gated, "gate_first": gate_first}
    if layer.router is None:
        return jk.mlp(x, *layer.mlp_in, *layer.mlp_out, **options)
    scores = _linear(x, layer.router).astype(jnp.float32)
    weights, experts = jax.lax.top_k(jax.nn.softmax(scores), config.experts_per_token)
    if config.normalize_routing:
        weights /= weights.sum(-1, keepdims=True)
    return jk.moe_mlp(x, experts, weights, *layer.mlp_in, *layer.mlp_out, **options)


# Under jit, all layers share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(
    config: Config,
    window: int | None,
    layer: Layer,
    update: jax.Array,
    stream: jax.Array,
    keys_and_values: tuple[jax.Array, jax.Array],
    past_lengths: jax.Array,
    new_lengths: jax.Array,
    page_table: jax.Array | None,
    rope_frequencies: jax.Array | None,
) -> tuple[jax.Array, jax.Array, tuple[jax.Array, jax.Array]]:
    """Leaves its `update` for the next norm to add to `stream`, which saves a kernel."""
    x, stream = _add_norm(config, layer.attention_norm, update, stream)
    x, keys, values = jk.inference.cached_attention(
        _linear(x, layer.qkv),
        *keys_and_values,
        past_lengths,
        heads=config.heads,
        rotary_dim=0 if rope_frequencies is None else config.head_size,
        rope_frequencies=rope_frequencies,
        query_norm_scale=layer.query_norm,
        key_norm_scale=layer.key_norm,
        norm_epsilon=config.epsilon,
        new_lengths=new_lengths,
        page_table=page_table,
        packed=x.ndim == 2,
        batch_invariant=x.ndim == 2,  # Where requests come and go.
        scale=config.attention_factor**2 * config.head_size**-0.5,
        local_window_size=None if window is None else (window - 1, 0),
        sinks=layer.sinks,
    )
    x, stream = _add_norm(config, layer.mlp_norm, _linear(x, layer.attention_out), stream)
    return _mlp(config, layer, x), stream, (keys, values)


def _positions(past_lengths: jax.Array, new_lengths: jax.Array, tokens: jax.Array) -> jax.Array:
    index = jnp.arange(tokens.shape[-1])
    if tokens.ndim == 2:
        return past_lengths[:, None] + index
    shifts = past_lengths - (jnp.cumsum(new_lengths) - new_lengths)
    return index + jnp.repeat(shifts, new_lengths, total_repeat_length=len(tokens))


@jk.inference.chain
def forward(
    model: Model, cache: Cache, tokens: jax.Array, new_lengths: jax.Array
) -> tuple[jax.Array, Cache]:
    """Appends `new_lengths[b]` tokens to sequence `b`, and gives a hidden state for each token.

    `tokens` is `[B, T]`, padded on the right, or `[N]`, packed.
    """
    update = model.embedding[tokens]
    if model.position_embedding is None:
        stream = jnp.zeros(update.shape, jnp.float32)
    else:
        positions = _positions(cache.lengths, new_lengths, tokens)
        stream = model.position_embedding[positions].astype(jnp.float32)

    shared = (cache.lengths, new_lengths, cache.page_table, model.rope_frequencies)
    config, layers = model.config, []
    windows = config.windows or [None] * len(model.layers)
    with _precision(model):
        for window, layer, before in zip(windows, model.layers, cache.layers, strict=True):
            update, stream, after = _layer(config, window, layer, update, stream, before, *shared)
            layers.append(after)
    hidden, _ = _add_norm(config, model.final_norm, update, stream)
    return hidden, Cache(layers, cache.lengths + new_lengths, cache.page_table)


def logits(model: Model, hidden: jax.Array) -> jax.Array:
    with _precision(model):
        if model.head is None:
            # A kernel would need a transposed copy of the table.
            return jnp.einsum("...d,vd->...v", hidden, model.embedding)
        return _linear(hidden, model.head)

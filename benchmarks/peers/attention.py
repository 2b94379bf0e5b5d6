"""Attention as a textbook writes it: the oracles, and what XLA is given to compile."""

import jax
import jax.numpy as jnp

from jaxkern._ops.common import dropout


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    is_causal: bool = False,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    local_window_size: tuple[int, int] | None = None,
    segment_ids: jax.Array | None = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    sinks: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
) -> jax.Array:
    """One head at a time, so that long sequences fit. Only the dropout pattern is jaxkern's."""
    batch, length, heads, size = query.shape
    keys = key.shape[1]
    if dropout_rate:
        seeds = dropout.seeds(jax.random.wrap_key_data(dropout_rng), (batch,), heads)

    def by_head(array: jax.Array) -> jax.Array:
        array = jnp.repeat(array, heads // array.shape[2], axis=2)
        return array.swapaxes(1, 2).reshape(batch * heads, -1, size)

    def visible_keys(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        visible = jnp.ones((length, keys), bool)
        if is_causal:
            visible &= j <= i
        if mask is not None:
            visible &= mask[b % mask.shape[0], h % mask.shape[1]]
        if key_value_seq_lengths is not None:
            visible &= j < key_value_seq_lengths[b]
        if local_window_size is not None:
            visible &= (i - local_window_size[0] <= j) & (j <= i + local_window_size[1])
        if segment_ids is not None:
            visible &= segment_ids[b][:, None] == segment_ids[b]
        return visible

    @jax.checkpoint
    def attend(head: list[jax.Array]) -> jax.Array:
        index, q, k, v = head
        b, h = index // heads, index % heads
        i, j = jnp.arange(length)[:, None], jnp.arange(keys)
        scores = q @ k.T * size**-0.5
        if softcap is not None:
            scores = softcap * jnp.tanh(scores / softcap)
        if bias is not None:
            scores += bias[b % bias.shape[0], h % bias.shape[1]]
        if alibi_slopes is not None:
            scores -= alibi_slopes[h] * abs(i - j)
        scores = jnp.where(visible_keys(b, h, i, j), scores, -jnp.inf)
        if sinks is not None:
            scores = jnp.hstack([scores, jnp.full((length, 1), sinks[h])])
        weights = jax.nn.softmax(scores)[:, :keys]
        if dropout_rate:
            weights *= dropout.keep(seeds[b, h], length, keys, dropout_rate)
            weights /= 1 - dropout_rate
        output = weights @ v
        return output if query_seq_lengths is None else output * (i < query_seq_lengths[b])

    output = jax.lax.map(attend, [jnp.arange(batch * heads), *map(by_head, (query, key, value))])
    return output.reshape(batch, heads, length, size).swapaxes(1, 2)


def decode(query: jax.Array, key: jax.Array, value: jax.Array, lengths: jax.Array) -> jax.Array:
    """The queries are those of each sequence's last tokens."""
    batch, tokens, _, size = query.shape
    grouped = query.reshape(batch, tokens, key.shape[2], -1, size)
    scores = jnp.einsum("btkgd,bskd->btkgs", grouped, key) * size**-0.5
    positions = lengths[:, None] - tokens + jnp.arange(tokens)
    visible = jnp.arange(key.shape[1]) <= positions[:, :, None, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("btkgs,bskd->btkgd", weights, value).reshape(query.shape)


def merge_attention(
    out_a: jax.Array, lse_a: jax.Array, out_b: jax.Array, lse_b: jax.Array
) -> tuple[jax.Array, jax.Array]:
    lse = jnp.logaddexp(lse_a, lse_b)
    weight_a, weight_b = (jnp.exp(part - lse)[..., None] for part in (lse_a, lse_b))
    return (out_a * weight_a + out_b * weight_b).astype(out_a.dtype), lse


def unpack(qkv: jax.Array, heads: int) -> list[jax.Array]:
    """The query, key and value of a packed projection, each `[length, batch, heads, size]`."""
    parts = qkv.reshape(*qkv.shape[:2], heads, 3, -1)
    return [parts[:, :, :, index] for index in range(3)]


def selfatt_qk(qkv: jax.Array, *, heads: int) -> jax.Array:
    query, key, _ = unpack(qkv, heads)
    # Scaling the scores instead could cost XLA another pass over them.
    scores = jnp.einsum("tbhd,sbhd->bhts", query * query.shape[-1] ** -0.5, key)
    return scores.reshape(-1, *scores.shape[2:])


def selfatt_valatt(qkv: jax.Array, weights: jax.Array, *, heads: int) -> jax.Array:
    *_, value = unpack(qkv, heads)
    weights = weights.reshape(-1, heads, *weights.shape[1:])
    return jnp.einsum("bhts,sbhd->tbhd", weights, value).reshape(*qkv.shape[:2], -1)

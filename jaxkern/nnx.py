"""jaxkern for Flax NNX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import DTypeLike

from jaxkern import _flax

__all__ = ["attention_fn"]


def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: nnx.Module | None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    **options: Any,
) -> jax.Array:
    """Replaces `nnx.dot_product_attention`, as the `attention_fn` of `nnx.MultiHeadAttention`.

    The named arguments are Flax's. `options`, such as `implementation`, go to
    `jaxkern.dot_product_attention`. Unlike in Flax, a query that sees no key gives 0, and dropout
    draws other bits.
    """
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    sow = functools.partial(module.sow, nnx.Intermediate, "attention_weights") if module else None
    return _flax.attend(
        query,
        key,
        value,
        bias,
        mask,
        broadcast_dropout=broadcast_dropout,
        dropout_rng=dropout_rng,
        dropout_rate=dropout_rate,
        deterministic=deterministic,
        sow=sow,
        precision=precision,
        is_causal=is_causal,
        **options,
    )

"""jaxkern for Flax Linen."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from flax.linen import dtypes
from jax.typing import DTypeLike

from jaxkern import _flax

__all__ = ["attention_fn"]


# Linen's module drops every argument that this signature does not name, so it names them all.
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
    module: linen.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    **options: Any,
) -> jax.Array:
    """Replaces `linen.dot_product_attention`, as the `attention_fn` of Linen's attention modules.

    The named arguments are Flax's. `options`, such as `is_causal` and `implementation`, go to
    `jaxkern.dot_product_attention`. The softmax runs in float32 or wider with or without
    `force_fp32_for_softmax`. Unlike in Flax, a query that sees no key gives 0, and dropout draws
    other bits.
    """
    products = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    if given := [name for name, product in products.items() if product is not None]:
        raise ValueError(
            f"Fused attention computes its own matrix products, but got {' and '.join(given)}. "
            "Leave them unset, or use flax.linen.dot_product_attention for this layer."
        )
    query, key, value = dtypes.promote_dtype(query, key, value, dtype=dtype)
    sow = functools.partial(module.sow, "intermediates", "attention_weights") if module else None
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
        **options,
    )

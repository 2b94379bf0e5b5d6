"""Flax's conventions for attention, which NNX and Linen share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism import fallback
from jaxkern._mechanism.declaration import Implementation
from jaxkern._ops.attention import BlockMask, dot_product_attention
from jaxkern._ops.common import arguments


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    *,
    broadcast_dropout: bool,
    dropout_rng: jax.Array | None,
    dropout_rate: float,
    deterministic: bool,
    sow: Callable[[jax.Array], object] | None,
    **options: Any,
) -> jax.Array:
    """`dot_product_attention` with Flax's numeric masks, dropout switch and sown weights."""
    if mask is not None and not isinstance(mask, BlockMask):
        mask = jnp.asarray(mask).astype(bool)
    if sow is not None:
        sow(_weights(query, key, bias, mask, options))
    if dropout_rate and not deterministic:
        options.update(
            dropout_rate=dropout_rate, dropout_rng=dropout_rng, broadcast_dropout=broadcast_dropout
        )
    return dot_product_attention(query, key, value, bias, mask, **options)


def uncovered(*arrays: Any) -> str | None:
    """Why only Flax's own attention takes these arrays, if so."""
    if any(x is not None and jnp.iscomplexobj(x) for x in arrays):
        return "the attention kernels take no complex numbers"
    return None


def prepare_for_flax(
    name: str,
    cause: str,
    query: jax.Array,
    key: jax.Array,
    /,
    *,
    bias: jax.Array | None,
    mask: jax.Array | None,
    implementation: Implementation = None,
    is_causal: bool = False,
    query_offset: Any = 0,
    **options: Any,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """The query, the bias and the mask with which Flax's attention runs in the kernel's place."""
    if options:
        raise ValueError(
            f"Since {cause}, Flax's own attention runs, which takes no {' or '.join(options)}. "
            "Leave one or the other unset."
        )
    if arguments.flag("is_causal", is_causal):
        queries, keys = jnp.indices((query.shape[-3], key.shape[-3]))
        first = jnp.asarray(query_offset)[..., None, None, None]
        causal = jnp.less_equal(*jnp.broadcast_arrays(keys - queries, first))
        causal = arguments.with_batch_axes(causal, query.ndim - causal.ndim)
        mask = causal if mask is None else jnp.logical_and(mask, causal)
    return fallback.mark(query, name, cause, arguments.implementation(implementation)), bias, mask


def _weights(
    query: jax.Array,
    key: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    options: dict[str, Any],
) -> jax.Array:
    """The `[..., H, T, S]` probabilities that no kernel holds: attention over one-hot values."""
    if arguments.implementation(options.get("implementation")) is None:
        cause = "no kernel holds the weights that sow_weights=True asks for"
        query = fallback.mark(query, "dot_product_attention", cause, None)
    keys = key.shape[-3]
    one_hot = jnp.broadcast_to(jnp.eye(keys, dtype=key.dtype)[:, None], (*key.shape[:-1], keys))
    options = options | {"implementation": "xla"}
    return dot_product_attention(query, key, one_hot, bias, mask, **options).swapaxes(-2, -3)

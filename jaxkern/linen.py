"""jaxkern for Flax Linen."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes
from jax.typing import DTypeLike

from jaxkern._flax import attention as _flax_attention
from jaxkern._flax import decoding as _flax_decoding
from jaxkern._flax import norms as _flax_norms
from jaxkern._flax.subclassing import extends, with_attention_options
from jaxkern._mechanism import default, fallback
from jaxkern._mechanism.declaration import Implementation
from jaxkern._ops.common import arguments

__all__ = [
    "LayerNorm",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "attention_fn",
]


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
    `jaxkern.dot_product_attention`, and describe the whole sequence even while a module decodes.
    The softmax always runs in float32 or wider, so `force_fp32_for_softmax` only widens the result.
    Custom products and complex inputs run Flax's own attention. Unlike in Flax, a query that sees
    no key gives 0, and dropout draws other bits.
    """
    products: dict[str, Any] = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    query, key, value = dtypes.promote_dtype(query, key, value, dtype=dtype)
    shared: dict[str, Any] = {
        "broadcast_dropout": broadcast_dropout,
        "dropout_rng": dropout_rng,
        "dropout_rate": dropout_rate,
        "deterministic": deterministic,
        "precision": precision,
    }
    options = _flax_decoding.at_decoded_position(
        linen.MultiHeadDotProductAttention,
        query,
        key,
        value,
        options | {"bias": bias, "mask": mask},
    )
    cause = _flax_attention.uncovered(query, bias)
    if given := " and ".join(name for name, product in products.items() if product is not None):
        cause = f"the kernels compute their own matrix products, but got {given}"
    if cause:
        query, bias, mask = _flax_attention.prepare_for_flax(
            "linen.attention_fn", cause, query, key, **options
        )
        return linen.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask,
            module=module,
            force_fp32_for_softmax=force_fp32_for_softmax,
            **shared | products,
        )

    def widen(x: jax.Array) -> jax.Array:
        return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if force_fp32_for_softmax else x

    def sow(weights: jax.Array) -> None:
        assert module is not None
        module.sow("intermediates", "attention_weights", widen(weights))

    options |= shared
    return widen(_flax_attention.attend(query, key, value, sow=sow if module else None, **options))


def _body(namesake: type[linen.Module]) -> Callable[..., jax.Array]:
    """Flax's `__call__` without its wrapper, through which Linen would record a second call."""
    return inspect.unwrap(namesake.__call__)


def _norm(
    module: linen.LayerNorm | linen.RMSNorm, x: Any, mask: Any, implementation: Implementation
) -> jax.Array:
    x, centers = jnp.asarray(x), isinstance(module, linen.LayerNorm)
    initializers = {"scale": module.scale_init} if module.use_scale else {}
    if isinstance(module, linen.LayerNorm) and module.use_bias:
        initializers["bias"] = module.bias_init
    implementation = arguments.implementation(implementation)
    if cause := _flax_norms.uncovered(module, x, mask, bool(initializers)):
        namesake = linen.LayerNorm if centers else linen.RMSNorm
        x = fallback.mark(x, f"linen.{namesake.__name__}", cause, implementation)
        return _body(namesake)(module, x, mask=mask)
    weights = {
        name: module.param(name, init, _flax_norms.feature_shape(module, x), module.param_dtype)
        for name, init in initializers.items()
    }
    return _flax_norms.normalize(
        module,
        x,
        weights.get("scale"),
        weights.get("bias"),
        centers=centers,
        dtype=dtypes.canonicalize_dtype(x, *weights.values(), dtype=module.dtype),
        implementation=implementation,
    )


class LayerNorm(linen.LayerNorm):
    """`linen.LayerNorm` on `jaxkern.layer_norm`, with Flax's arguments and `implementation`."""

    implementation: Implementation = None

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, self.implementation)


class RMSNorm(linen.RMSNorm):
    """`linen.RMSNorm` on `jaxkern.rms_norm`, with Flax's arguments and `implementation`."""

    implementation: Implementation = None

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, self.implementation)


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """Linen's attention module, with its attention and its QK norm on jaxkern's kernels.

    It takes Flax's arguments, `implementation`, and `is_causal`, which spares a causal mask. Unlike
    in Flax, a query that sees no key gives 0 before the output projection, and dropout draws other
    bits.
    """

    attention_fn: Callable[..., jax.Array] = attention_fn
    implementation: Implementation = None
    is_causal: bool = False

    @linen.compact
    @extends(linen.MultiHeadDotProductAttention.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        implementation = default.checked(self.implementation)
        # The cache's mask is causal already, and its one query does not stand at position 0.
        reads_cache = self.decode and self.has_variable("cache", "cached_key")
        is_causal = arguments.flag("is_causal", self.is_causal) and not reads_cache
        module = with_attention_options(self, implementation=implementation, is_causal=is_causal)

        # Flax builds the QK norms inside its call, from its own class.
        def fuse_norms(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            norm = context.module
            is_qk_norm = type(norm) is linen.LayerNorm and norm.parent is self
            if is_qk_norm and context.method_name == "__call__":
                return _norm(norm, args[0], kwargs.get("mask"), implementation)
            return call(*args, **kwargs)

        with linen.intercept_methods(fuse_norms):
            return _body(linen.MultiHeadDotProductAttention)(module, *args, **kwargs)


class MultiHeadAttention(MultiHeadDotProductAttention, linen.MultiHeadAttention):
    """`MultiHeadDotProductAttention` under Flax's other name, which parameter trees record."""

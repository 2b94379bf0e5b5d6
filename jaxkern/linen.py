"""Drop-in norms and attention for Flax Linen.

Each module subclasses its Flax namesake, with the same constructor and call arguments. The same
seed gives the same parameters, and a checkpoint loads either way. Flax is imported when this module
is first used.
"""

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

    Unlike in Flax, a query that sees no key gives 0, and dropout draws other bits. Custom matmuls
    and complex inputs run Flax's own attention, which refuses every added option but `is_causal`
    and `query_offset`.

    Args:
        query: `[..., T, H, D]`.
        key: `[..., S, K, D]`, where `K` divides `H` (GQA).
        value: `[..., S, K, E]`.
        bias: Broadcasts to `[..., H, T, S]`, and is added to the scores.
        mask: Broadcasts to `[..., H, T, S]`. Boolean or numeric; 0 masks a key.
        broadcast_dropout: One dropout pattern for all batch entries and heads.
        dropout_rng: The key for dropout.
        dropout_rate: The share of probabilities to drop.
        deterministic: Turns dropout off.
        dtype: The dtype to compute in. By default, the inputs' promoted dtype.
        precision: For float32, as in `jnp.dot`.
        module: If given, the attention weights are sown into it. They come from the reference, at a
            cost cubic in the length; the output keeps its kernel.
        force_fp32_for_softmax: Only widens the result: the softmax is always in float32 or wider.
        einsum_dot_general: A custom `dot_general` for both matmuls.
        qk_attn_weights_einsum: A custom einsum for the scores.
        attn_weights_value_einsum: A custom einsum for the output.
        **options: Keywords of `jaxkern.dot_product_attention`, such as `is_causal` and
            `implementation`. Bind them with `functools.partial`. They describe the whole sequence
            even while a module decodes.

    Returns:
        `[..., T, H, E]`.

    Example:
        ```python
        from flax import linen

        x = jax.random.normal(jax.random.key(0), (1, 4, 2, 8))
        out = jk.linen.attention_fn(x, x, x)
        assert jnp.allclose(out, linen.dot_product_attention(x, x, x), atol=1e-2)
        ```
    """
    matmuls: dict[str, Any] = {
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
    if given := " and ".join(name for name, matmul in matmuls.items() if matmul is not None):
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
            **shared | matmuls,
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
    """`flax.linen.LayerNorm` on `jaxkern.layer_norm`, with Flax's arguments and parameters.

    Flax's code runs, with a `FallbackWarning` on a GPU, for a `mask`, an `axis_name`, a complex
    dtype, an array as `epsilon`, `reduction_axes` other than the last axes, or `feature_axes`
    outside them. The kernels always accumulate in float32 or wider, whatever `use_fast_variance`
    says. An input that is not in the module's `dtype` costs a cast beside the kernel.

    Args:
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Example:
        ```python
        from flax import linen

        x = jnp.arange(16.0).reshape(2, 8)
        y, variables = jk.linen.LayerNorm().init_with_output(jax.random.key(0), x)
        assert jnp.allclose(y, linen.LayerNorm().apply(variables, x), atol=1e-5)
        ```
    """

    implementation: Implementation = None

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, self.implementation)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm` on `jaxkern.rms_norm`, with Flax's arguments and parameters.

    Flax's code runs, with a `FallbackWarning` on a GPU, for a `mask`, an `axis_name`, a complex
    dtype, an array as `epsilon`, `reduction_axes` other than the last axes, or `feature_axes`
    outside them. The kernels always accumulate in float32 or wider, whatever `use_fast_variance`
    says. An input that is not in the module's `dtype` costs a cast beside the kernel.

    Args:
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Example:
        ```python
        from flax import linen

        x = jnp.arange(16.0).reshape(2, 8)
        y, variables = jk.linen.RMSNorm().init_with_output(jax.random.key(0), x)
        assert jnp.allclose(y, linen.RMSNorm().apply(variables, x), atol=1e-5)
        ```
    """

    implementation: Implementation = None

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, self.implementation)


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """Linen's attention module, with its attention and its QK norm on jaxkern's kernels.

    It takes Flax's arguments too, and the projections stay Flax's. Masks, dropout and `decode=True`
    all run in the kernels. Unlike in Flax, a query that sees no key gives 0 before the output
    projection, and dropout draws other bits. Set `dtype` to bfloat16 or float16 for the fastest
    kernels.

    Args:
        attention_fn: By default `jaxkern.linen.attention_fn`. One that ends in Flax's attention
            reaches no attention kernel, and gives no warning.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.
        is_causal: Causal attention without a `T x S` mask. It may stay set while decoding.

    Example:
        ```python
        layer = jk.linen.MultiHeadDotProductAttention(num_heads=2, is_causal=True)
        x = jax.random.normal(jax.random.key(0), (1, 4, 16))
        y, variables = layer.init_with_output(jax.random.key(1), x)
        assert jnp.allclose(layer.apply(variables, x[:, :2]), y[:, :2], atol=1e-2)
        ```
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
    """`MultiHeadDotProductAttention` under Flax's other name, which parameter trees record.

    It takes the same arguments.

    Example:
        ```python
        layer = jk.linen.MultiHeadAttention(num_heads=2)
        variables = layer.init(jax.random.key(0), jnp.ones((1, 4, 16)))
        assert set(variables["params"]) == {"query", "key", "value", "out"}
        ```
    """

"""Drop-in norms and attention for Flax NNX.

Each module subclasses its Flax namesake, with the same constructor and call arguments. The same
seed gives the same parameters, and a checkpoint loads either way. Flax is imported when this module
is first used.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import DTypeLike

from jaxkern._flax import attention as _flax_attention
from jaxkern._flax import decoding as _flax_decoding
from jaxkern._flax import norms as _flax_norms
from jaxkern._flax.subclassing import extends, with_attention_options
from jaxkern._mechanism import default, fallback
from jaxkern._mechanism.declaration import Implementation
from jaxkern._ops.common import arguments

__all__ = ["LayerNorm", "MultiHeadAttention", "RMSNorm", "attention_fn"]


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

    Unlike in Flax, a query that sees no key gives 0, and dropout draws other bits. Complex inputs
    run Flax's own attention, which refuses every added option but `query_offset`.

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
        promote_dtype: Casts `(query, key, value)` to `dtype`.
        is_causal: Applies a causal mask. Flax's own module always passes this, by default False, so
            there give it in the module's call.
        **options: Keywords of `jaxkern.dot_product_attention`, such as `softcap` and
            `implementation`. Bind them with `functools.partial`. They describe the whole sequence
            even while a module decodes.

    Returns:
        `[..., T, H, E]`.

    Example:
        ```python
        from flax import nnx

        x = jax.random.normal(jax.random.key(0), (1, 4, 2, 8))
        out = jk.nnx.attention_fn(x, x, x)
        assert jnp.allclose(out, nnx.dot_product_attention(x, x, x), atol=1e-2)
        ```
    """
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    options |= {"bias": bias, "mask": mask, "is_causal": is_causal}
    options = _flax_decoding.at_decoded_position(nnx.MultiHeadAttention, query, key, value, options)
    shared: dict[str, Any] = {
        "broadcast_dropout": broadcast_dropout,
        "dropout_rng": dropout_rng,
        "dropout_rate": dropout_rate,
        "deterministic": deterministic,
        "precision": precision,
    }
    if cause := _flax_attention.uncovered(query, bias):
        query, bias, mask = _flax_attention.prepare_for_flax(
            "nnx.attention_fn", cause, query, key, **options
        )
        return nnx.dot_product_attention(query, key, value, bias, mask, module=module, **shared)
    sow = functools.partial(module.sow, nnx.Intermediate, "attention_weights") if module else None
    return _flax_attention.attend(query, key, value, sow=sow, **shared | options)


def _norm(
    module: "LayerNorm | RMSNorm", x: Any, mask: Any, flax_call: Callable[..., jax.Array]
) -> jax.Array:
    x, centers = jnp.asarray(x), isinstance(module, LayerNorm)
    parameters = (module.scale, module.bias) if isinstance(module, LayerNorm) else (module.scale,)
    weights = [None if parameter is None else parameter[...] for parameter in parameters]
    implementation = arguments.implementation(module.implementation)
    if cause := _flax_norms.uncovered(module, x, mask, any(w is not None for w in weights)):
        name = "nnx.LayerNorm" if centers else "nnx.RMSNorm"
        return flax_call(fallback.mark(x, name, cause, implementation), mask=mask)
    x, *weights = module.promote_dtype((x, *weights), dtype=module.dtype)
    return _flax_norms.normalize(
        module,
        x,
        *weights,
        centers=centers,
        dtype=dtypes.canonicalize_dtype(x, *weights, dtype=module.dtype),
        implementation=implementation,
    )


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on `jaxkern.layer_norm`, with Flax's arguments and parameters.

    Flax's code runs, with a `FallbackWarning` on a GPU, for a `mask`, an `axis_name`, a complex
    dtype, an array as `epsilon`, `reduction_axes` other than the last axes, or `feature_axes`
    outside them. The kernels always accumulate in float32 or wider, whatever `use_fast_variance`
    says. An input that is not in the module's `dtype` costs a cast beside the kernel.

    Args:
        *args: Those of `flax.nnx.LayerNorm`.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.
        **kwargs: Those of `flax.nnx.LayerNorm`.

    Example:
        ```python
        from flax import nnx

        x = jnp.arange(16.0).reshape(2, 8)
        ours, theirs = (layers.LayerNorm(8, rngs=nnx.Rngs(0)) for layers in (jk.nnx, nnx))
        assert jnp.allclose(ours(x), theirs(x), atol=1e-5)
        ```
    """

    @extends(nnx.LayerNorm.__init__)
    def __init__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.implementation = default.checked(implementation)

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, super().__call__)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `jaxkern.rms_norm`, with Flax's arguments and parameters.

    Flax's code runs, with a `FallbackWarning` on a GPU, for a `mask`, an `axis_name`, a complex
    dtype, an array as `epsilon`, `reduction_axes` other than the last axes, or `feature_axes`
    outside them. The kernels always accumulate in float32 or wider, whatever `use_fast_variance`
    says. An input that is not in the module's `dtype` costs a cast beside the kernel.

    Args:
        *args: Those of `flax.nnx.RMSNorm`.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.
        **kwargs: Those of `flax.nnx.RMSNorm`.

    Example:
        ```python
        from flax import nnx

        x = jnp.arange(16.0).reshape(2, 8)
        ours, theirs = (layers.RMSNorm(8, rngs=nnx.Rngs(0)) for layers in (jk.nnx, nnx))
        assert jnp.allclose(ours(x), theirs(x), atol=1e-5)
        ```
    """

    @extends(nnx.RMSNorm.__init__)
    def __init__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.implementation = default.checked(implementation)

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, super().__call__)


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` with its attention and its QK norm on jaxkern's kernels.

    The projections stay Flax's. Masks, dropout, GQA and `decode=True` all run in the kernels.
    Decoding uses Flax's cache, which is causal by itself, so `is_causal` may stay set. Unlike in
    Flax, a query that sees no key gives 0 before the output projection, and dropout draws other
    bits. Set `dtype` to bfloat16 or float16 for the fastest kernels.

    Args:
        *args: Those of `flax.nnx.MultiHeadAttention`.
        attention_fn: By default `jaxkern.nnx.attention_fn`. One that ends in Flax's attention
            reaches no attention kernel, and gives no warning.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.
        **kwargs: Those of `flax.nnx.MultiHeadAttention`.

    Example:
        ```python
        from flax import nnx

        layer = jk.nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
        x = jax.random.normal(jax.random.key(0), (1, 4, 16))
        assert layer(x, is_causal=True).shape == x.shape
        ```
    """

    @extends(nnx.MultiHeadAttention.__init__)
    def __init__(
        self,
        *args: Any,
        attention_fn: Callable[..., jax.Array] = attention_fn,
        implementation: Implementation = None,
        **kwargs: Any,
    ) -> None:
        kwargs["attention_fn"] = attention_fn
        super().__init__(*args, **kwargs)
        self.implementation = default.checked(implementation)
        norms: list[Any] = [self.query_ln, self.key_ln] if self.normalize_qk else []
        for norm in norms:
            # Building a new one would draw from `rngs`, and so change every later parameter.
            object.__setattr__(norm, "__class__", LayerNorm)
            norm.implementation = implementation

    @extends(nnx.MultiHeadAttention.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        decode = self.decode if kwargs.get("decode") is None else kwargs["decode"]
        if decode:
            # The cache's mask is causal. Flax 0.12.8 would also mask every key but the first.
            kwargs["is_causal"] = False
        elif "is_causal" in (bound := getattr(self.attention_fn, "keywords", {})):
            # Flax would override it with its own default.
            kwargs.setdefault("is_causal", bound["is_causal"])
        implementation = default.checked(self.implementation)
        module = with_attention_options(self, implementation=implementation)
        return nnx.MultiHeadAttention.__call__(module, *args, **kwargs)

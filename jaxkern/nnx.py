"""jaxkern for Flax NNX."""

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

    The named arguments are Flax's. `options`, such as `implementation`, go to
    `jaxkern.dot_product_attention`, and describe the whole sequence even while a module decodes.
    Complex inputs run Flax's own attention. Unlike in Flax, a query that sees no key gives 0, and
    dropout draws other bits.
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
    """`nnx.LayerNorm` on `jaxkern.layer_norm`. It takes Flax's arguments, and `implementation`."""

    @extends(nnx.LayerNorm.__init__)
    def __init__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.implementation = default.checked(implementation)

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, super().__call__)


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm` on `jaxkern.rms_norm`. It takes Flax's arguments, and `implementation`."""

    @extends(nnx.RMSNorm.__init__)
    def __init__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.implementation = default.checked(implementation)

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        return _norm(self, x, mask, super().__call__)


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` with its attention and its QK norm on jaxkern's kernels.

    It takes Flax's arguments, and `implementation`. Unlike in Flax, a query that sees no key gives
    0 before the output projection, and dropout draws other bits.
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
            # The cache's mask is causal. Flax 0.12.8 would also hide every key but the first.
            kwargs["is_causal"] = False
        elif "is_causal" in (bound := getattr(self.attention_fn, "keywords", {})):
            # Flax would override it with its own default.
            kwargs.setdefault("is_causal", bound["is_causal"])
        implementation = default.checked(self.implementation)
        module = with_attention_options(self, implementation=implementation)
        return nnx.MultiHeadAttention.__call__(module, *args, **kwargs)

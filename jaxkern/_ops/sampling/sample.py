"""`sample`: the public function and the declaration of its primitive."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import (
    Arrays,
    Implementation,
    Launch,
    Operation,
    Pass,
    Shape,
    Shaped,
)
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, pointwise, rows
from jaxkern._ops.sampling.reference import sample as reference

# The value with which each option does nothing.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_RESULTS = ("tokens", "log_probs")


def _uncovered(operands: Shaped, options: None) -> str | None:
    *batch, classes = operands["logits"].shape
    too_wide = pointwise.too_wide_a_dtype({"logits": operands["logits"]})
    return too_wide or rows.too_long(math.prod(batch), classes)


def _adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: None) -> Arrays:
    batch = operands["logits"].shape[:-1]
    flat = {name: jax.lax.collapse(operands[name][None], 0, -1) for name in ("logits", "keys")}
    for name in _NEUTRAL:
        given = operands[name]
        flat[name] = (given if given.size == 1 else jnp.broadcast_to(given, batch)).ravel()
    shapes = {name: jax.ShapeDtypeStruct((x.size,), x.dtype) for name, x in wanted.items()}
    return {name: x.reshape(batch) for name, x in launch(flat, shapes).items()}


_SAMPLE = primitive.register(
    Operation(
        name="sample",
        forward=Pass("jaxkern_sample", reference.forward, adapter=_adapt),
        axes={"logits": "classes", "keys": "words"} | dict.fromkeys((*_NEUTRAL, *_RESULTS), ""),
        broadcast=_NEUTRAL,
        results=lambda operands, _: {
            "tokens": np.int32,
            "log_probs": wide_dtype(operands["logits"]),
        },
        required=_RESULTS,
        uncovered=_uncovered,
    )
)


def _key_words(keys: Any, batch: Shape) -> jax.Array:
    keys = arguments.array("keys", keys)
    if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        keys = jax.random.key_data(keys)
    elif keys.dtype != np.uint32 or keys.shape[-1:] not in ((1,), (2,), (4,)):
        raise TypeError(
            f"keys must be JAX keys, typed or raw, but got {keys.dtype} of shape {keys.shape}. "
            f"Pass jax.random.split(jax.random.key(seed), {batch})."
        )
    if keys.shape[:-1] != batch:
        raise ValueError(
            f"keys must hold one key for each row of logits, {batch}, but holds "
            f"{keys.shape[:-1]}. Pass jax.random.split(key, {batch})."
        )
    return jnp.asarray(keys)


def _option(name: str, value: Any, batch: Shape) -> jax.Array:
    value = _NEUTRAL[name] if value is None else value
    if name == "top_k":
        value = arguments.saturated_int32(name, value)
    else:
        value = arguments.reals(name, value).astype(np.float32)
    return arguments.broadcastable(name, value, batch, "the rows of logits")


def sample(
    logits: ArrayLike,
    keys: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Draws a token from each row of logits, with top-k, top-p (nucleus) and min-p sampling.

    The options apply in the order of their arguments, as in `transformers`. Each is a number or an
    array `[...]`, and may be traced. Among equal logits, the lower index goes first.

    A row's token depends only on its own logits, options and key. It is the same on every device,
    unless a rounding decides, and differs from `jax.random.categorical`'s. A row with NaN, `+inf`
    or no finite logit gives -1 and NaN. So does a negative temperature, or an option that is NaN.

    The kernel sorts nothing. It takes bfloat16, float16 and float32, and fewer than `2**30` rows
    and classes. Derivatives of `log_probs` are plain JAX.

    Args:
        logits: `[..., V]`. A class at `-inf` is never drawn.
        keys: `[...]`, a JAX key for each row, typed or raw.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Keeps that many of the largest. 0 or less keeps all.
        top_p: Of those, keeps the fewest, and at least one, whose share of the probability
            reaches it.
        min_p: Of those, keeps the likeliest and all with at least this share of its probability.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The tokens, int32 `[...]`, and their log-probabilities under `softmax(logits)`, before any
            option, in float32 or wider.

    Example:
        ```python
        logits = jnp.log(jnp.array([[0.1, 0.6, 0.3], [0.1, 0.6, 0.3]]))
        keys = jax.random.split(jax.random.key(0), 2)
        tokens, log_probs = jk.sample(logits, keys, top_p=jnp.array([0.5, 0.8]))
        assert tokens[0] == 1 and tokens[1] in (1, 2)
        assert jnp.allclose(log_probs[0], jnp.log(0.6))
        ```
    """
    implementation = arguments.implementation(implementation)
    logits = arguments.floats("logits", logits)
    arguments.require_axes("logits", logits, 1, "[..., V]")
    if logits.shape[-1] == 0:
        raise ValueError(
            f"logits must have a class to draw, but got the shape {logits.shape}. Put the "
            "vocabulary on the last axis."
        )
    batch = logits.shape[:-1]
    operands = {"logits": logits, "keys": _key_words(keys, batch)}
    for name, value in zip(_NEUTRAL, (temperature, top_k, top_p, min_p), strict=True):
        operands[name] = _option(name, value, batch)
    tokens, log_probs = pairing.apply(_SAMPLE, operands, None, implementation, _RESULTS)
    return tokens, log_probs

"""The LM head's two custom calls in plain JAX.

`Logits` in `cc/gemm/gemm.h` and `cc/loss/logits_grad.h` describe their buffers.
"""

import math

import jax
import jax.numpy as jnp

from jaxkern import _numerics
from jaxkern._mechanism.declaration import Attributes, Kernel
from jaxkern._numerics import Arrays, padded
from jaxkern._ops.common import matmul
from jaxkern._ops.gemm import ALIGNMENT, SEGMENT, workspace
from jaxkern._ops.loss.reference import cross_entropy
from jaxkern._ops.loss.reference.linear_cross_entropy import Options

TERMS = ("maximum", "log_sum", "label_logit", "of_probability", "of_log", "of_any", "of_label", "")


def bounded(log: jax.Array) -> jax.Array:
    """For `p log p`. Where `p` is 0 anyway, a multiple of `log` could overflow and make it NaN."""
    return jnp.maximum(log, -1024)


def _is_label(operands: Arrays, logits: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1) == operands["labels"][:, None]


def _logits(operands: Arrays, options: Options) -> Arrays:
    lhs, rhs = operands["lhs"], operands["rhs"]
    lhs = lhs.reshape(len(rhs), lhs.shape[0] // max(len(rhs), 1), lhs.shape[1])
    logits = padded(matmul.einsum("end,evd->env", lhs, rhs, options.precision), SEGMENT, -math.inf)
    logits = logits + operands["bias"][:, None] if "bias" in operands else logits
    logits = jax.lax.collapse(cross_entropy.capped(logits, options.loss), 0, 2)
    logits /= options.temperature

    segments = logits.reshape(logits.shape[0], logits.shape[1] // SEGMENT, SEGMENT)
    maxima = jax.lax.stop_gradient(segments).max(-1)
    offsets = _numerics.distance(segments, jnp.where(jnp.isneginf(maxima), 0, maxima)[..., None])
    powers, exists = jnp.exp(offsets), ~jnp.isneginf(offsets)
    finite, classes = jnp.where(exists, offsets, 0), rhs.shape[1]
    return {
        "label_logits": jnp.where(_is_label(operands, logits), logits, 0).sum(-1),
        "maxima": maxima,
        "sums": powers.sum(-1),
        "moments": (powers * bounded(offsets)).sum(-1),
        "offset_sums": finite.sum(-1),
        "counts": exists.sum(-1),
        "offsets": offsets.reshape(logits.shape)[:, : classes + -classes % ALIGNMENT],
    }


def _inverse_cap(options: Options) -> float:
    return options.temperature / options.loss.softcap if options.loss.softcap else 0.0


def _logits_grad(operands: Arrays, options: Options) -> Arrays:
    offsets, is_label = operands["offsets"], _is_label(operands, operands["offsets"])
    row = dict(zip(TERMS, jnp.unstack(operands["terms"][..., None], axis=1), strict=True))
    shifts = jnp.repeat(operands["maxima"] - row["maximum"], SEGMENT, 1)[:, : offsets.shape[1]]
    shifted = jnp.where(is_label, row["label_logit"] - row["maximum"], offsets + shifts)
    is_left_out = jnp.isnan(row["log_sum"])
    exists = ~jnp.isneginf(shifted) & ~is_left_out
    shifted, log = (jnp.where(exists, x, 0) for x in (shifted, bounded(shifted - row["log_sum"])))
    own = jnp.exp(log) * (row["of_probability"] + row["of_log"] * log) - row["of_any"]
    grad = jnp.where(exists, own, 0) - jnp.where(is_label, row["of_label"], 0)
    if options.loss.softcap:
        grad *= jnp.where(exists, 1 - ((shifted + row["maximum"]) * _inverse_cap(options)) ** 2, 0)
    return {"logits_grad": jnp.where(is_left_out, row["of_probability"], grad)}


def _logits_attributes(options: Options) -> Attributes:
    return {
        "softcap": options.loss.softcap or 0.0,
        "scale": 1 / options.temperature,
        "highest_precision": matmul.exceeds_tf32(options.precision),
    }


KERNELS = LOGITS, LOGITS_GRAD = (
    Kernel("jaxkern_gemm_logits", _logits, _logits_attributes, workspace),
    Kernel(
        "jaxkern_logits_grad",
        _logits_grad,
        lambda options: {"segment": SEGMENT, "inverse_cap": _inverse_cap(options)},
        aliases={"logits_grad": "offsets"},
    ),
)

"""Cross entropy in plain JAX.

    logits [..., V]     labels, loss, maximum, log_sum, class_count [...]

A class at `-inf` does not exist, and `class_count` counts the others. A row is bad if its label is
out of range or it has no softmax. Its loss is NaN, and so is its gradient unless `loss_grad` is 0.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern import _numerics
from jaxkern._mechanism import padding
from jaxkern._numerics import Arrays


@dataclasses.dataclass(frozen=True)
class Options:
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None


LossPass = Callable[[Arrays, Options], Arrays]


def forward(operands: Arrays, options: Options) -> Arrays:
    """The loss and the statistics of each row. Given `loss_grad`, the gradient too."""
    ignored, smoothing = operands["labels"] == options.ignore_index, options.label_smoothing
    given = _widened(operands["logits"], ignored)
    # On a CPU, a long row's maximum may skip a NaN.
    peak = capped(jax.lax.stop_gradient(given).max(-1, initial=-jnp.inf), options)
    peak = jnp.where(jnp.isnan(given).any(-1), jnp.nan, peak)
    bad = ~jnp.isfinite(peak) | _out_of_range(operands, options)
    logits = capped(padding.cleared(given, bad[..., None]), options)
    maximum, log_sum = (x[..., 0] for x in _numerics.log_sum_exp(logits, -1))
    shifted = logits - maximum[..., None]

    # A term of weight 0 is left out, since it may be infinite.
    loss, results = log_sum, {}
    if smoothing < 1:
        loss -= (1 - smoothing) * jnp.where(_is_target(operands), shifted, 0).sum(-1)
    if smoothing:
        exists = ~jnp.isneginf(given)
        count = results["class_count"] = exists.sum(-1, dtype=logits.dtype)
        loss -= smoothing * jnp.where(exists, shifted, 0).sum(-1) / jnp.maximum(count, 1)
    if options.z_loss:
        loss += z_loss(maximum + log_sum, options)

    results |= {
        "loss": jnp.where(ignored, 0, padding.spoiled(loss, bad)),
        "maximum": maximum,
        "log_sum": jnp.where(jnp.isneginf(peak), -jnp.inf, padding.spoiled(log_sum, bad)),
    }
    return results | backward(operands | results, options) if "loss_grad" in operands else results


def backward(operands: Arrays, options: Options) -> Arrays:
    log_sum = padding.spoiled(operands["log_sum"], _out_of_range(operands, options))
    return {"logits_grad": gradient(operands | {"log_sum": log_sum}, _is_target(operands), options)}


def gradient(operands: Arrays, is_target: jax.Array, options: Options) -> jax.Array:
    """At any of each row's logits, given the whole row's statistics."""
    row = {name: x[..., None] for name, x in operands.items() if name != "logits"}
    ignored, smoothing = row["labels"] == options.ignore_index, options.label_smoothing
    bad = ~jnp.isfinite(row["log_sum"])
    logits, maximum, log_sum = (
        _widened(x, (ignored | bad)[..., 0])
        for x in (operands["logits"], row["maximum"], row["log_sum"])
    )
    logits, exists = capped(logits, options), ~jnp.isneginf(logits)

    grad = jnp.exp(logits - maximum - log_sum)
    if options.z_loss:
        grad *= 1 + 2 * options.z_loss * (maximum + log_sum)
    grad -= (1 - smoothing) * is_target.astype(grad.dtype)
    if smoothing:
        grad -= jnp.where(exists, smoothing / jnp.maximum(row["class_count"], 1), 0)
    if options.softcap is not None:
        grad *= 1 - jnp.square(jnp.where(exists, logits / options.softcap, -1))
    factor = jnp.where(bad, jnp.nan, 1).astype(grad.dtype)
    return grad * jnp.where(ignored, 0, padding.multiply(row["loss_grad"], factor))


def capped(logits: jax.Array, options: Options) -> jax.Array:
    cap = options.softcap
    if cap is None:
        return logits
    return jnp.where(jnp.isneginf(logits), -jnp.inf, cap * jnp.tanh(logits / cap))


def z_loss(log_total: jax.Array, options: Options) -> jax.Array:
    # The slope of a plain square overflows in a padded row that is filled with the lowest float.
    return options.z_loss * padding.multiply(log_total, log_total)


def _widened(x: jax.Array, left_out: jax.Array) -> jax.Array:
    """In the dtype of sums, with zeros in the rows that are left out."""
    return jnp.where(left_out[..., None], 0, x.astype(_numerics.wide_dtype(x)))


def _is_target(operands: Arrays) -> jax.Array:
    logits = operands["logits"]
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return classes == operands["labels"][..., None]


def _out_of_range(operands: Arrays, options: Options) -> jax.Array:
    labels = operands["labels"]
    outside = (labels < 0) | (labels >= operands["logits"].shape[-1])
    return outside & (labels != options.ignore_index)

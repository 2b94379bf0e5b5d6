"""Cross entropy in plain JAX.

logits [..., V]     labels, loss, maximum, log_sum [...]
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern.reference import rows
from jaxkern.reference.rows import Arrays


@dataclasses.dataclass(frozen=True)
class Options:
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None


LossPass = Callable[[Arrays, Options], Arrays]


def forward(operands: Arrays, options: Options) -> Arrays:
    """The loss and the statistics of each row. Given `loss_grad`, the gradient too."""
    logits = _capped(operands, options)
    maximum, log_sum = rows.log_sum_exp(logits, -1)
    shifted, smoothing = logits - maximum, options.label_smoothing

    # A term of weight 0 is left out, since a logit of -inf would make it NaN.
    loss = log_sum
    if smoothing < 1:
        target = jnp.where(_is_target(operands), shifted, 0).sum(-1, keepdims=True)
        loss -= (1 - smoothing) * target
    if smoothing:
        loss -= smoothing * rows.mean(shifted)
    if options.z_loss:
        loss += options.z_loss * jnp.square(maximum + log_sum)

    results = {
        "loss": _by_label(loss, operands, options)[..., 0],
        "maximum": maximum[..., 0],
        "log_sum": log_sum[..., 0],
    }
    return results | backward(operands | results, options) if "loss_grad" in operands else results


def backward(operands: Arrays, options: Options) -> Arrays:
    logits, smoothing = _capped(operands, options), options.label_smoothing
    maximum, log_sum = operands["maximum"][..., None], operands["log_sum"][..., None]
    grad = jnp.exp(logits - maximum - log_sum)
    if options.z_loss:
        grad *= 1 + 2 * options.z_loss * (maximum + log_sum)
    grad -= (1 - smoothing) * _is_target(operands).astype(grad.dtype)
    grad -= jnp.asarray(smoothing, grad.dtype) / logits.shape[-1]
    if options.softcap is not None:
        grad *= 1 - jnp.square(logits / options.softcap)
    loss_grad = _by_label(operands["loss_grad"][..., None], operands, options)
    return {"logits_grad": grad * loss_grad}


def _capped(operands: Arrays, options: Options) -> jax.Array:
    """The wide logits after the softcap, with zeros in ignored rows."""
    logits = operands["logits"].astype(rows.wide_dtype(operands["logits"]))
    logits = jnp.where(operands["labels"][..., None] == options.ignore_index, 0, logits)
    cap = options.softcap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def _is_target(operands: Arrays) -> jax.Array:
    logits = operands["logits"]
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return classes == operands["labels"][..., None]


def _by_label(values: jax.Array, operands: Arrays, options: Options) -> jax.Array:
    """Gives ignored rows 0, and rows whose label is out of range NaN, derivatives included."""
    labels = operands["labels"][..., None]
    ignored = labels == options.ignore_index
    valid = ignored | ((labels >= 0) & (labels < operands["logits"].shape[-1]))
    return jnp.where(ignored, 0, values * jnp.where(valid, 1, jnp.nan))

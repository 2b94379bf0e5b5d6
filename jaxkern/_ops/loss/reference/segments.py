"""Losses from what the LM head's epilogue leaves: statistics of each segment of a row of logits.

    x [..., N, D]     weight [..., V, D]     bias [..., V]     labels [..., N]

Vocabulary parallelism merges its shards just as segments are merged, so one code does both.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism import dispatch, padding
from jaxkern._mechanism.declaration import MeshAxes, Runner
from jaxkern._numerics import Arrays, padded, wide_dtype
from jaxkern._ops.gemm import ALIGNMENT, SEGMENT
from jaxkern._ops.loss.reference import cross_entropy
from jaxkern._ops.loss.reference.head_kernels import LOGITS, LOGITS_GRAD, TERMS, bounded
from jaxkern._ops.loss.reference.linear_cross_entropy import Options


def _segments(run: Runner, operands: Arrays, options: Options, names: Collection[str]) -> Arrays:
    """The kernel's results, with the leading axes of the labels."""
    x, weight, leading = operands["x"], operands["weight"], operands["labels"].shape
    shared = {name: operands[name] for name in ("weight", "bias") if name in operands}
    flat = {}
    if any(math.prod(y.shape[: len(leading) - 1]) != 1 for y in shared.values()):
        flat["group_sizes"] = jnp.full((math.prod(leading[:-1]), 1), leading[-1], jnp.int32)
        own = {name: y.shape[len(leading) - 1 :] for name, y in shared.items()}
        shared = {name: jnp.broadcast_to(y, leading[:-1] + own[name]) for name, y in shared.items()}
    flat["lhs"] = padded(jax.lax.collapse(x.astype(weight.dtype), 0, -1), ALIGNMENT)
    flat["rhs"] = padded(jax.lax.collapse(shared["weight"][None], 0, -2), ALIGNMENT)
    if "bias" in shared:
        flat["bias"] = padded(jax.lax.collapse(shared["bias"][None], 0, -1), SEGMENT)
    flat["labels"] = operands["labels"].ravel()

    count, wide = -(-weight.shape[-2] // SEGMENT), wide_dtype(weight)
    kinds: dict[str, Any] = {"label_logits": ((), wide)} | dict.fromkeys(names, ((count,), wide))
    if "offsets" in names:
        # The kernels' are bits that only they read, in a buffer that the gradient can take over.
        width = weight.shape[-2] + -weight.shape[-2] % ALIGNMENT
        kinds["offsets"] = (width,), weight.dtype if run is dispatch.on_gpu else wide
    wanted = {
        k: jax.ShapeDtypeStruct((math.prod(leading), *own), y) for k, (own, y) in kinds.items()
    }
    results = run(LOGITS, flat, wanted, options)
    return {name: y.reshape(leading + y.shape[1:]) for name, y in results.items()}


class _Rows:
    """Each row's softmax over all devices' classes. Sums of logits count from the `maximum`."""

    def __init__(
        self, head: "Head", operands: Arrays, options: Options, extra: Collection[str]
    ) -> None:
        self.run, self.mesh_axes, self.options = head.run, head.mesh_axes, options
        self.classes = operands["weight"].shape[-2]
        labels, axes = operands["labels"], head.mesh_axes
        device, devices = (jax.lax.axis_index(axes), jax.lax.axis_size(axes)) if axes else (0, 1)
        self.is_first, self.ignored = device == 0, labels == options.loss.ignore_index
        self.column = labels - device * self.classes
        self.owns_label = (labels >= 0) & (self.column >= 0) & (self.column < self.classes)

        names = ["maxima", "sums", *extra, *["offsets"] * ("loss_grad" in operands)]
        own_labels = {"labels": jnp.where(self.owns_label, self.column, 0)}
        self.segments = _segments(head.run, operands | own_labels, options, names)
        maximum = self.segments["maxima"].max(-1, initial=-jnp.inf)
        maximum = jax.lax.pmax(maximum, axes) if axes else maximum
        self.maximum = jnp.where(jnp.isfinite(maximum), maximum, 0)
        shifts = self.segments["maxima"] - self.maximum[..., None]
        self.scales, self.shifts = jnp.exp(shifts), jnp.where(jnp.isneginf(shifts), 0, shifts)
        self.total = self.sum(self.segments["sums"] * self.scales)
        picked = jnp.where(self.owns_label, self.segments["label_logits"] - self.maximum, 0)
        self.picked, self.log_sum = self.sum(picked[..., None]), jnp.log(self.total)
        is_class = (labels >= 0) & (labels < devices * self.classes)
        self.bad = ~is_class | ~jnp.isfinite(self.log_sum)

    def sum(self, of_segments: jax.Array) -> jax.Array:
        own = of_segments.sum(-1)
        return jax.lax.psum(own, self.mesh_axes) if self.mesh_axes else own

    def partial_sum(self, value: jax.Array) -> jax.Array:
        """This device's term of a result on which all agree."""
        value = jnp.where(self.is_first, value, 0)
        return jnp.where(self.ignored, 0, padding.spoiled(value, self.bad))

    def cotangent(self, given: jax.Array) -> jax.Array:
        factor = jnp.where(self.bad, jnp.nan, 1).astype(given.dtype)
        return jnp.where(self.ignored, 0, padding.multiply(given, factor))

    def finite(self, statistic: jax.Array) -> jax.Array:
        return jnp.where(self.bad, 0, statistic)

    def logits_grad(self, **terms: jax.Array) -> jax.Array:
        """Of this device's classes, from any of the last four `TERMS`."""
        terms |= {
            "maximum": self.maximum,
            "log_sum": jnp.where(self.ignored | self.bad, jnp.nan, self.log_sum),
            "label_logit": self.segments["label_logits"],
        }
        operands = {name: self.segments[name] for name in ("offsets", "maxima")} | {
            "labels": jnp.where(self.owns_label, self.column, -1),
            "terms": jnp.stack([terms.get(x, jnp.zeros_like(self.maximum)) for x in TERMS], -1),
        }
        flat = {name: jax.lax.collapse(x, 0, self.maximum.ndim) for name, x in operands.items()}
        wanted = {"logits_grad": jax.ShapeDtypeStruct(flat["offsets"].shape, flat["offsets"].dtype)}
        grad = self.run(LOGITS_GRAD, flat, wanted, self.options)["logits_grad"]
        return grad.reshape(operands["offsets"].shape)[..., : self.classes]


@dataclasses.dataclass(frozen=True)
class Head:
    """Each method gives a chunk's results and, given their cotangents, `logits_grad`."""

    run: Runner
    mesh_axes: MeshAxes = ()

    def cross_entropy(self, operands: Arrays, options: Options) -> Arrays:
        smoothing = options.loss.label_smoothing
        rows = _Rows(self, operands, options, ("offset_sums", "counts") if smoothing else ())
        # A term of weight 0 is left out, since it may be infinite.
        loss = rows.log_sum
        if smoothing < 1:
            loss -= (1 - smoothing) * rows.picked
        if smoothing:
            counts = rows.segments["counts"]
            share = smoothing / jnp.maximum(rows.sum(counts), 1)
            loss -= share * rows.sum(rows.segments["offset_sums"] + counts * rows.shifts)
        if options.loss.z_loss:
            loss += cross_entropy.z_loss(rows.maximum + rows.log_sum, options.loss)
        results = {"loss": rows.partial_sum(loss)}
        if "loss_grad" not in operands:
            return results
        grad = rows.cotangent(operands["loss_grad"])
        slope = 1 + 2 * options.loss.z_loss * rows.finite(rows.maximum + rows.log_sum)
        terms = {"of_probability": grad * slope, "of_label": grad * (1 - smoothing)}
        terms |= {"of_any": grad * share} if smoothing else {}
        return results | {"logits_grad": rows.logits_grad(**terms)}

    def log_probs(self, operands: Arrays, options: Options) -> Arrays:
        """`loss` is minus the log-probability. Cotangents come divided by the temperature."""
        rows = _Rows(self, operands, options, ("moments",))
        moments = rows.segments["moments"] + rows.segments["sums"] * bounded(rows.shifts)
        entropy = rows.log_sum - rows.sum(moments * rows.scales) / rows.total
        results = {"loss": rows.log_sum - rows.picked, "entropy": entropy}
        results = {name: rows.partial_sum(x) for name, x in results.items()}
        if "loss_grad" not in operands:
            return results
        of_loss, of_entropy = (rows.cotangent(operands[x]) for x in ("loss_grad", "entropy_grad"))
        grad = rows.logits_grad(
            of_probability=of_loss - of_entropy * rows.finite(entropy),
            of_log=-of_entropy,
            of_label=of_loss,
        )
        return results | {"logits_grad": grad}

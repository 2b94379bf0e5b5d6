"""Vocabulary parallelism: cross entropy on one shard, which all-reduces a few numbers a row.

    logits [..., V / devices]     labels, loss, maximum, log_sum, class_count [...]

The labels count over all classes, and the statistics are those of whole rows. `loss` is this
device's partial sum. The passes over the shard are arguments, so on a GPU this
same code runs around the kernels.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern import _numerics
from jaxkern._mechanism import padding
from jaxkern._numerics import Arrays
from jaxkern._ops.loss.reference import cross_entropy
from jaxkern._ops.loss.reference.cross_entropy import LossPass, Options

# No column has this number, whereas the caller's `ignore_index` may be one.
_IGNORED = -1


class _Shard:
    """What each row's label means to one device."""

    def __init__(self, operands: Arrays, options: Options, mesh_axes: tuple[str, ...]) -> None:
        self.logits, labels = operands["logits"], operands["labels"]
        self.device, self.devices = jax.lax.axis_index(mesh_axes), jax.lax.axis_size(mesh_axes)
        # The passes need a label inside the shard, so the other devices take the same column.
        owner, self.column = jnp.divmod(labels, jnp.int32(self.logits.shape[-1]))
        self.owns_label = owner == self.device
        self.ignored = labels == options.ignore_index
        self.out_of_range = ~self.ignored & ((owner < 0) | (owner >= self.devices))

        picked = jnp.take_along_axis(self.logits, self.column[..., None], -1, mode="clip")[..., 0]
        self.picked = jnp.where(self.ignored, 0, picked.astype(_numerics.wide_dtype(picked)))

    @property
    def operands(self) -> Arrays:
        return {"logits": self.logits, "labels": jnp.where(self.ignored, _IGNORED, self.column)}

    def with_column(self, array: jax.Array, values: jax.Array) -> jax.Array:
        """Overwrites one element of each row, which XLA does in place."""
        flat = array.reshape(values.size, array.shape[-1])
        place = flat.at[jnp.arange(values.size), self.column.ravel()]
        flat = place.set(values.ravel().astype(array.dtype), unique_indices=True)
        return flat.reshape(array.shape)


@dataclasses.dataclass(frozen=True)
class Passes:
    """Both passes over classes that `mesh_axes` split into equal shards, in order."""

    mesh_axes: tuple[str, ...]
    piece_forward: LossPass = cross_entropy.forward
    piece_backward: LossPass = cross_entropy.backward

    def forward(self, operands: Arrays, options: Options) -> Arrays:
        """The partial loss, and each row's statistics. Given `loss_grad`, the gradient too."""
        shard, smoothing = _Shard(operands, options, self.mesh_axes), options.label_smoothing
        # Under full smoothing, the shard's loss is `log_sum - mean(logits - maximum)`.
        own_options = Options(_IGNORED, 1.0 if smoothing else 0.0, 0.0, options.softcap)
        own = self.piece_forward(shard.operands, own_options)

        # A shard may be all -inf, as the padding of a vocabulary is.
        empty = jnp.isneginf(own["log_sum"])
        own_maximum = jnp.where(empty, -jnp.inf, jax.lax.stop_gradient(own["maximum"]))
        # A shard tells the others of a bad row through the maximum.
        own_bad = jnp.isnan(own["log_sum"]) | shard.out_of_range
        maximum = jax.lax.pmax(jnp.where(own_bad, jnp.inf, own_maximum), self.mesh_axes)
        bad = ~jnp.isfinite(maximum)
        maximum = jnp.where(bad, 0, maximum)
        shift = jnp.where(bad, 0, own_maximum - maximum)
        own_sum = jnp.exp(padding.cleared(own["log_sum"], bad) + shift)
        log_sum = jnp.log(jax.lax.psum(own_sum, self.mesh_axes))

        # A term of weight 0 is left out, since it may be infinite.
        common, results = log_sum, {}
        if options.z_loss:
            common += cross_entropy.z_loss(maximum + log_sum, options)
        loss = jnp.where(shard.device == 0, common, 0)
        if smoothing < 1:
            picked = cross_entropy.capped(padding.cleared(shard.picked, bad), options)
            loss += (1 - smoothing) * jnp.where(shard.owns_label, maximum - picked, 0)
        if smoothing:
            count = results["class_count"] = jax.lax.psum(own["class_count"], self.mesh_axes)
            mean = padding.cleared(own["log_sum"] - own["loss"], bad) + shift
            share = own["class_count"] / jnp.maximum(count, 1)
            loss -= smoothing * share * jnp.where(empty, 0, mean)

        results |= {
            "loss": jnp.where(shard.ignored, 0, padding.spoiled(loss, bad)),
            "maximum": maximum,
            "log_sum": padding.spoiled(log_sum, bad),
        }
        if "loss_grad" in operands:
            results |= self.backward(operands | results, options)
        return results

    def backward(self, operands: Arrays, options: Options) -> Arrays:
        """Exchanges nothing. `loss_grad` must be the same on each device."""
        shard = _Shard(operands, options, self.mesh_axes)
        operands = {name: x for name, x in operands.items() if name != "loss"}
        # Given the whole row's statistics, all is right but the label's column.
        own_options = dataclasses.replace(options, ignore_index=_IGNORED)
        own = self.piece_backward(operands | shard.operands, own_options)
        column = cross_entropy.gradient(
            operands | {"logits": shard.picked[..., None]}, shard.owns_label[..., None], options
        )
        return {"logits_grad": shard.with_column(own["logits_grad"], column)}

"""Cross entropy on one device's piece of the classes, which exchanges a few numbers for each row.

    logits [..., V / devices]     labels, loss, maximum, log_sum [...]

The labels count over all classes, and `maximum` and `log_sum` are those of whole rows. `loss` is
this device's share of a sum over the devices. The passes over the piece are arguments, so on a GPU
this same code runs around the kernels.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern.reference import cross_entropy, rows
from jaxkern.reference.cross_entropy import LossPass, Options
from jaxkern.reference.rows import Arrays

# No column has this number, whereas the caller's `ignore_index` may be one.
_IGNORED = -1


@jax.custom_jvp
def _cleared(x: jax.Array, where: jax.Array) -> jax.Array:
    """Zeros in place of the NaN of `-inf - -inf`, whose derivative is right and stays."""
    return jnp.where(where, 0, x)


_cleared.defjvp(lambda primals, tangents: (_cleared(*primals), tangents[0]))


class _Piece:
    """What each row's label means to one device."""

    def __init__(self, operands: Arrays, options: Options, mesh_axes: tuple[str, ...]) -> None:
        self.logits, labels = operands["logits"], operands["labels"]
        self.device, self.devices = jax.lax.axis_index(mesh_axes), jax.lax.axis_size(mesh_axes)
        # The passes need a label inside the piece, so the other devices take the same column.
        owner, self.column = jnp.divmod(labels, jnp.int32(self.logits.shape[-1]))
        self.owns_label = owner == self.device
        self.ignored = labels == options.ignore_index
        self.valid = self.ignored | ((owner >= 0) & (owner < self.devices))

        picked = jnp.take_along_axis(self.logits, self.column[..., None], -1, mode="clip")[..., 0]
        picked = jnp.where(self.ignored, 0, picked.astype(rows.wide_dtype(picked)))
        cap = options.softcap
        self.picked = picked if cap is None else cap * jnp.tanh(picked / cap)

    @property
    def operands(self) -> Arrays:
        return {"logits": self.logits, "labels": jnp.where(self.ignored, _IGNORED, self.column)}

    def by_label(self, values: jax.Array) -> jax.Array:
        """Gives ignored rows 0, and rows whose label is out of range NaN."""
        return jnp.where(self.ignored, 0, values * jnp.where(self.valid, 1, jnp.nan))

    def with_column(self, array: jax.Array, values: jax.Array) -> jax.Array:
        """Overwrites one element of each row, which XLA does in place."""
        flat = array.reshape(values.size, array.shape[-1])
        place = flat.at[jnp.arange(values.size), self.column.ravel()]
        flat = place.set(values.ravel().astype(array.dtype), unique_indices=True)
        return flat.reshape(array.shape)


@dataclasses.dataclass(frozen=True)
class Passes:
    """Both passes over classes that `mesh_axes` split into equal pieces, in order."""

    mesh_axes: tuple[str, ...]
    piece_forward: LossPass = cross_entropy.forward
    piece_backward: LossPass = cross_entropy.backward

    def forward(self, operands: Arrays, options: Options) -> Arrays:
        """The share of the loss, and each row's statistics. Given `loss_grad`, the gradient too."""
        piece, smoothing = _Piece(operands, options, self.mesh_axes), options.label_smoothing
        # Under full smoothing, the piece's loss is `log_sum - mean(logits - maximum)`.
        own_options = Options(_IGNORED, 1.0 if smoothing else 0.0, 0.0, options.softcap)
        own = self.piece_forward(piece.operands, own_options)

        # A piece may be all -inf, as the padding of a vocabulary is.
        hidden = jnp.isneginf(own["log_sum"])
        own_maximum = jnp.where(hidden, -jnp.inf, jax.lax.stop_gradient(own["maximum"]))
        maximum = jax.lax.pmax(own_maximum, self.mesh_axes)
        maximum = jnp.where(jnp.isneginf(maximum), 0, maximum)
        shift = own_maximum - maximum
        log_sum = jnp.log(jax.lax.psum(jnp.exp(own["log_sum"] + shift), self.mesh_axes))

        # A term of weight 0 is left out, since a logit of -inf would make it NaN.
        common = log_sum
        if options.z_loss:
            common += options.z_loss * jnp.square(maximum + log_sum)
        loss = jnp.where(piece.device == 0, common, 0)
        if smoothing < 1:
            loss += (1 - smoothing) * jnp.where(piece.owns_label, maximum - piece.picked, 0)
        if smoothing:
            mean = _cleared(own["log_sum"] - own["loss"], hidden) + shift
            loss -= smoothing / piece.devices * mean

        results = {"loss": piece.by_label(loss), "maximum": maximum, "log_sum": log_sum}
        if "loss_grad" in operands:
            results |= self.backward(operands | results, options)
        return results

    def backward(self, operands: Arrays, options: Options) -> Arrays:
        """Exchanges nothing. `loss_grad` must be the same on each device."""
        piece, smoothing = _Piece(operands, options, self.mesh_axes), options.label_smoothing
        maximum, log_sum = operands["maximum"], operands["log_sum"]
        loss_grad = piece.by_label(operands["loss_grad"])
        # With the piece's part of the smoothing, all is right but the label's column.
        own_smoothing = smoothing / piece.devices
        own = self.piece_backward(
            piece.operands | {"maximum": maximum, "log_sum": log_sum, "loss_grad": loss_grad},
            Options(_IGNORED, own_smoothing, options.z_loss, options.softcap),
        )

        grad = jnp.exp(jnp.where(piece.ignored, 0, piece.picked - maximum - log_sum))
        if options.z_loss:
            grad *= 1 + 2 * options.z_loss * jnp.where(piece.ignored, 0, maximum + log_sum)
        grad -= (1 - smoothing) * piece.owns_label.astype(grad.dtype)
        grad -= jnp.asarray(own_smoothing, grad.dtype) / piece.logits.shape[-1]
        if options.softcap is not None:
            grad *= 1 - jnp.square(piece.picked / options.softcap)
        return {"logits_grad": piece.with_column(own["logits_grad"], grad * loss_grad)}

"""Where a device's tokens go among its experts, and the way back."""

import jax
import jax.numpy as jnp

from jaxkern import _extension
from jaxkern._mechanism import dispatch
from jaxkern._mechanism.declaration import Arrays, Kernel, Runner, Shaped
from jaxkern._ops.gemm import aligned
from jaxkern._ops.moe.reference import routing as reference

_MOST_SORTED_EXPERTS = 2048  # The kernel's counts must fit in shared memory.


def _workspace(buffers: Shaped) -> int:
    entries, count = buffers["sizes"].shape
    return _extension.kernels.sort_workspace(entries, buffers["order"].size // entries, count)


KERNELS = _SORT, _COMBINE = (
    Kernel("jaxkern_moe_sort", reference.sort, workspace=_workspace),
    Kernel("jaxkern_moe_combine", reference.combine),
)


class Routing:
    """An assignment is one choice of one token. Arrays have a leading axis of entries."""

    def __init__(self, run: Runner, operands: Arrays, all_experts: int) -> None:
        self.run, ids, experts = run, operands["expert_ids"], operands["experts"]
        count = ids.shape[-1]
        self.is_bad = (experts < -1) | (experts >= all_experts)
        if count < all_experts:
            experts = experts - ids[:, :1, None]
        self.is_own = (experts >= 0) & (experts < count)
        self.experts = jnp.where(self.is_own, experts, -1)
        """Counted from this device's first, or -1."""

        shapes = {"sizes": (len(experts), count)} | dict.fromkeys(
            ("order", "tokens"), (experts.size,)
        )
        wanted = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
        sort = run if count <= _MOST_SORTED_EXPERTS else dispatch.in_plain_jax
        results = sort(_SORT, {"experts": self.experts}, wanted, count)
        self.sizes, self.order, self.tokens = (results[name] for name in shapes)

    def combine(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """From a row for each assignment to their sum for each token."""
        entries, tokens, choices = self.experts.shape
        shape, width = (entries * tokens, choices), rows.shape[-1]
        # In two steps: under `vmap` on Explicit axes, jax 0.10 cannot both join and split.
        rows = jax.lax.collapse(rows, 0, 2).reshape(*shape, width)
        operands = {"rows": aligned(rows), "experts": self.experts.reshape(shape)}
        if weights is not None:
            operands["weights"] = weights.reshape(shape)
        wanted = {"out": jax.ShapeDtypeStruct((shape[0], operands["rows"].shape[-1]), rows.dtype)}
        return self.run(_COMBINE, operands, wanted, None)["out"][:, :width].reshape(
            entries, tokens, width
        )

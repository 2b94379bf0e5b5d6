"""The primitives of `linear` and `mlp`, and where they beat XLA's GEMM and a pointwise kernel."""

import functools
import math
from typing import Any

import jax

from jaxkern._mechanism import primitive
from jaxkern._mechanism.declaration import Body, Exchange, MeshAxes, Operation, Pass
from jaxkern._mechanism.partitioning import explicit_axes
from jaxkern._ops.gemm import kernels, layers, passes
from jaxkern._ops.gemm.reference import dense

# Three waves on an H100. The kernel has one size of tile, and a last wave that is not full would
# cost more than the epilogue saves.
FEWEST_TILES = 396


def pays(x: jax.Array, weights: list[Any], operands: list[Any]) -> bool:
    """For these first `weights`, among all `operands`."""
    if not all(isinstance(y, jax.Array) and y.dtype.itemsize <= 4 for y in operands):
        return False
    sizes = [size for y in operands for size in y.shape]
    if any(map(jax.export.is_symbolic_dim, (*x.shape, *sizes))):
        return False
    columns = sum(weight.shape[-1] for weight in weights)
    return (
        kernels.rivals_xla(x.dtype)
        and not explicit_axes(x)[-1]
        and all(size % kernels.ALIGNMENT == 0 for size in sizes)
        and dense.tiles(math.prod(x.shape[:-1]), columns) >= FEWEST_TILES
    )


_AXES = {"x": "tokens features", "weight": "features outputs", "bias": "outputs"}
_AXES |= dict.fromkeys(("out", "preactivation"), "tokens outputs")
_WEIGHTS = ("weight", "bias")
_FORWARD, _BACKWARD, _PARTIAL_SUMS = (
    passes.bodies(x, _AXES, _WEIGHTS)
    for x in (dense.linear_forward, dense.linear_backward, dense.partial_sums)
)


def _row_parallel(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
    wrap = functools.partial(layers.with_one_bias, bias="bias", mesh_axes=mesh_axes)
    plain, composite = (
        wrap(functools.partial(dense.linear_from_partial_sums, body, mesh_axes=mesh_axes))
        for body in _PARTIAL_SUMS
    )
    return [(plain, composite), (wrap(_BACKWARD[0]), wrap(_BACKWARD[1]))]


LINEAR = primitive.register(
    Operation(
        name="linear",
        forward=Pass("jaxkern_linear_forward", _FORWARD[0], composite=_FORWARD[1]),
        backward=Pass("jaxkern_linear_backward", _BACKWARD[0], composite=_BACKWARD[1]),
        axes=_AXES,
        independent={"tokens", "outputs"},
        exchange=Exchange("features", _row_parallel, {"out", "preactivation"}),
        pools="tokens",
        broadcast=_WEIGHTS,
        results=lambda operands, _: dict.fromkeys(("out", "preactivation"), operands["x"].dtype),
        saved=lambda _, options: ["preactivation"] * (options.layer.activation != "identity"),
        required={"out_grad"},
        uncovered=kernels.uncovered,
        kernels=passes.KERNELS,
        narrowed=dense.narrowed,
    )
)
MLP = {
    is_packed: layers.declare(
        "mlp", (dense.mlp_forward, dense.mlp_backward), is_packed, {"x": "tokens features"}
    )
    for is_packed in (False, True)
}

"""`moe_mlp`: the public function and the declaration of its primitives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkern._mechanism import linearization
from jaxkern._mechanism.declaration import Arrays, Implementation, MeshAxes, Shaped
from jaxkern._mechanism.partitioning import explicit_axes, has_auto_axes, moved_to
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm import (
    KERNELS,
    GemmOptions,
    Weight,
    checked_fp8,
    checked_layers,
    declare_layers,
    in_fp8,
    kept_names,
    uncovered,
    with_leaves,
)
from jaxkern._ops.moe import routing
from jaxkern._ops.moe.reference import moe_mlp as reference

# The first operand's mesh axes win, so split experts stay where they are and the tokens move. It
# also tells each device which experts it has.
_INPUTS = {"expert_ids": "stack", "x": "tokens features"}
_INPUTS |= dict.fromkeys(("experts", "weights"), "tokens choices")


def _uncovered(operands: Shaped, options: Any) -> str | None:
    assignments = jax.ShapeDtypeStruct((operands["experts"].size,), jnp.int32)
    return uncovered({**operands, "experts, flattened,": assignments})


_MOE = {
    is_packed: declare_layers(
        "moe_mlp",
        (reference.forward, reference.backward),
        is_packed,
        _INPUTS,
        stack="stack",
        choices="choices",
        saved=lambda operands, options: () if options.recomputes else kept_names(operands),
        uncovered=_uncovered,
        kernels=(*KERNELS, *routing.KERNELS),
    )
    for is_packed in (False, True)
}


def _checked_routing(x: jax.Array, experts: Any, weights: Any) -> Arrays:
    experts, weights = (
        arguments.saturated_int32("experts", experts),
        arguments.reals("weights", weights),
    )
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"experts must be [..., k] for x of shape [..., D], but got {experts.shape} and "
            f"{x.shape}. Give each token its choices, with experts[..., None] for a single one."
        )
    fix = "Give each choice a weight, as jax.lax.top_k does"
    arguments.require_shape("weights", weights, experts.shape, "that of experts", fix)
    return {"x": x, "experts": experts, "weights": weights}


def _expert_ids(weight: jax.Array, mesh_axes: MeshAxes) -> jax.Array:
    ids = jnp.arange(len(weight), dtype=jnp.int32)
    if mesh_axes:
        ids += jax.lax.axis_index(mesh_axes) * len(weight)
    split = explicit_axes(weight)[0]
    mesh = jax.typeof(weight).sharding.mesh
    return moved_to(ids, NamedSharding(mesh, PartitionSpec(split)) if split else None)


def _may_split_experts(weight: jax.Array) -> bool:
    mesh = jax.typeof(weight).sharding.mesh
    return has_auto_axes(weight) or any(mesh.shape[axis] > 1 for axis in explicit_axes(weight)[0])


def _sharding_like(x: jax.Array, out: jax.Array) -> NamedSharding | None:
    """Along Explicit axes, the result goes back to where the tokens came from."""
    *tokens, features = (axes or None for axes in explicit_axes(x))
    spec = PartitionSpec(*tokens, features if out.shape == x.shape else None)
    return jax.typeof(x).sharding.update(spec=spec) if any(explicit_axes(x)) else None


# Outside `jit`, the experts' numbers could not be placed on a mesh that only the operands name.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _apply(
    given: dict[str, Any],
    is_packed: bool,
    layer: GemmOptions,
    mesh_axes: MeshAxes,
    implementation: Implementation,
) -> jax.Array:
    operation = in_fp8(_MOE[is_packed], given) if layer.fp8 else _MOE[is_packed]
    operation, operands = with_leaves(operation, given, wide_dtype(given["x"]))
    first, devices = operands["weight_in"], jax.lax.axis_size(mesh_axes) if mesh_axes else 1
    operands = operands | {"expert_ids": _expert_ids(first, mesh_axes)}
    recomputes = devices > 1 or _may_split_experts(first)
    options = reference.Options(layer, len(first) * devices, recomputes)
    out = linearization.apply(operation, operands, options, implementation)
    if mesh_axes:
        out = jax.lax.psum(out.astype(wide_dtype(out)), mesh_axes).astype(out.dtype)
    return moved_to(out, _sharding_like(operands["x"], out))


def moe_mlp(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    weight_in: Weight | tuple[Weight, Weight],
    bias_in: ArrayLike | tuple[ArrayLike, ArrayLike] | None,
    weight_out: Weight,
    bias_out: ArrayLike | None = None,
    *,
    activation: str,
    gated: bool = False,
    gate_first: bool = False,
    axis_name: str | tuple[str, ...] | None = None,
    precision: jax.lax.PrecisionLike = None,
    fp8: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """A mixture of experts: the sum over `j` of `weights[..., j] * mlp(x)` by `experts[..., j]`.

    The routing is the caller's, and no token is ever dropped. An expert of -1 means none. Any other
    number outside `[0, E)` gives NaN for that token alone. Only the chosen experts' matrices are
    read, so the same call serves decoding. Every sum has a fixed order.

    The matrices are cast to the dtype of `x`. The kernels take bfloat16, float16 and float32. `D`,
    `W` and `N` cost a padded copy unless they are multiples of 8.

    Any of the matrices may be a `QuantizedWeight`, in any format. It is read as in `ragged_dot`,
    with each choice of a token as a row. Devices gather a quantized `W` if `weight_out` has an
    `order` or a short last group, or 4 bits and no multiple of 32 rows on each device.

    All floating arguments get gradients. The backward pass keeps `x`, the routing and the
    preactivation, and no gathered tokens or experts' outputs.

    Experts that are split over devices stay there: the tokens are gathered, and the results summed.
    Most rows of a device's preactivation are then other devices', so the backward pass finds it
    again, for two ninths more work. It does so on any mesh with Auto axes too, where the split is
    not known in time. For tensor parallelism, split `W`.

    Args:
        x: `[..., D]`.
        experts: `[..., k]`, of any integer dtype. A token may choose an expert twice.
        weights: `[..., k]`, of any floating dtype.
        weight_in: `[E, D, W]`. If `gated`, either a pair `(gate, up)` of those, or `[E, D, 2 * W]`
            with the columns of `up` and then the gate's.
        bias_in: `[E, W]` or `[E, 2 * W]`, and a pair if `weight_in` is one. Or None.
        weight_out: `[E, W, N]`.
        bias_out: `[E, N]`, or None.
        activation: One of `bias_activation`'s or, if `gated`, of `gated_activation`'s.
        gated: Put `gated_activation`, `activation(gate) * up`, between the two layers.
        gate_first: In one matrix, the gate's columns come first. Refused unless `gated`.
        axis_name: Inside `shard_map`, the mesh axes that split `E`. Their devices hold the same
            tokens, `experts` counts over all experts, and each device gets the whole sum. Sharded
            `jit` needs no such argument.
        precision: For float32, as in `jnp.dot`. TF32 on a GPU, unless `"highest"`.
        fp8: Round the operands of every product to e4m3, as `fp8_dot_general` describes.
            Refused beside float64, a `precision`, or a quantized weight of another format.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        ```python
        keys = jax.random.split(jax.random.key(0), 4)
        x, router = jax.random.normal(keys[0], (6, 16)), jax.random.normal(keys[1], (16, 4))
        gate, up = jax.random.normal(keys[2], (2, 4, 16, 32)) / 4
        down = jax.random.normal(keys[3], (4, 32, 16)) / 6

        weights, experts = jax.lax.top_k(jax.nn.softmax(x @ router), 2)
        y = jk.moe_mlp(x, experts, weights, (gate, up), None, down, activation="silu", gated=True)

        each = [(jax.nn.silu(x[0] @ gate[e]) * (x[0] @ up[e])) @ down[e] for e in experts[0]]
        assert jnp.allclose(y[0], weights[0] @ jnp.stack(each), atol=1e-2)
        ```
    """
    implementation, x = arguments.implementation(implementation), arguments.floats("x", x)
    given = weight_in, bias_in, weight_out, bias_out
    layers = checked_layers(x, given, activation, gated, gate_first, precision, fp8, stack="E, ")
    mesh_axes = arguments.manual_axes("axis_name", axis_name)
    operands = _checked_routing(x, experts, weights) | layers.operands(x.dtype)
    checked_fp8(fp8, precision, {"weights": operands["weights"]})
    return _apply(operands, layers.is_packed, layers.options, mesh_axes, implementation)

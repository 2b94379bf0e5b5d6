"""Makes a JAX primitive of a pass: abstract evaluation, batching, JVP and lowering."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxkern import _jax_internals
from jaxkern._mechanism import dispatch, partitioning
from jaxkern._mechanism.declaration import Call, Operation

_primitives: dict[str, Primitive] = {}


def register(operation: Operation) -> Operation:
    """Defines the operation's two primitives."""
    for direction in (operation.forward, operation.backward):
        primitive = _primitives[direction.name] = Primitive(direction.name)
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(_jax_internals.apply_primitive, primitive))
        primitive.def_abstract_eval(_abstract_eval)
        batching.fancy_primitive_batchers[primitive] = _batch
        ad.primitive_jvps[primitive] = _jvp
        mlir.register_lowering(primitive, functools.partial(_lower, on_cuda=False))
        mlir.register_lowering(primitive, functools.partial(_lower, on_cuda=True), platform="cuda")
        _jax_internals.require_devices_during_lowering(primitive)
    return operation


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxkern's custom calls.

    A process that loads the artifact must `import jaxkern` before it runs it.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in _primitives]


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return _primitives[call.direction.name].bind(*operands, call=call)


def trace_reference(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The same results as `bind`, from ordinary JAX operations."""
    reference = functools.partial(dispatch.run_reference, call)
    return partitioning.over_explicit_axes(call, reference, *operands)


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    split = partitioning.explicit_split(call, avals)
    results = []
    for result, shaped in zip(call.results, call.result_shapes(avals), strict=True):
        whole = NamedSharding(avals[0].sharding.mesh, PartitionSpec())
        sharding = split.sharding(result.name) if split else whole
        # Starting from an operand carries over the varying axes, which all operands share.
        results.append(avals[0].update(shaped.shape, shaped.dtype, False, sharding=sharding))
    return results


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    """The mapped axis becomes one more leading batch axis."""
    if all(dim is None for dim in dims):
        return bind(call, *operands), [None] * len(call.results)
    batched = [
        jnp.expand_dims(operand, 0)
        if dim is None and name in call.operation.broadcast
        else batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for name, operand, dim in zip(call.operands, operands, dims, strict=True)
    ]
    return bind(call, *batched), [0] * len(call.results)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Reached only by higher derivatives: `custom_vjp` serves the first."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def reference(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return trace_reference(call, *(moved.get(i, x) for i, x in enumerate(operands)))

    _, result_tangents = jax.jvp(
        reference, ({i: operands[i] for i in moving},), ({i: tangents[i] for i in moving},)
    )
    return bind(call, *operands), result_tangents


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: Call, on_cuda: bool) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    kernel = dispatch.use_kernel(call, avals, _jax_internals.lowering_devices(ctx), on_cuda)
    run = functools.partial(dispatch.run_kernel if kernel else dispatch.run_reference, call)

    # `custom_partitioning` rules out export and the compilation cache, so it is the last resort.
    mesh = avals[0].sharding.mesh
    has_auto_axes = mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if has_auto_axes and _jax_internals.compiler_partitions(ctx) and not dispatch.is_empty(avals):
        over_devices = partitioning.over_auto_axes
    else:
        over_devices = partitioning.over_explicit_axes
    return mlir.lower_fun(functools.partial(over_devices, call, run))(ctx, *values)

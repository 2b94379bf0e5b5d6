"""Makes a JAX primitive of a pass: abstract evaluation, batching, JVP and lowering."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkern import _jax_internals
from jaxkern._mechanism import dispatch, empty_vmap, flattening, partitioning
from jaxkern._mechanism.declaration import Call, Operation

# Each pass has a twin for calls that Auto axes may split. Only the twin needs real devices to be
# lowered, so that every other program can be exported over an abstract mesh.
_primitives: dict[str, Primitive] = {}
_auto_primitives: dict[str, Primitive] = {}

operations: list[Operation] = []
# Nothing lowers to these, but a program that calls a stored one may be exported again.
STORED_CALLS = ("jaxkern_gather_kv",)


def register(operation: Operation) -> Operation:
    """Defines the primitives of the operation's passes, unless another shares them."""
    for direction in operation.passes:
        if direction.name not in _primitives:
            _primitives[direction.name] = _define(direction.name, auto=False)
            _auto_primitives[direction.name] = _define(direction.name, auto=True)
    operations.append(operation)
    return operation


def _define(name: str, auto: bool) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    _jax_internals.define_dead_code_rule(primitive, _drop_unused_results)
    for platform in (None, "cuda"):
        rule = functools.partial(_lower, on_cuda=platform == "cuda", auto=auto)
        mlir.register_lowering(primitive, rule, platform=platform)
    if auto:
        _jax_internals.require_devices_during_lowering(primitive)
    return primitive


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxkern's custom calls.

    Export works on one device, inside `shard_map` and over Explicit mesh axes, and on a machine
    without a GPU. A program that is sharded over Auto axes cannot be exported. Symbolic shapes fall
    back to the reference.

    A process that loads the artifact must `import jaxkern` before it runs it. An artifact keeps
    running under later versions of jaxkern.

    Returns:
        One check for each custom call.

    Example:
        ```python
        export = jax.export.export(
            jax.jit(jk.softmax), platforms=["cuda"], disabled_checks=jk.export_checks()
        )
        exported = export(jax.ShapeDtypeStruct((4, 128), jnp.bfloat16))
        assert exported.platforms == ("cuda",)
        ```
    """
    names = dict.fromkeys(x.name for operation in operations for x in operation.custom_calls)
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in (*names, *STORED_CALLS)]


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    mesh = _mesh([jax.typeof(operand) for operand in operands])
    has_auto_axes = mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    primitives = _auto_primitives if has_auto_axes and not mesh.manual_axes else _primitives
    return primitives[call.direction.name].bind(*operands, call=call)


def trace_reference(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The same results as `bind`, from ordinary JAX operations."""
    run: partitioning.Function = functools.partial(
        partitioning.over_explicit_axes, call, dispatch.run_reference
    )
    if partitioning.explicit_split(call, [jax.typeof(operand) for operand in operands]):
        run = empty_vmap.skipped(run)
    results = run(*operands)
    if call.operation.exchange is None:
        return results
    # What the devices agree on does not vary among them, but all the primitive's results do.
    return list(_jax_internals.match_varying_axes([operands[0], *results])[1:])


def run(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """`bind` or `trace_reference`, as the call's implementation says."""
    return (trace_reference if call.implementation == "xla" else bind)(call, *operands)


def _mesh(avals: Sequence[Any]) -> AbstractMesh:
    """The mesh of the operands, of which constants may have none."""
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    split = partitioning.explicit_split(call, avals)
    whole = NamedSharding(_mesh(avals), PartitionSpec())
    results = []
    for result, shaped in zip(call.results, call.result_shapes(avals), strict=True):
        sharding = split.sharding(result.name) if split else whole
        # Starting from an operand carries over the varying axes, which all operands share.
        results.append(avals[0].update(shaped.shape, shaped.dtype, False, sharding=sharding))
    return results


def batched(
    call: Call, axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[Call, list[jax.Array], int]:
    """The call and operands that take in `vmap`'s axis, and where the results then have it.

    It becomes one more leading batch axis or, where it can, one more part of the pooled axis.
    """
    operation = call.operation
    pooled = (operation.flat or operation).pools
    mapped = {name for name, dim in call.named(dims).items() if dim is not None}
    pools = (
        pooled and call.direction is operation.forward and mapped.isdisjoint(operation.broadcast)
    )
    place = operands[0].ndim - (dims[0] is not None) - len(operation.named_axes(call.operands[0]))
    place = place if pools else 0

    def moved(name: str, operand: jax.Array, dim: int | None) -> jax.Array:
        if dim is None and name in operation.broadcast:
            return operand if pools else jnp.expand_dims(operand, 0)
        in_front = batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        return jnp.moveaxis(in_front, 0, place)

    arrays = [moved(*x) for x in zip(call.operands, operands, dims, strict=True)]
    if pooled and pools:
        call = dataclasses.replace(call, operation=flattening.with_one_more(operation, pooled))
    return call, arrays, place


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return bind(call, *operands), [None] * len(call.results)
    call, arrays, dim = batched(call, axis, operands, dims)
    return bind(call, *arrays), [dim] * len(call.results)


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Serves higher derivatives, and the first too where there is no backward pass."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def reference(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return trace_reference(call, *(moved.get(i, x) for i, x in enumerate(operands)))

    _, result_tangents = jax.jvp(
        reference, ({i: operands[i] for i in moving},), ({i: tangents[i] for i in moving},)
    )
    return bind(call, *operands), result_tangents


def _drop_unused_results(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    kept = [
        i
        for i, result in enumerate(call.results)
        if used[i] or result.name in call.operation.required
    ]
    return [True] * len(equation.invars), equation.replace(
        outvars=[equation.outvars[i] for i in kept],
        params={"call": dataclasses.replace(call, results=tuple(call.results[i] for i in kept))},
    )


def _lower(
    ctx: mlir.LoweringRuleContext, *values: Any, call: Call, on_cuda: bool, auto: bool
) -> Any:
    kernel = dispatch.use_kernel(call, ctx, on_cuda)
    run = dispatch.run_kernel if kernel else dispatch.run_reference

    # `custom_partitioning` rules out export and the compilation cache, so it is the last resort.
    if auto and _jax_internals.compiler_partitions(ctx) and not dispatch.is_empty(ctx.avals_in):
        over_devices = partitioning.over_auto_axes
    else:
        over_devices = partitioning.over_explicit_axes
    return mlir.lower_fun(functools.partial(over_devices, call, run))(ctx, *values)

"""Every use of JAX's private or unstable interface, so that a release can break only this file."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Primitive
from jax.interpreters import mlir, partial_eval
from jax.sharding import Mesh, PartitionSpec

from jaxkern._jax_version import NEWEST_TESTED

try:
    from jax._src.core import (
        NamedAxisEffect,
        add_explicit_mesh_axis_names,
        auto_insert_reshard,
        get_axis_env,
        trace_ctx,
    )
    from jax._src.dispatch import prim_requires_devices_during_lowering
    from jax._src.interpreters.partial_eval import DynamicJaxprTrace
    from jax._src.lax.lax import canonicalize_precision as canonicalize_precision
    from jax._src.sharding_impls import UnspecifiedValue, parse_flatten_op_sharding
    from jax._src.source_info_util import current_name_stack, user_context
    from jax._src.xla_bridge import register_plugin_callbacks
except ImportError as error:
    raise ImportError(
        f"This jaxkern does not work with jax {jax.__version__} ({error}). Upgrade jaxkern, or go "
        f'back to the newest jax that it was tested with: pip install "jax=={NEWEST_TESTED}"'
    ) from None


def after_plugins_load(callback: Callable[[], object]) -> None:
    """Calls back once for each of JAX's plugins: now, or when they load, before any back end."""
    register_plugin_callbacks(lambda c_api: callback())


def match_varying_axes(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Inside `shard_map`, casts each array to vary over every mesh axis that any of them does."""
    return auto_insert_reshard(*arrays)


def vmapped_mesh_axes() -> frozenset[str]:
    """The Explicit mesh axes that split the axis of an enclosing `vmap`."""
    return frozenset(get_axis_env().explicit_mesh_axis_names)


def under_current_vmaps(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For a rule that JAX traces later, when it has forgotten the `vmapped_mesh_axes`."""
    axes = tuple(vmapped_mesh_axes())

    def restored(*arguments: Any) -> Any:
        with add_explicit_mesh_axis_names(axes):
            return rule(*arguments)

    return restored


def require_devices_during_lowering(primitive: Primitive) -> None:
    """Lets the primitive's lowering use `custom_partitioning`."""
    prim_requires_devices_during_lowering.add(primitive)


def define_dead_code_rule(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """Sets a rule from the used results and the equation to the used operands and a new one."""
    # Newer releases pass one more argument between the two.
    partial_eval.dce_rules[primitive] = lambda *arguments: rule(arguments[0], arguments[-1])


def is_staging() -> bool:
    """Whether a primitive would now go straight into a jaxpr, with no transformation between."""
    return isinstance(trace_ctx.trace, DynamicJaxprTrace)


def has_side_effects(jaxpr: Any) -> bool:
    return not all(isinstance(effect, NamedAxisEffect) for effect in jaxpr.effects)


def without_dead_code(jaxpr: Any, used: Sequence[bool]) -> tuple[Any, list[bool]]:
    """The jaxpr of the results that are used, and which operands that still takes."""
    return partial_eval.dce_jaxpr(jaxpr, used)


def rebind(equation: Any, *operands: Any) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(jaxpr: Any, operands: Sequence[Any], run: Callable[..., Any] = rebind) -> list[Any]:
    """`run` gives an equation's results from its operands. The jaxpr's constants come first."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        source = equation.source_info
        names = current_name_stack() + source.name_stack
        with user_context(source.traceback, name_stack=names), equation.ctx.manager:
            results = run(equation, *read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def callee(equation: Any) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr and constants of an equation that, once nothing transforms it, only calls those."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        is_plain = all(isinstance(x, UnspecifiedValue) for x in shardings)
        return (params["jaxpr"].jaxpr, params["jaxpr"].consts) if is_plain else None
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return params["call_jaxpr"].jaxpr, params["call_jaxpr"].consts
    return (params["jaxpr"], ()) if name == "remat2" and not params["differentiated"] else None


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def lowering_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """The devices that a program is lowered for, or none for an export.

    `shard_map` hides them, so inside it these are all of the back end's, or of the topology's.
    """
    context = ctx.module_context
    if devices := getattr(context.axis_context, "device_assignment", None):
        return devices
    return context.backend.devices() if context.backend else ()


def is_first_in_program(ctx: mlir.LoweringRuleContext, event: Hashable) -> bool:
    """Notes the event, and says whether it is new to the program that is being lowered."""
    # This cache is shared by all nested contexts of one program, and ends with it.
    seen = ctx.module_context.cached_primitive_lowerings.setdefault(__name__, set())
    is_first = event not in seen
    seen.add(event)
    return is_first


def compiler_partitions(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether this is a program for several devices, outside any `shard_map`."""
    context = ctx.module_context.axis_context
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def ordered_devices(sharding: jax.sharding.Sharding) -> Sequence[Any]:
    """A sharding's devices, in the order in which the compiler numbers them."""
    return sharding._device_assignment


def spec_on_mesh(sharding: jax.sharding.Sharding, ndim: int, mesh: Mesh) -> PartitionSpec | None:
    """One of the compiler's shardings in terms of the mesh's axes, if they can express it."""
    tiling = sharding._to_xla_hlo_sharding(ndim)
    try:
        return parse_flatten_op_sharding(tiling, mesh)[0]
    except (AssertionError, NotImplementedError, StopIteration, ValueError):
        return None

"""`chain`: the public function, and the primitive that keeps a function whole until lowering."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern import _jax_internals
from jaxkern._ops.chain import schedule, steps
from jaxkern._ops.gemm import on_hopper

_Arguments = ParamSpec("_Arguments")
_Results = TypeVar("_Results")


def _unchained(*operands: jax.Array, jaxpr: Any) -> list[jax.Array]:
    return _jax_internals.evaluate(jaxpr, operands)


class _Chain(Primitive):
    """A transformation sees the function's own operations, so this needs none of their rules."""

    multiple_results = True

    def bind(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return (super().bind if _jax_internals.is_staging() else _unchained)(*operands, **params)


def _drop_unused_results(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(equation.invars), None
    jaxpr, needed = _jax_internals.without_dead_code(equation.params["jaxpr"], used)
    return needed, equation.replace(
        invars=[x for x, keep in zip(equation.invars, needed, strict=True) if keep],
        outvars=[x for x, keep in zip(equation.outvars, used, strict=True) if keep],
        params={"jaxpr": jaxpr},
        effects=jaxpr.effects,
    )


def _can_join(ctx: mlir.LoweringRuleContext) -> bool:
    """An export may run on another GPU, and the compiler cannot split a chain among devices."""
    avals: Any = ctx.avals_in
    meshes = {x.sharding.mesh for x in avals}
    is_split = _jax_internals.compiler_partitions(ctx) or any(
        size > 1 and axis not in x.manual_axes for x in meshes for axis, size in x.shape.items()
    )
    gpus = [x for x in _jax_internals.lowering_devices(ctx) if x.platform == "gpu"]
    is_hopper = on_hopper() and all(gpu.compute_capability == "9.0" for gpu in gpus)
    return is_hopper and not is_split and not _jax_internals.is_export(ctx)


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *values: Any, jaxpr: Any) -> Any:
    def joined(*operands: jax.Array) -> list[jax.Array]:
        flat = jax.make_jaxpr(functools.partial(steps.flatten, ctx, jaxpr))(*operands)
        equations = schedule.joined(steps.find(flat.jaxpr))
        return _jax_internals.evaluate(
            flat.jaxpr.replace(eqns=equations), [*flat.consts, *operands]
        )

    run = joined if _can_join(ctx) else functools.partial(_unchained, jaxpr=jaxpr)
    return mlir.lower_fun(run)(ctx, *values)


_chain = _Chain("jaxkern_chain")
_chain.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([x.aval for x in jaxpr.outvars], jaxpr.effects)
)
_jax_internals.define_dead_code_rule(_chain, _drop_unused_results)
mlir.register_lowering(_chain, mlir.lower_fun(_unchained))
mlir.register_lowering(_chain, _lower_for_cuda, platform="cuda")


def chain(function: Callable[_Arguments, _Results]) -> Callable[_Arguments, _Results]:
    """`function`, with the short kernels of a decode step overlapped. Wrap the loop over layers.

    For a few tokens, the GPU spends much of a layer's time between kernels, with its memory idle.
    Under `jit` on Hopper, kernels that follow each other in `function` become one custom call, in
    which each starts before the last has ended. A GEMM loads its first weights meanwhile.

    The kernels are those of the norms, `cached_attention`, `decode_attention`, `linear`, `mlp` and
    `quantized_matmul`. A 16-bit product of up to 64 tokens with a weight that `function` is given
    joins them too, even one with `implementation="xla"`, and so may round differently. Any other
    operation on a kernel's result, except a reshape, ends a chain, and the next kernel starts
    another. So add the residual with `add_rms_norm` or `add_layer_norm`. Inside `scan`, wrap the
    body.

    `function` runs as it is outside `jit`, under `vmap` or a derivative, in an export, on other
    GPUs and on the CPU, if it has side effects, and if it runs none of those kernels, as under
    `default_implementation("xla")`. On several devices, call it inside `shard_map`.

    Args:
        function: Takes any arguments, and returns a pytree of arrays. As for `jax.jit`, it may not
            change outer state, such as a Flax module's cache: return the new values.

    Returns:
        A function of the same arguments.

    Example:
        ```python
        def layers(update, stream, weights):
            for scale, weight_in, weight_out in weights:
                x, stream = jk.add_rms_norm(update, stream, scale)
                update = jk.mlp(x, weight_in, None, weight_out, activation="silu", gated=True)
            return update + stream


        x, weights = jnp.ones((1, 64)), [(jnp.ones(64), jnp.eye(64, 128), jnp.eye(64))] * 2
        step = jax.jit(jk.inference.chain(layers))
        assert jnp.allclose(step(x, x, weights), layers(x, x, weights))
        ```
    """
    if not callable(function):
        raise TypeError(
            f"chain takes a function, but got {type(function).__name__}. Pass the function itself "
            "and call the result: chain(function)(*arguments)."
        )

    @functools.wraps(function)
    def chained(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Results:
        if not _jax_internals.is_staging():
            return function(*args, **kwargs)
        # The arguments are closed over, so that any may be static. The arrays become constants.
        closed, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        run = functools.partial(_unchained, jaxpr=closed.jaxpr)
        if not _jax_internals.has_side_effects(closed):
            run = functools.partial(_chain.bind, jaxpr=jax.make_jaxpr(run)(*closed.consts).jaxpr)
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*closed.consts))

    return chained

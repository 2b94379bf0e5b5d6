"""Finds the operations of a jaxpr that can be steps of a chain."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, Var
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jaxkern import _jax_internals
from jaxkern._mechanism import dispatch, flattening
from jaxkern._mechanism.declaration import Arrays, Attributes, Call, Pass, Shaped
from jaxkern._mechanism.dispatch import CustomCall

SMALL_MATMUL = "jaxkern_small_matmul"
# What each kernel reads only once the last has ended. Nothing else may come from the same chain.
LATE_OPERANDS = {
    "jaxkern_norm_forward": ("x", "residual"),
    "jaxkern_quantized_matmul": ("x",),
    SMALL_MATMUL: ("x",),
    "jaxkern_rope_append_kv": ("qkv",),
    "jaxkern_decode_attention": ("query", "key_cache", "value_cache"),
}
# These can be a small matmul's epilogue, if its result is the operand named.
_EPILOGUES = {
    "jaxkern_bias_activation_forward": "x",
    "jaxkern_gated_activation_forward": "packed",
}
_MOST_TOKENS = 64
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "pvary", "name", "stop_gradient")

# Stands for `run`, one or more custom calls, in a jaxpr that is being rearranged.
opaque = Primitive("jaxkern_opaque")
opaque.multiple_results = True
opaque.def_abstract_eval(lambda *_, run, avals: avals)
mlir.register_lowering(opaque, mlir.lower_fun(lambda *operands, run, avals: run(*operands)))


@dataclasses.dataclass(frozen=True)
class Step:
    call: CustomCall
    operands: Sequence[Any]
    results: Sequence[Any]
    """Without the workspace."""
    equations: Sequence[Any]
    """The same outside a chain."""


def flatten(ctx: mlir.LoweringRuleContext, jaxpr: Any, *operands: jax.Array) -> list[jax.Array]:
    """Evaluates a jaxpr with its calls inlined, and each kernel that can be a step `opaque`."""

    def run(equation: Any, *arrays: jax.Array) -> Sequence[jax.Array]:
        if equation.primitive.name == "jaxkern_reverse_only":
            return arrays
        if callee := _jax_internals.callee(equation):
            return flatten(ctx, callee[0], *callee[1], *arrays)
        call, avals = equation.params.get("call"), [x.aval for x in equation.invars]
        if (
            isinstance(call, Call)
            and call.direction.name in LATE_OPERANDS | _EPILOGUES
            and call.direction.composite is None
            and dispatch.use_kernel(call, ctx.replace(avals_in=avals), on_cuda=True)
        ):
            run_kernel = functools.partial(dispatch.run_through, _launch)
            results = flattening.on_flat_arrays(run_kernel)(call, *arrays)
            return _jax_internals.match_varying_axes([arrays[0], *results])[1:]
        return _jax_internals.rebind(equation, *arrays)

    return _jax_internals.evaluate(jaxpr, operands, run)


def _launch(target: Pass, attributes: Attributes, operands: Arrays, wanted: Shaped) -> Arrays:
    call = dispatch.custom_call(target, attributes, operands, wanted)
    like = jax.typeof(next(iter(operands.values())))
    whole = like.sharding.update(spec=PartitionSpec())
    avals = [like.update(x.shape, x.dtype, False, sharding=whole) for x in call.results.values()]
    results = opaque.bind(*operands.values(), run=call, avals=tuple(avals))
    return dict(zip(call.results, results, strict=True))


def is_reshape(equation: Any) -> bool:
    """Whether the result has the operand's bytes, in the same order."""
    name, params = equation.primitive.name, equation.params
    order = params.get("broadcast_dimensions", ())
    return (
        name in _RESHAPES
        and len(equation.invars) == 1
        and equation.invars[0].aval.size == equation.outvars[0].aval.size
        and (name != "reshape" or params["dimensions"] is None)
        and list(order) == sorted(order)
    )


def variables(atoms: Sequence[Any]) -> list[Var]:
    """Without the literals."""
    return [x for x in atoms if isinstance(x, Var)]


def find(jaxpr: Any) -> list[Any]:
    """The equations of a flattened jaxpr, with a `Step` in the place of all that can be one."""
    # With no kernel, the caller has asked for the reference, or the machine can run nothing else.
    if not any(equation.primitive is opaque for equation in jaxpr.eqns):
        return list(jaxpr.eqns)
    uses = collections.Counter(
        variables([*(x for equation in jaxpr.eqns for x in equation.invars), *jaxpr.outvars])
    )
    given = {*jaxpr.constvars, *jaxpr.invars}
    found: dict[int, Any] = {}
    # For a value that is a small matmul's result and has one use: the places of what made it.
    makers: dict[Var, list[int]] = {}
    for place, equation in enumerate(jaxpr.eqns):
        first, call = variables(equation.invars[:1]), equation.params.get("run")
        before = makers.get(first[0], []) if first else []
        found[place], made_by = equation, []
        # Still the given bytes, as where `shard_map` makes a shared weight vary.
        if first and first[0] in given and is_reshape(equation):
            given.add(equation.outvars[0])
        if product := _small_matmul(equation, given):
            found[place], made_by = product, [place]
        elif before and is_reshape(equation):
            made_by = [*before, place]
        elif equation.primitive is opaque and call.target in LATE_OPERANDS:
            results = equation.outvars[: len(call.results) - ("workspace" in call.results)]
            found[place] = Step(call, equation.invars, results, [equation])
        elif before and (fused := _with_epilogue(found[before[0]], equation)):
            equations = [jaxpr.eqns[i] for i in (*before, place)]
            found[place] = dataclasses.replace(fused, equations=equations)
            for absorbed in before:
                del found[absorbed]
        if made_by and uses[equation.outvars[0]] == 1:
            makers[equation.outvars[0]] = made_by
    return list(found.values())


def _small_matmul(equation: Any, given: set[Var]) -> Step | None:
    """A weight that the function computes stays with XLA, which may not have to write it out."""
    if equation.primitive.name != "dot_general":
        return None
    x, weight, out = (atom.aval for atom in (*equation.invars, *equation.outvars))
    (x_axes, weight_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    if (tuple(x_axes), tuple(weight_axes), weight.ndim) != ((x.ndim - 1,), (0,), 2) or batch_axes:
        return None
    tokens, (rows, columns) = math.prod(x.shape[:-1]), weight.shape
    fits = (
        equation.invars[1] in given
        and x.dtype == weight.dtype
        and x.dtype.name in ("bfloat16", "float16")
        and out.dtype.name in (x.dtype.name, "float32")
        and isinstance(equation.params["precision"], tuple | None)  # And not an algorithm.
        and 0 < tokens <= _MOST_TOKENS
        and rows % 8 == columns % 16 == 0
        # A narrower weight would go to too few blocks.
        and 0 < rows <= 8 * columns < 2**30
    )
    if not fits:
        return None
    operands = {"x": jax.ShapeDtypeStruct((tokens, rows), x.dtype), "values": weight}
    call = CustomCall(SMALL_MATMUL, operands, {"out": out})
    return Step(call, equation.invars, equation.outvars, [equation])


def _with_epilogue(product: Step, equation: Any) -> Step | None:
    """The product and an activation of its result as one step, if their columns are the same."""
    call = equation.params["run"] if equation.primitive is opaque else None
    if call is None or (name := _EPILOGUES.get(call.target)) not in call.operands:
        return None
    is_gated, columns = name == "packed", product.call.operands["values"].shape[1]
    row = (2, columns // 2) if is_gated else (columns,)
    bias = {"bias": call.operands["bias"]} if "bias" in call.operands else {}
    fits = (
        all(x.shape[-len(row) :] == row for x in (call.operands[name], *bias.values()))
        and all(x.size == columns for x in bias.values())
        and (not is_gated or columns % 32 == 0)
    )
    if not fits:
        return None
    fused = CustomCall(
        SMALL_MATMUL,
        {**product.call.operands, **bias},
        {"out": call.results["out"]},
        options={**call.options, "gated": is_gated},
    )
    return Step(fused, [*product.operands, *equation.invars[1:]], equation.outvars, [])

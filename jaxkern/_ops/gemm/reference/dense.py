"""Both passes of `linear` and `mlp`. A GEMM is XLA's unless a kernel does more, or is faster."""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism import dispatch
from jaxkern._mechanism.declaration import GRAD, Arrays, Body, Runner
from jaxkern._numerics import wide_dtype
from jaxkern._ops.gemm.block_scaled import BY_COLUMNS, gemms_for
from jaxkern._ops.gemm.kernels import Gemms
from jaxkern._ops.gemm.quantized_stack import QuantizedStack
from jaxkern._ops.gemm.reference import kernels
from jaxkern._ops.gemm.reference.kernels import Parts, named, parts_of

# The output that one block of the Hopper kernel has at a time.
_TILE_ROWS, _TILE_COLUMNS = 128, 256


@dataclasses.dataclass(frozen=True)
class Options:
    layer: kernels.Options
    fewest_tiles: int
    """With fewer on a device, XLA's GEMM is faster."""
    keeps: bool = True
    """Whether the preactivation is wanted."""

    @property
    def fp8(self) -> bool:
        return self.layer.fp8


def narrowed(options: Any, wanted: Collection[str]) -> Any:
    return dataclasses.replace(options, keeps=any(x.startswith("preactivation") for x in wanted))


def _as_in_forward(operands: Arrays, options: Options) -> Options:
    return dataclasses.replace(options, keeps="preactivation" in operands)


def tiles(rows: int, columns: int) -> int:
    return -(-rows // _TILE_ROWS) * -(-columns // _TILE_COLUMNS)


def _gemms(run: Runner, x: jax.Array, options: Options, pays: bool = True) -> Gemms:
    sizes = jnp.full((x.shape[0], 1), x.shape[1], jnp.int32)
    run = run if pays or options.fp8 else dispatch.in_plain_jax
    return gemms_for(run, options.layer, sizes, is_dense=True, trains=options.keeps)


def _fills_gpu(run: Runner, x: jax.Array, columns: int, options: Options) -> bool:
    return (
        run is dispatch.on_gpu and x.shape[0] * tiles(x.shape[1], columns) >= options.fewest_tiles
    )


def _stacks(operands: Arrays, name: str) -> Any:
    """With an axis for the one group."""
    return tuple(
        x if isinstance(x, QuantizedStack) else x[:, None] for x in parts_of(operands, name)
    )


def _activation(run: Runner, operands: Arrays, options: Options, suffix: str) -> tuple[Any, Arrays]:
    x, weights = operands["x"], _stacks(operands, "weight" + suffix)
    pays = _fills_gpu(run, x, sum(weight.shape[-1] for weight in weights), options)
    out, preactivation = _gemms(run, x, options, pays).activation(
        x, weights, _stacks(operands, "bias" + suffix), options.keeps
    )
    return out, named("preactivation", preactivation)


def _dot(spec: str, left: jax.Array, right: jax.Array, options: Options) -> jax.Array:
    return jnp.einsum(spec, left, right, precision=options.layer.precision)


def _weight_grads(gemms: Gemms, name: str, x: jax.Array, grads: Parts, options: Options) -> Arrays:
    if options.fp8:
        x = gemms.operand(x, ways=[BY_COLUMNS])
        weights = [gemms.weight_grad(x, y)[:, 0] for y in grads]
    else:
        weights = [_dot("etd,etf->edf", x, y, options) for y in grads]
    return {part + GRAD: x for part, x in named(name, weights).items()}


def _bias_grads(operands: Arrays, name: str, grads: Iterable[jax.Array]) -> Arrays:
    sums = (y.sum(1, dtype=wide_dtype(y)) for y in grads) if name in operands else ()
    return {part + GRAD: x for part, x in named(name, sums).items()}


def _input_grad(run: Runner, operands: Arrays, name: str, grads: Parts, options: Options) -> Any:
    """The kernel sums a pair's products in its accumulators, which saves XLA's pass over both."""
    x = operands["x"]
    if options.fp8 or (len(grads) == 2 and _fills_gpu(run, x, x.shape[-1], options)):
        return _gemms(run, x, options).matmul(grads, _stacks(operands, name), transposed=True)
    pairs = zip(grads, parts_of(operands, name), strict=True)
    return functools.reduce(jnp.add, (_dot("etf,edf->etd", *pair, options) for pair in pairs))


def _fp8_layer(
    run: Runner, operands: Arrays, x: Any, options: Options, suffix: str = "", dtype: Any = None
) -> jax.Array:
    weights, biases = _stacks(operands, "weight" + suffix), _stacks(operands, "bias" + suffix)
    return _gemms(run, x, options).matmul((x,), weights, biases[0] if biases else None, dtype)


def _last_layer(run: Runner, operands: Arrays, hidden: jax.Array, options: Options) -> jax.Array:
    if options.fp8:
        return _fp8_layer(run, operands, hidden, options, "_out")
    biases = _stacks(operands, "bias_out")
    out = _dot("etf,efn->etn", hidden, operands["weight_out"], options)
    return out.astype(wide_dtype(out)) + biases[0] if biases else out


def linear_forward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    if options.fp8:
        return _activated(_fp8_layer(run, operands, operands["x"], options), options)
    out, kept = _activation(run, operands, options, "")
    return {"out": out} | kept


def _activated(preactivation: jax.Array, options: Options) -> Arrays:
    out = kernels.activate((preactivation.astype(wide_dtype(preactivation)),), options.layer)
    return {"out": out, "preactivation": preactivation}


def partial_sums(run: Runner, operands: Arrays, options: Options) -> Arrays:
    """One device's term of the preactivation, in float32 or wider."""
    x, wide = operands["x"], wide_dtype(operands["x"])
    if options.fp8:
        return {"out": _fp8_layer(run, operands, x, options, dtype=wide)}
    biases = _stacks(operands, "bias")
    out = jnp.matmul(
        x, operands["weight"], precision=options.layer.precision, preferred_element_type=wide
    )
    return {"out": out + biases[0] if biases else out}


def linear_from_partial_sums(
    own_sums: Body, operands: Arrays, options: Options, mesh_axes: Any
) -> Arrays:
    """Where devices split K, the activation must wait for the all-reduce."""
    total = jax.lax.psum(own_sums(operands, options)["out"], mesh_axes)
    return _activated(total.astype(operands["x"].dtype), options)


def linear_backward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    x, grad, options = operands["x"], operands["out_grad"], _as_in_forward(operands, options)
    if "preactivation" in operands:
        activate = functools.partial(kernels.activate, options=options.layer)
        _, pull_back = jax.vjp(activate, (operands["preactivation"].astype(wide_dtype(grad)),))
        grad = pull_back(grad.astype(wide_dtype(grad)))[0][0].astype(grad.dtype)
    gemms = _gemms(run, x, options)
    shared = (gemms.operand(grad),)
    return (
        {"x_grad": _input_grad(run, operands, "weight", shared, options)}
        | _weight_grads(gemms, "weight", x, shared, options)
        | _bias_grads(operands, "bias", [grad])
    )


def mlp_forward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    hidden, kept = _activation(run, operands, options, "_in")
    return {"out": _last_layer(run, operands, hidden, options)} | kept


def mlp_backward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    x, preactivation = operands["x"], parts_of(operands, "preactivation")
    options = _as_in_forward(operands, options)
    columns = sum(part.shape[-1] for part in preactivation)
    gemms = _gemms(run, x, options, _fills_gpu(run, x, columns, options))
    out_grad, (weight,) = gemms.operand(operands["out_grad"]), _stacks(operands, "weight_out")
    grads, hidden, _ = gemms.activation_grad(
        out_grad, weight, preactivation, keeps_floats="bias_in" in operands
    )
    return (
        {"x_grad": _input_grad(run, operands, "weight_in", grads, options)}
        | _weight_grads(gemms, "weight_in", x, grads, options)
        | _weight_grads(gemms, "weight_out", hidden, (out_grad,), options)
        | _bias_grads(operands, "bias_in", map(gemms.floats, grads))
        | _bias_grads(operands, "bias_out", [operands["out_grad"]])
    )

"""Both passes of `linear` and `mlp`. A GEMM with nothing to fuse is XLA's, except in fp8."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism import dispatch
from jaxkern._mechanism.declaration import GRAD, Arrays, Runner
from jaxkern._numerics import wide_dtype
from jaxkern._ops.gemm.kernels import Gemms
from jaxkern._ops.gemm.reference import e4m3, kernels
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


def narrowed(options: Any, wanted: Collection[str]) -> Any:
    return dataclasses.replace(options, keeps=any(x.startswith("preactivation") for x in wanted))


def tiles(rows: int, columns: int) -> int:
    return -(-rows // _TILE_ROWS) * -(-columns // _TILE_COLUMNS)


def _gemms(run: Runner, x: jax.Array, weights: Parts, options: Options) -> Gemms:
    if run is dispatch.on_gpu:
        count = len(x) * tiles(x.shape[1], sum(weight.shape[-1] for weight in weights))
        run = run if count >= options.fewest_tiles else dispatch.in_plain_jax
    return Gemms.dense(run, options.layer, x)


def _activation(
    run: Runner, operands: Arrays, options: Options, suffix: str
) -> tuple[jax.Array, Arrays]:
    weights, biases = (
        tuple(x[:, None] for x in parts_of(operands, name + suffix)) for name in ("weight", "bias")
    )
    gemms = _gemms(run, operands["x"], weights, options)
    out, preactivation = gemms.activation(operands["x"], weights, biases, options.keeps)
    return out, named("preactivation", preactivation)


def _dot(spec: str, left: jax.Array, right: jax.Array, options: Options) -> jax.Array:
    return jnp.einsum(spec, left, right, precision=options.layer.precision)


def _weight_grad(run: Runner, x: jax.Array, grad: jax.Array, options: Options) -> jax.Array:
    if options.layer.fp8:
        return Gemms.dense(run, options.layer, x).weight_grad(x, grad)[:, 0]
    return _dot("etd,etf->edf", x, grad, options)


def _layer_grads(
    run: Runner, operands: Arrays, x: jax.Array, grads: Parts, options: Options, suffix: str
) -> Arrays:
    """Those of a layer's weights and biases, from its input and its preactivation's."""
    results = named("weight" + suffix, [_weight_grad(run, x, y, options) for y in grads])
    if "bias" + suffix in operands:
        results |= named("bias" + suffix, [y.sum(1, dtype=wide_dtype(y)) for y in grads])
    return {name + GRAD: x for name, x in results.items()}


def _input_grad(run: Runner, grads: Parts, weights: Parts, options: Options) -> jax.Array:
    if options.layer.fp8:
        stacks = tuple(weight[:, None] for weight in weights)
        return Gemms.dense(run, options.layer, grads[0]).matmul(grads, stacks, transposed=True)
    pairs = zip(grads, weights, strict=True)
    return functools.reduce(jnp.add, (_dot("etf,edf->etd", *pair, options) for pair in pairs))


def _last_layer(run: Runner, operands: Arrays, hidden: jax.Array, options: Options) -> jax.Array:
    weight, bias = operands["weight_out"], operands.get("bias_out")
    if options.layer.fp8:
        gemms = Gemms.dense(run, options.layer, hidden)
        return gemms.matmul((hidden,), (weight[:, None],), None if bias is None else bias[:, None])
    out = _dot("etf,efn->etn", hidden, weight, options)
    return out if bias is None else out.astype(wide_dtype(out)) + bias[:, None]


def linear_forward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    out, kept = _activation(run, operands, options, "")
    return {"out": out} | kept


def linear_from_partial_sums(operands: Arrays, options: Options, mesh_axes: Any) -> Arrays:
    """Where devices split K, the activation must wait for the all-reduce."""
    x, wide = operands["x"], wide_dtype(*operands.values())
    lhs = e4m3.in_runs(x, -1) if options.layer.fp8 else x
    own = jnp.matmul(
        lhs, operands["weight"], precision=options.layer.precision, preferred_element_type=wide
    )
    own += operands["bias"][..., None, :] if "bias" in operands else 0
    preactivation = jax.lax.psum(own, mesh_axes).astype(x.dtype)
    out = kernels.activate((preactivation.astype(wide),), options.layer)
    return {"out": out, "preactivation": preactivation}


def linear_backward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    grad = operands["out_grad"]
    if "preactivation" in operands:
        activate = functools.partial(kernels.activate, options=options.layer)
        _, pull_back = jax.vjp(activate, (operands["preactivation"].astype(wide_dtype(grad)),))
        grad = pull_back(grad.astype(wide_dtype(grad)))[0][0].astype(grad.dtype)
    x_grad = _input_grad(run, (grad,), (operands["weight"],), options)
    return {"x_grad": x_grad} | _layer_grads(run, operands, operands["x"], (grad,), options, "")


def mlp_forward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    hidden, kept = _activation(run, operands, options, "_in")
    return {"out": _last_layer(run, operands, hidden, options)} | kept


def mlp_backward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    out_grad, weights = operands["out_grad"], parts_of(operands, "weight_in")
    grads, hidden, _ = _gemms(run, out_grad, weights, options).activation_grad(
        out_grad, operands["weight_out"][:, None], parts_of(operands, "preactivation")
    )
    return (
        {"x_grad": _input_grad(run, grads, weights, options)}
        | _layer_grads(run, operands, operands["x"], grads, options, "_in")
        | _layer_grads(run, operands, hidden, (out_grad,), options, "_out")
    )

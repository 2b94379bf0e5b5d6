"""The grouped GEMM's custom calls in plain JAX. `cc/gemm/handlers.cc` describes their buffers."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, padded, wide_dtype
from jaxkern._ops.common.matmul import einsum
from jaxkern._ops.gemm.reference import e4m3, groups
from jaxkern._ops.pointwise import GATES

# The columns that have one partial sum, or one maximum, in an epilogue's results.
SEGMENT = 128

# One array, or the gate's and up's.
Parts = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Options:
    precision: Any
    activation: str = "identity"
    gated: bool = False
    gate_first: bool = False
    transposed: bool = False
    clears_rest: bool = False
    """Whether rows past the last group must be zero. Here they always are."""
    fp8: bool = False
    """Whether activations and cotangents are rounded to e4m3. A weight arrives rounded."""


def parts_of(arrays: Arrays, name: str) -> Parts:
    return tuple(arrays[x] for x in (name, f"{name}_up") if x in arrays)


def named(name: str, parts: Any) -> dict[str, Any]:
    return dict(zip((name, f"{name}_up"), parts, strict=False))


def take(x: jax.Array, rows: jax.Array | None) -> jax.Array:
    """Widens first, so that the gradient of a row that is taken twice is summed wide."""
    return x if rows is None or not x.shape[0] else x.astype(wide_dtype(x))[rows]


def put(x: jax.Array, rows: jax.Array | None) -> jax.Array:
    return x if rows is None or not x.shape[0] else jnp.zeros_like(x).at[rows].add(x)


def _by_entry(x: jax.Array, entries: int) -> jax.Array:
    return x.reshape(entries, x.shape[0] // max(entries, 1), *x.shape[1:])


def product(operands: Arrays, options: Options, lhs: jax.Array, part: str = "") -> jax.Array:
    """Wide, and with the bias. `part` ends the names of that and of `rhs`."""
    lhs = e4m3.in_runs(lhs, -1) if options.fp8 else lhs
    lhs, rhs = take(lhs, operands.get("lhs_rows")), operands["rhs" + part]
    rhs, bias = rhs.mT if options.transposed else rhs, operands.get("bias" + part)
    if "group_sizes" not in operands:
        out = jnp.dot(lhs, rhs[0], precision=options.precision).astype(wide_dtype(lhs))
        return out if bias is None else out + bias

    sizes = operands["group_sizes"]
    entries, count = sizes.shape
    axis = None if len(rhs) == count else 0
    if axis == 0:
        rhs, bias = jax.tree.map(lambda x: x.reshape(entries, count, *x.shape[1:]), (rhs, bias))
    each = functools.partial(groups.multiply, precision=options.precision)
    out = jax.vmap(each, (0, axis, axis, 0))(_by_entry(lhs, entries), rhs, bias, sizes)
    return out.reshape(lhs.shape[0], out.shape[-1])


def matmul(operands: Arrays, options: Options) -> Arrays:
    pairs = zip(parts_of(operands, "lhs"), ("", "_up"), strict=False)
    out = functools.reduce(jnp.add, (product(operands, options, *pair) for pair in pairs))
    return {"out": put(out, operands.get("out_rows"))}


def weight_grad(operands: Arrays, options: Options) -> Arrays:
    parts = (take(operands[x], operands.get(f"{x}_rows")) for x in ("lhs", "rhs"))
    if "group_sizes" not in operands:
        lhs, rhs = (e4m3.in_runs(x, 0) if options.fp8 else x for x in parts)
        return {"out": einsum("mk,mn->kn", lhs, rhs, options.precision)[None]}

    sizes = operands["group_sizes"]
    lhs, rhs = (_by_entry(x, len(sizes)) for x in parts)
    if options.fp8:
        lhs, rhs = (jax.vmap(e4m3.in_runs_of_groups)(x, sizes) for x in (lhs, rhs))
    each = functools.partial(groups.sum_over_rows, precision=options.precision)
    return {"out": jax.lax.collapse(jax.vmap(each)(lhs, rhs, sizes), 0, 2)}


def activate(parts: Parts, options: Options) -> jax.Array:
    """Of a wide preactivation."""
    gate, up = parts[0], parts[-1] if options.gated else jnp.ones((), parts[0].dtype)
    if options.gated and len(parts) == 1:
        first, second = jnp.split(parts[0], 2, -1)
        gate, up = (first, second) if options.gate_first else (second, first)
    return GATES[options.activation](gate, up)


def activation(operands: Arrays, options: Options) -> Arrays:
    lhs, suffixes = operands["lhs"], ("", "_up")[: len(parts_of(operands, "rhs"))]
    exact = (product(operands, options, lhs, suffix) for suffix in suffixes)
    parts = tuple(x.astype(lhs.dtype).astype(x.dtype) for x in exact)
    scattered = (put(x, operands.get("out_rows")) for x in parts)
    return {"out": activate(parts, options)} | named("preactivation", scattered)


def activation_grad(operands: Arrays, options: Options) -> Arrays:
    lhs = operands["lhs"]
    grad = product(operands, options, lhs)
    return pull_back(operands, grad.astype(lhs.dtype) if options.fp8 else grad, options)


def pull_back(operands: Arrays, grad: jax.Array, options: Options) -> Arrays:
    """The epilogue of `activation_grad`."""
    rows, grad = operands.get("out_rows"), grad.astype(wide_dtype(grad))
    parts = tuple(take(x, rows).astype(grad.dtype) for x in parts_of(operands, "preactivation"))
    value, derivative = jax.vjp(functools.partial(activate, options=options), parts)
    factors = take(operands["factors"], rows)[:, None] if "factors" in operands else 1
    terms = padded(grad * value, SEGMENT)
    dots = terms.reshape(terms.shape[0], terms.shape[1] // SEGMENT, SEGMENT).sum(-1)
    grads = named("preactivation_grad", derivative(grad * factors)[0])
    return grads | {"activated": value * factors, "factors_grad": put(dots, rows)}

"""Both passes of `moe_mlp`, as compositions of grouped GEMMs.

Tokens are gathered by the GEMMs' loads, and rows go back to their assignment's place in their
epilogues. The preactivation is kept in that order, so it does not depend on how tokens are sharded.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import GRAD, Arrays, Runner
from jaxkern._numerics import wide_dtype
from jaxkern._ops.gemm import BY_COLUMNS, GemmOptions, gemms_for, named, parts_of
from jaxkern._ops.moe.routing import Routing


@dataclasses.dataclass(frozen=True)
class Options:
    layer: GemmOptions
    all_experts: int
    """On all devices together."""
    recomputes: bool
    """Whether the backward pass finds the preactivation again."""
    keeps: bool = True
    """Whether the preactivation is wanted."""

    @property
    def fp8(self) -> bool:
        return self.layer.fp8


class _Experts:
    def __init__(self, run: Runner, operands: Arrays, options: Options, trains: bool) -> None:
        self.operands, self.routing = operands, Routing(run, operands, options.all_experts)
        self.gemms = gemms_for(run, options.layer, self.routing.sizes, trains=trains)
        self.rows = {"lhs_rows": self.routing.tokens, "out_rows": self.routing.order}
        weights = operands["weights"].astype(wide_dtype(operands["x"]))
        self.weights = jnp.where(self.routing.is_own, weights, 0)

    def first_layer(self, keeps: bool, **more: bool) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        weights, biases = (parts_of(self.operands, x) for x in ("weight_in", "bias_in"))
        return self.gemms.activation(
            self.operands["x"], weights, biases, keeps, **self.rows, **more
        )


def forward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    experts = _Experts(run, operands, options, trains=options.keeps)
    routing = experts.routing
    hidden, kept = experts.first_layer(options.keeps, clears_rest=options.keeps)
    rows = experts.gemms.matmul(
        (hidden,), (operands["weight_out"],), operands.get("bias_out"), out_rows=routing.order
    )
    out = routing.combine(rows, jnp.where(routing.is_bad, jnp.nan, experts.weights))
    return {"out": out} | named("preactivation", kept)


def backward(run: Runner, operands: Arrays, options: Options) -> Arrays:
    experts = _Experts(run, operands, options, trains=True)
    routing, gemms, x = experts.routing, experts.gemms, operands["x"]
    out_grad, weights, unit = operands["out_grad"], experts.weights, None
    if out_grad.dtype == jnp.float16:
        unit = _float16_unit(out_grad, weights)
        out_grad, weights = (out_grad.astype(unit.dtype) / unit).astype(jnp.float16), weights * unit
    kept = tuple(jax.lax.collapse(y, 1, 3) for y in parts_of(operands, "preactivation"))
    factors = jax.lax.collapse(weights, 1)
    shared_grad = gemms.operand(out_grad, routing.tokens)
    grads, hidden, dots = gemms.activation_grad(
        shared_grad,
        operands["weight_out"],
        kept or experts.first_layer(keeps=True)[1],
        factors,
        keeps_floats="bias_in" in operands,
        **experts.rows,
    )
    assert dots is not None
    weights_grad = dots.reshape(weights.shape)
    rows = gemms.matmul(
        grads, parts_of(operands, "weight_in"), transposed=True, out_rows=routing.order
    )

    x = gemms.operand(x, routing.tokens, [BY_COLUMNS])
    results = named("weight_in", [gemms.weight_grad(x, y, lhs_rows=routing.tokens) for y in grads])
    results["weight_out"] = gemms.weight_grad(hidden, shared_grad, rhs_rows=routing.tokens)
    if "bias_in" in operands:
        results |= named("bias_in", map(gemms.bias_grad, grads))
    if "bias_out" in operands:
        indices = {"lhs_rows": routing.order, "rhs_rows": routing.tokens}
        results["bias_out"] = gemms.bias_grad(out_grad, factors, **indices)
        weights_grad += _dots_with_bias(out_grad, operands["bias_out"], routing.experts)
    weights_grad = weights_grad if unit is None else weights_grad * unit
    results |= {"x": routing.combine(rows), "weights": jnp.where(routing.is_own, weights_grad, 0)}
    return {name + GRAD: grad for name, grad in results.items()}


def _float16_unit(out_grad: jax.Array, weights: jax.Array) -> jax.Array:
    """A power of two for each token, which moves from its cotangent to its routing weights.

    A GEMM rounds the hidden gradient before it applies the weight, so under a loss scale that
    would overflow where the weighted one fits. A cotangent below 128 is left as it is.
    """
    grad, weight = (abs(y).max(-1, keepdims=True, initial=0) for y in (out_grad, weights))
    room = jnp.fmin(grad.astype(weight.dtype) / 64, 1 / weight)
    bits = jnp.log2(jnp.fmin(jnp.fmax(room, 1), 1024)).astype(jnp.int32)
    return (1 << bits).astype(weights.dtype)


def _dots_with_bias(out_grad: jax.Array, bias: jax.Array, experts: jax.Array) -> jax.Array:
    wide = wide_dtype(out_grad)
    if not bias.size:
        return jnp.zeros(experts.shape, wide)
    entries = jnp.arange(len(bias))[:, None, None]
    return (bias[entries, experts].astype(wide) * out_grad[:, :, None].astype(wide)).sum(-1)

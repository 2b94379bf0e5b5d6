"""Layer norm and RMS norm, with or without a residual, in plain JAX.

    x, residual, total, out [..., W]     mean, variance [...]
    scale, bias, input_bias [..., W], with size 1 on any leading axis

RMS norm has no `mean`, and its `variance` is the mean square.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _numerics
from jaxkern._numerics import Arrays


@dataclasses.dataclass(frozen=True)
class Options:
    centers: bool
    epsilon: float


def forward(operands: Arrays, options: Options) -> Arrays:
    wide = _numerics.wide_dtype(*operands.values())
    arrays = {name: x.astype(wide) for name, x in operands.items()}
    x, results = arrays["x"], {}
    if "residual" in arrays:
        x = x + arrays["residual"] + arrays.get("input_bias", 0)
        x = results["total"] = _rounded(x, operands["residual"].dtype)
    if options.centers:
        x, results["mean"] = _centered(x)
    variance = _numerics.mean(x * x)
    out = x * _inverse_deviation(variance, options)
    out = out * arrays.get("scale", 1) + arrays.get("bias", 0)
    return results | {"out": out, "variance": variance[..., 0]}


def backward(operands: Arrays, options: Options) -> Arrays:
    """The gradients. Those of the weights hold each row's share."""
    arrays = {name: x.astype(operands["variance"].dtype) for name, x in operands.items()}
    x = arrays["total" if "total" in arrays else "x"]
    if options.centers:
        x = x - arrays["mean"][..., None]
    inverse = _inverse_deviation(arrays["variance"][..., None], options)
    normed, normed_grad = x * inverse, arrays["out_grad"] * arrays.get("scale", 1)

    x_grad = normed_grad - normed * _numerics.mean(normed * normed_grad)
    if options.centers:
        x_grad -= _numerics.mean(normed_grad)
    x_grad = x_grad * inverse + arrays.get("total_grad", 0)
    if "mean_grad" in arrays:
        x_grad += arrays["mean_grad"][..., None] / x.shape[-1]
    if "variance_grad" in arrays:
        x_grad += arrays["variance_grad"][..., None] * 2 * x / x.shape[-1]
    weight_grads = {"scale_grad": arrays["out_grad"] * normed, "bias_grad": arrays["out_grad"]}
    return weight_grads | dict.fromkeys(("x_grad", "residual_grad", "input_bias_grad"), x_grad)


def _centered(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x - mean` and the mean. A constant row gives exact zeros."""
    values = jax.lax.stop_gradient(x)
    first = values[..., :1].sum(-1, keepdims=True)
    center = jnp.where((values == first).all(-1, keepdims=True), first, _numerics.mean(values))
    # The rounding error of the first mean may be as large as the spread.
    rest = _numerics.mean(x - center)
    return x - center - rest, (center + rest)[..., 0]


def _inverse_deviation(variance: jax.Array, options: Options) -> jax.Array:
    """NaN where the squares overflowed, since 0 would pass for a result."""
    return jax.lax.rsqrt(variance + options.epsilon) * jnp.where(jnp.isinf(variance), jnp.nan, 1)


def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The values that `x` has once stored in `dtype`. XLA may skip a mere pair of casts."""
    stored = jnp.finfo(dtype)
    # Fewer exponent bits here would flush subnormals to zero, in the derivatives too.
    rounded = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, stored.nmant)
    if dtype != jnp.float16:
        return rounded
    step = float(stored.smallest_subnormal)
    change = jnp.where(abs(x) < float(stored.tiny), jnp.round(x / step) * step - rounded, 0)
    change = jnp.where(abs(rounded) > float(stored.max), jnp.copysign(jnp.inf, x), change)
    return rounded + jax.lax.stop_gradient(change)

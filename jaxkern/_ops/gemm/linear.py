"""`linear`, `norm_linear` and `mlp`, whose weights are arrays or quantized."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxkern._mechanism.declaration import Arrays, Implementation
from jaxkern._mechanism.partitioning import explicit_axes
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm.quantized_matmul import checked_operands, multiply
from jaxkern._ops.pointwise.activation import bias_activation, checked_activation, gated_activation
from jaxkern._ops.quantization.quantized_weight import QuantizedWeight, checked_leaves
from jaxkern._ops.rowwise.norm import layer_norm, rms_norm

Weight = ArrayLike | QuantizedWeight


def _checked(x: Any, weight: Any, bias: Any, suffix: str = "") -> tuple[Arrays, Any]:
    """`x` with any bias, and the weight. `suffix` ends the names of the last two."""
    name = "weight" + suffix
    if isinstance(weight, QuantizedWeight):
        shape = checked_leaves(name, weight)["values"].shape
    else:
        weight = arguments.floats(name, weight)
        shape = weight.shape
    return checked_operands(x, name, shape, bias, "bias" + suffix), weight


def _dense_product(x: jax.Array, weight: jax.Array, precision: Any) -> jax.Array:
    """Along Explicit axes JAX must be told how to split the result. The tokens stay where they
    are, as beside an int8 weight, and devices that split `K` add up their parts."""
    *tokens, features = explicit_axes(x)
    taken = {axis for axes in tokens for axis in axes}
    columns = tuple(axis for axis in explicit_axes(weight)[1] if axis not in taken)
    if not taken and not features:
        return jnp.dot(x, weight, precision=precision)
    sharding = jax.typeof(x).sharding.update(spec=PartitionSpec(*tokens, columns))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jnp.dot(x, weight, precision=precision, out_sharding=sharding)


def _linear(
    operands: Arrays, weight: Any, activation: str, precision: Any, implementation: Implementation
) -> jax.Array:
    if isinstance(weight, QuantizedWeight):
        return multiply(operands, weight, activation, precision, implementation)
    x, bias = operands["x"], operands.get("bias")
    out = _dense_product(x, weight.astype(x.dtype), arguments.precision(precision, x.dtype))
    if bias is None and activation == "identity":
        return out
    return bias_activation(out, bias, activation=activation, implementation=implementation)


def linear(
    x: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    activation: str = "identity",
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(x @ weight + bias)`.

    Args:
        x: `[..., K]`.
        weight: `[K, N]`: a `QuantizedWeight`, or an array, which is cast to the dtype of `x`.
        bias: `[N]`, of any floating dtype.
        activation: As in `bias_activation`.
        precision: For float32, as in `jnp.dot`.
        implementation: None runs the kernels on an NVIDIA GPU and the references elsewhere.
            `"xla"` always runs the references. `"cuda"` runs the kernels or raises. The product
            with an array is always XLA's.

    Returns:
        `[..., N]`, in the dtype of `x`.
    """
    implementation = arguments.implementation(implementation)
    activation = checked_activation(activation)
    return _linear(*_checked(x, weight, bias), activation, precision, implementation)


def norm_linear(
    x: ArrayLike,
    norm_scale: ArrayLike | None,
    norm_bias: ArrayLike | None,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    norm: Literal["layer", "rms"] = "layer",
    epsilon: float = 1e-6,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """A norm over the last axis, then `linear`, whose arguments the others are.

    Args:
        norm_scale: `[K]`, or None.
        norm_bias: `[K]`, or None. Refused with `norm="rms"`.
        norm: `"layer"` or `"rms"`.
        epsilon: Added to the variance.

    Returns:
        `(linear(normed, weight, bias), normed)`, both in the dtype of `x`.
    """
    if not isinstance(norm, str) or norm not in ("layer", "rms"):
        raise ValueError(f'norm must be "layer" or "rms", but got {norm!r}. Pass one of those.')
    if norm == "layer":
        normed = layer_norm(
            x, norm_scale, norm_bias, epsilon=epsilon, implementation=implementation
        )
    elif norm_bias is None:
        normed = rms_norm(x, norm_scale, epsilon=epsilon, implementation=implementation)
    else:
        raise ValueError(
            'norm="rms" has no bias, but norm_bias was given. Pass None for it, or norm="layer".'
        )
    return linear(normed, weight, bias, precision=precision, implementation=implementation), normed


def mlp(
    x: ArrayLike,
    weight_in: Weight,
    bias_in: ArrayLike | None,
    weight_out: Weight,
    bias_out: ArrayLike | None = None,
    *,
    activation: str,
    gated: bool = False,
    gate_first: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Two `linear` layers, with an activation or a gate between them.

    Args:
        x: `[..., K]`.
        weight_in: `[K, W]`. If `gated`, it is `[K, 2 * W]`: the columns of `up`, then the gate's.
        bias_in: One number for each column of `weight_in`, or None.
        weight_out: `[W, N]`.
        bias_out: `[N]`.
        activation: As in `bias_activation`.
        gated: Put `gated_activation` between the two.
        gate_first: The gate's columns come first. Refused unless `gated`.
        precision: As in `linear`.
        implementation: As in `linear`.

    Returns:
        `[..., N]`, in the dtype of `x`.
    """
    implementation = arguments.implementation(implementation)
    activation, gated = checked_activation(activation), arguments.flag("gated", gated)
    if arguments.flag("gate_first", gate_first) and not gated:
        raise ValueError(
            "gate_first applies only to a gated MLP, but gated is False. Pass gated=True, or leave "
            "gate_first out."
        )
    operands, first = _checked(x, weight_in, bias_in, "_in")
    if not gated:
        hidden = _linear(operands, first, activation, precision, implementation)
    elif first.shape[1] % 2:
        raise ValueError(
            f"weight_in of a gated MLP must be [K, 2 * W], but got {first.shape}. Concatenate the "
            "up and gate weights along their columns."
        )
    else:
        bias = operands.pop("bias", None)
        hidden = gated_activation(
            _linear(operands, first, "identity", precision, implementation),
            bias=bias,
            activation=activation,
            gate_first=gate_first,
            implementation=implementation,
        )
    second = _checked(hidden, weight_out, bias_out, "_out")
    return _linear(*second, "identity", precision, implementation)

"""`linear`, `norm_linear` and `mlp`, whose weights are arrays or quantized."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxkern._mechanism.declaration import Arrays, Implementation
from jaxkern._mechanism.partitioning import explicit_axes
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm.quantized_matmul import checked_operands, fused_matmul
from jaxkern._ops.pointwise import bias_activation, checked_activation, gated_activation
from jaxkern._ops.quantization import QuantizedWeight, checked_leaves
from jaxkern._ops.rowwise import layer_norm, rms_norm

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


def _dense_matmul(x: jax.Array, weight: jax.Array, precision: Any) -> jax.Array:
    """Along Explicit axes JAX must be told how to split the result. The tokens stay where they
    are, as beside an int8 weight, and devices that split `K` all-reduce their partial sums."""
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
        return fused_matmul(operands, weight, activation, precision, implementation)
    x, bias = operands["x"], operands.get("bias")
    out = _dense_matmul(x, weight.astype(x.dtype), arguments.precision(precision, x.dtype))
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

    A `QuantizedWeight` runs as in `quantized_matmul`, with the activation in the GEMM's epilogue,
    or after the all-reduce if `K` is sharded. When that call is differentiated, the activation runs
    in XLA, on the float32 accumulators.

    An array is cast to the dtype of `x` and multiplied by XLA, whatever `implementation` says. One
    kernel then applies the bias and the activation.

    The kernels take bfloat16, float16 and float32. float64 runs the reference, with a
    `FallbackWarning` on a GPU.

    Args:
        x: `[..., K]`.
        weight: One matrix, `[K, N]`: a `QuantizedWeight` or an array.
        bias: `[N]`, of any floating dtype.
        activation: `"identity"`, `"relu"`, `"gelu"` (with erf), `"gelu_tanh"` or `"silu"`.
        precision: For float32, as in `jnp.dot`.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        ```python
        x, weight = jnp.array([[1.0, -2.0]]), jnp.eye(2)
        for w in (weight, jk.quantize(weight)):
            y = jk.inference.linear(x, w, activation="relu")
            assert jnp.allclose(y, jnp.array([[1.0, 0.0]]))
        ```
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
    """`layer_norm` or `rms_norm` over the last axis, then `linear`.

    Args:
        x: `[..., K]`.
        norm_scale: `[K]`, or None.
        norm_bias: `[K]`, or None. Refused with `norm="rms"`.
        weight: `[K, N]`: a `QuantizedWeight`, or an array, which is cast to the dtype of `x`.
        bias: `[N]`, of any floating dtype.
        norm: `"layer"` or `"rms"`.
        epsilon: Added to the variance, or to the mean square.
        precision: For a float32 matmul, as in `jnp.dot`.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `(linear(normed, weight, bias), normed)`: `[..., N]` and `[..., K]`, in the dtype of `x`.

    Example:
        ```python
        x, weight = jnp.full((2, 8), 3.0), jnp.ones((8, 4))
        y, normed = jk.inference.norm_linear(x, None, None, weight, norm="rms")
        assert jnp.allclose(normed, 1) and jnp.allclose(y, 8, rtol=1e-3)
        ```
    """
    if arguments.choice("norm", norm, ("layer", "rms")) == "layer":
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

    Each weight is a `QuantizedWeight`, or an array, which is cast to the dtype of `x`. With
    `gated=True` and `activation="silu"`, this is SwiGLU.

    Args:
        x: `[..., K]`.
        weight_in: `[K, W]`. If `gated`, it is `[K, 2 * W]`: the columns of `up`, then the gate's.
        bias_in: One number for each column of `weight_in`, or None.
        weight_out: `[W, N]`.
        bias_out: `[N]`, or None.
        activation: `"identity"`, `"relu"`, `"gelu"` (with erf), `"gelu_tanh"` or `"silu"`.
        gated: Put `gated_activation`, `activation(gate) * up`, between the two.
        gate_first: The gate's columns come first. Refused unless `gated`.
        precision: For float32, as in `jnp.dot`.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        ```python
        x, up, gate = jnp.ones((2, 4)), 2 * jnp.eye(4), 3 * jnp.eye(4)
        weight_in = jnp.concatenate([up, gate], axis=1)
        y = jk.inference.mlp(x, weight_in, None, jnp.eye(4), activation="silu", gated=True)
        assert jnp.allclose(y, 2 * jax.nn.silu(3.0), rtol=1e-3)
        ```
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

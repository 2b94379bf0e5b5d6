"""`bias_activation` and `gated_activation`: the public functions and their primitives."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkern import _extension
from jaxkern._mechanism import pairing, partitioning, primitive
from jaxkern._mechanism.declaration import Implementation, Operation, Pass, Shaped
from jaxkern._ops.common import arguments, pointwise, rows
from jaxkern._ops.pointwise.reference import activation as reference
from jaxkern._ops.pointwise.reference.activation import ACTIVATIONS, GATES


def checked_activation(value: Any, gated: bool = False) -> str:
    choices = GATES if gated else ACTIVATIONS
    if isinstance(value, str) and value in choices:
        return value
    if isinstance(value, str) and value in GATES:
        raise ValueError(
            f'The activation "{value}" needs a gate, but this call has none. Use it in '
            "gated_activation, or in an MLP with gated=True."
        )
    names = ", ".join(f'"{name}"' for name in choices)
    raise (ValueError if isinstance(value, str) else TypeError)(
        f"activation must be one of {names}, but got {value!r}. Pass one of these names; "
        '"gelu_tanh" is the default of jax.nn.gelu.'
    )


def activation_code(name: str) -> int:
    """What stands for the activation in a custom call."""
    return list(GATES).index(name)


def _attributes(options: reference.Options) -> dict[str, bool | int | float]:
    return rows.attributes(options) | {"activation": activation_code(options.activation)}


def _workspace(buffers: Shaped, parts: int) -> int:
    """`parts` is how many rows of `out` a row of the bias has."""
    if "bias_grad" not in buffers:
        return 0
    *leading, width = buffers["out_grad"].shape
    groups = rows.groups(buffers, ("bias", "bias_grad"), tuple(leading))
    rows_per_group = math.prod(leading) // groups
    return parts * _extension.kernels.column_sums_workspace(groups, rows_per_group, width)


BIAS_ACTIVATION = primitive.register(
    Operation(
        name="bias_activation",
        forward=Pass("jaxkern_bias_activation_forward", reference.bias_forward),
        backward=Pass(
            "jaxkern_bias_activation_backward",
            reference.bias_backward,
            functools.partial(_workspace, parts=1),
        ),
        # Features count as a batch axis, so devices may split them too.
        axes=dict.fromkeys(("x", "bias", "out"), ""),
        broadcast={"bias"},
        results=pointwise.out_like("x"),
        saved=lambda operands, options: operands,
        recomputes=True,
        required={"x_grad", "out_grad"},
        uncovered=lambda operands, options: pointwise.uncovered(operands, ("bias",)),
        attributes=_attributes,
    )
)
_GATED = primitive.register(
    Operation(
        name="gated_activation",
        forward=Pass("jaxkern_gated_activation_forward", reference.gated_forward),
        backward=Pass(
            "jaxkern_gated_activation_backward",
            reference.gated_backward,
            functools.partial(_workspace, parts=2),
        ),
        axes=dict.fromkeys(("gate", "up", "out"), ""),
        results=pointwise.out_like("gate"),
        saved=lambda operands, options: operands,
        recomputes=True,
        required={"gate_grad", "up_grad", "out_grad"},
        uncovered=lambda operands, options: pointwise.uncovered(operands, ()),
        attributes=_attributes,
    )
)
_PACKED = primitive.register(
    dataclasses.replace(
        _GATED,
        axes={"packed": "halves width", "bias": "halves width", "out": "width"},
        independent={"width"},
        hands_on={"halves": "width"},
        broadcast={"bias"},
        results=pointwise.out_like("packed"),
        required={"packed_grad", "out_grad"},
        uncovered=lambda operands, options: pointwise.uncovered(operands, ("bias",), trailing=2),
    )
)


def bias_activation(
    x: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(x + bias)`, computed in float32 or wider and rounded once.

    Both arrays get gradients. The kernels take bfloat16, float16 and float32. With a bias, they
    take fewer than `2**26` elements in a row, and as few biases under `vmap`.

    Args:
        x: `[..., W]`.
        bias: `[W]`, of any floating dtype.
        activation: `"identity"`, `"relu"`, `"relu2"` (its square), `"sigmoid"`, `"silu"`, `"gelu"`
            (with erf), `"gelu_tanh"` (the default of `jax.nn.gelu`) or `"quick_gelu"`
            (`x * sigmoid(1.702 * x)`).
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        ```python
        x, bias = jax.random.normal(jax.random.key(0), (4, 64)), jnp.full(64, 0.5)
        out = jk.bias_activation(x, bias, activation="gelu_tanh")
        assert jnp.allclose(out, jax.nn.gelu(x + bias), atol=1e-5)
        ```
    """
    implementation = arguments.implementation(implementation)
    options = reference.Options(checked_activation(activation))
    operands = {"x": arguments.floats("x", x)}
    if bias is not None:
        operands["bias"] = pointwise.per_feature("bias", bias, "x", operands["x"])
    return pairing.apply(BIAS_ACTIVATION, operands, options, implementation, ("out",))[0]


def in_halves(array: jax.Array) -> jax.Array:
    """`[..., 2W]` as `[..., 2, W]`. Devices that split it swap pieces, to pair gate with up."""
    return partitioning.unflatten(array, -1, (2, array.shape[-1] // 2), split=1)


def gated_activation(
    gate: ArrayLike,
    up: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: str,
    gate_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(gate) * up`: SwiGLU with `"silu"`, and GEGLU with either GELU.

    It is computed in float32 or wider and rounded once, and every array gets a gradient. The
    kernels take bfloat16, float16 and float32. With packed halves, they take fewer than `2**26`
    elements in a row, and as few biases under `vmap`.

    Args:
        gate: `[..., W]` beside `up`. Alone it is packed, `[..., 2 * W]`, and holds `up` in the
            first half of its last axis and the gate in the second.
        up: Has the shape of `gate`.
        bias: `[2 * W]`, of any floating dtype, added to the packed array. Refused beside `up`.
        activation: One of `bias_activation`'s, or gpt-oss's `"clamped_swiglu"`:
            `(clip(up, -7, 7) + 1) * quick_gelu(min(gate, 7))`.
        gate_first: The packed array starts with the gate. Refused beside `up`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `[..., W]`, in the dtype of `gate`.

    Example:
        ```python
        gate, up = jax.random.normal(jax.random.key(0), (2, 4, 64))
        out = jk.gated_activation(gate, up, activation="silu")
        assert jnp.allclose(out, jax.nn.silu(gate) * up, atol=1e-5)

        packed = jnp.concatenate([up, gate], -1)
        assert jnp.allclose(out, jk.gated_activation(packed, activation="silu"), atol=1e-5)
        ```
    """
    implementation = arguments.implementation(implementation)
    activation, gate = checked_activation(activation, gated=True), arguments.floats("gate", gate)
    gate_first = arguments.flag("gate_first", gate_first)
    if up is not None:
        if bias is not None or gate_first:
            name = "gate_first" if gate_first else "bias"
            raise ValueError(
                f"{name} applies only to one array that holds both halves, but up was given too. "
                f"Leave {name} out, or pass the two concatenated along the last axis."
            )
        operands = {"gate": gate, "up": pointwise.like("up", up, "gate", gate)}
        options = reference.Options(activation)
        return pairing.apply(_GATED, operands, options, implementation, ("out",))[0]

    arguments.require_axes("gate", gate, 1, "[..., 2 * W]")
    if gate.shape[-1] % 2:
        raise ValueError(
            "without up, the last axis of gate must be even, since it holds both halves, but got "
            f"the shape {gate.shape}. Pass up as an array of its own, or both concatenated."
        )
    operands = {"packed": in_halves(gate)}
    if bias is not None:
        operands["bias"] = in_halves(pointwise.per_feature("bias", bias, "gate", gate))
    options = reference.Options(activation, gate_first)
    return pairing.apply(_PACKED, operands, options, implementation, ("out",))[0]

"""`residual_add_bias` and `moe_residual_mix`: the public functions and their primitives."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Launch, Operation, Pass, Shaped
from jaxkern._ops.common import arguments, pointwise, rows
from jaxkern._ops.pointwise.reference import residual as reference

_LAYOUTS = ("pre_norm", "post_norm", "parallel")
_BIASES = ("attention_bias", "bias")
_WEIGHTS = ("residual_weight", "mlp_weight")


def _name_weights(launch: Launch, operands: Arrays, wanted: Shaped, options: None) -> Arrays:
    """A weight per token is a buffer of its own kind, with one number for every row."""
    buffers, per_token = dict(operands), (*wanted["out"].shape[:-1], 1)
    for name in _WEIGHTS:
        if buffers[name].shape[-1] == 1:
            token_name = name.replace("_weight", "_token_weight")
            buffers[token_name] = jnp.broadcast_to(buffers.pop(name), per_token)
    return launch(buffers, wanted)


# In both, features count as a batch axis, so devices may split them too.
_ADD_BIAS = primitive.register(
    Operation(
        name="inference.residual_add_bias",
        forward=Pass("jaxkern_residual_add_bias", reference.add_bias),
        axes=dict.fromkeys(("hidden", "residual", "attention", *_BIASES, "out"), ""),
        broadcast=_BIASES,
        results=pointwise.out_like("hidden"),
        uncovered=lambda operands, options: pointwise.uncovered(operands, _BIASES),
        attributes=rows.attributes,
    )
)
_MIX = primitive.register(
    Operation(
        name="inference.moe_residual_mix",
        forward=Pass("jaxkern_moe_residual_mix", reference.mix, adapter=_name_weights),
        axes=dict.fromkeys(("residual", "mlp_output", *_WEIGHTS, "out"), ""),
        broadcast=_WEIGHTS,
        results=pointwise.out_like("residual"),
        uncovered=lambda operands, options: pointwise.uncovered(operands, _WEIGHTS),
        attributes=lambda options: {},
    )
)


def _options(layout: Any, shards: Any, attention: Any, attention_bias: Any) -> reference.Options:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(
            f'layout must be "pre_norm", "post_norm" or "parallel", but got {layout!r}. '
            "Pass the one that says where the block has its norms."
        )
    if arguments.integer("shards", shards) < 1:
        raise ValueError(
            f"shards must be at least 1, but got {shards}. Pass the number of devices whose "
            "results will be summed."
        )
    given = {
        "attention": attention is not None,
        "attention_bias": attention_bias is not None,
        "shards": shards != 1,
    }
    if layout == "post_norm" and (unused := " and ".join(x for x in given if given[x])):
        raise ValueError(
            f'layout="post_norm" is hidden + residual + bias, and does not use {unused}. '
            'Leave that out, or pass "pre_norm" or "parallel".'
        )
    return reference.Options(int(shards), divides_attention=layout != "parallel")


def residual_add_bias(
    hidden: ArrayLike,
    residual: ArrayLike,
    attention: ArrayLike | None = None,
    attention_bias: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    layout: Literal["pre_norm", "post_norm", "parallel"],
    shards: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """The sum that ends a transformer block, in float32 or wider and rounded once.

    | `layout` | Result |
    |---|---|
    | `"pre_norm"` | `hidden + (residual + attention + attention_bias + bias) / shards` |
    | `"parallel"` | `hidden + attention + (residual + attention_bias + bias) / shards` |
    | `"post_norm"` | `hidden + residual + bias`; the other arguments are refused |

    None counts as 0. The kernel takes bfloat16, float16 and float32, and with a bias fewer than
    `2**26` elements in a row. Derivatives are plain JAX.

    Args:
        hidden: `[..., D]`, the MLP's result.
        residual: The residual stream, with the shape of `hidden` and any floating dtype.
        attention: Attention's result, likewise.
        attention_bias: `[D]`, the bias of attention's output projection.
        bias: `[D]`, the bias of the MLP's output projection.
        layout: Where the block has its norms, as above.
        shards: The number of tensor-parallel devices whose results will be summed. It divides what
            each holds in full.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        An array with the shape and dtype of `hidden`.

    Example:
        ```python
        hidden, residual = jnp.ones((2, 8)), jnp.full((2, 8), 4.0)
        out = jk.inference.residual_add_bias(hidden, residual, layout="pre_norm", shards=2)
        assert (out == 1 + 4 / 2).all()
        ```
    """
    implementation = arguments.implementation(implementation)
    options = _options(layout, shards, attention, attention_bias)
    hidden = arguments.floats("hidden", hidden)
    operands = {
        "hidden": hidden,
        "residual": pointwise.like("residual", residual, "hidden", hidden),
    }
    if attention is not None:
        operands["attention"] = pointwise.like("attention", attention, "hidden", hidden)
    for name, value in zip(_BIASES, (attention_bias, bias), strict=True):
        if value is not None:
            operands[name] = pointwise.per_feature(name, value, "hidden", hidden)
    return pairing.apply(_ADD_BIAS, operands, options, implementation, ("out",))[0]


def _weight(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    value, per_token = arguments.reals(name, value), (*shape[:-1], 1)
    if value.shape not in (shape[-1:], per_token):
        fix = "Multiply by any other weight yourself, and pass ones"
        if value.shape == shape[:-1]:
            fix = f"Pass {name}[..., None] for one per token"
        else:
            nearest = per_token if value.ndim > 1 and value.shape[-1] == 1 else shape[-1:]
            fix = arguments.shape_fix(name, value.shape, nearest, fix)
        raise ValueError(
            f"{name} must be per feature, {shape[-1:]}, or per token, {per_token}, but got the "
            f"shape {value.shape}. {fix}."
        )
    return arguments.with_batch_axes(value, len(shape) - value.ndim)


def moe_residual_mix(
    residual: ArrayLike,
    mlp_output: ArrayLike,
    residual_weight: ArrayLike,
    mlp_weight: ArrayLike,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`residual * residual_weight + mlp_output * mlp_weight`, in float32 or wider, rounded once.

    The kernel takes bfloat16, float16 and float32, and fewer than `2**26` elements in a row.
    Derivatives are plain JAX.

    Args:
        residual: `[..., D]`.
        mlp_output: Has the shape of `residual`, and any floating dtype.
        residual_weight: Per feature, `[D]`, or per token, `[..., 1]`.
        mlp_weight: Likewise, and of either kind.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        An array with the shape and dtype of `residual`.

    Example:
        ```python
        residual, mlp_output = jnp.zeros((2, 8)), jnp.ones((2, 8))
        share = jnp.array([[0.25], [0.75]])  # One weight for each token.
        out = jk.inference.moe_residual_mix(residual, mlp_output, 1 - share, share)
        assert out[:, 0].tolist() == [0.25, 0.75]
        ```
    """
    implementation = arguments.implementation(implementation)
    residual = arguments.floats("residual", residual)
    arguments.require_axes("residual", residual, 1, "[..., D]")
    operands = {
        "residual": residual,
        "mlp_output": pointwise.like("mlp_output", mlp_output, "residual", residual),
    }
    for name, value in zip(_WEIGHTS, (residual_weight, mlp_weight), strict=True):
        operands[name] = _weight(name, value, residual.shape)
    return pairing.apply(_MIX, operands, None, implementation, ("out",))[0]

"""`rope`: the public function and the declaration of its primitives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import (
    GRAD,
    Arrays,
    Implementation,
    Launch,
    Operation,
    Pass,
    Shaped,
)
from jaxkern._ops import arguments, pointwise, rows
from jaxkern.reference import rope as reference
from jaxkern.reference.rows import wide_dtype

# The kernel holds up to 8 heads of 16 bits in 64 KiB of shared memory.
_MAX_HEAD_SIZE = 4096
_ANGLES = ("positions", "frequencies")


def uncovered(operands: Shaped, options: reference.Options, head_axes: int = 1) -> str | None:
    name = next(name for name in operands if name not in _ANGLES)
    x = operands[name]
    if x.shape[-1] > _MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {_MAX_HEAD_SIZE}, but got {x.shape[-1]}"
    main_first = {name: x} | {**operands}
    return pointwise.too_wide_a_dtype({name: x}) or rows.uncovered(main_first, None, head_axes + 1)


def saved(operands: Shaped, options: reference.Options) -> list[str]:
    angles = [name for name in operands if name in _ANGLES]
    has_angle_grads = any(jnp.issubdtype(operands[name].dtype, jnp.floating) for name in angles)
    return list(operands) if has_angle_grads else angles


def backward_pass(name: str, backward: Callable[[Arrays, Any], Arrays]) -> Pass:
    """The kernel turns the cotangents back. Angles are rarely learned, so their gradients are those
    of the reference, `backward`."""

    def adapter(launch: Launch, operands: Arrays, wanted: Shaped, options: Any) -> Arrays:
        buffers = {name: x for name, x in operands.items() if name.endswith(GRAD)}
        buffers |= {name: operands[name] for name in _ANGLES if name in operands}
        of_angles = [name for name in wanted if name.removesuffix(GRAD) in _ANGLES]
        grads = launch(buffers, {name: x for name, x in wanted.items() if name not in of_angles})
        if of_angles:
            with jax.numpy_dtype_promotion("standard"):
                shares = backward(operands, options)
            for name in of_angles:
                summed = tuple(axis for axis, size in enumerate(wanted[name].shape) if size == 1)
                grads[name] = shares[name].sum(summed, keepdims=True).astype(wanted[name].dtype)
        return grads

    return Pass(name, backward, adapter=adapter)


# Tokens count as a batch axis.
_ROPE = primitive.register(
    Operation(
        name="rope",
        forward=Pass("jaxkern_rope_forward", reference.forward),
        backward=backward_pass("jaxkern_rope_backward", reference.backward),
        axes={
            "x": "heads head_size",
            "out": "heads head_size",
            "positions": "",
            "frequencies": "pairs",
        },
        independent={"heads"},
        broadcast={"positions", "frequencies"},
        results=pointwise.out_like("x"),
        saved=saved,
        recomputes=True,
        required={"x_grad", "out_grad"},
        uncovered=uncovered,
        attributes=rows.attributes,
    )
)


def _widened(name: str, value: Any) -> jax.Array:
    value = arguments.reals(name, value)
    return value.astype(wide_dtype(value))


def checked_rotation(
    head_size: int, rotary_dim: Any, interleaved: Any, base: Any, frequencies: Any, prefix: str = ""
) -> tuple[reference.Options, jax.Array | None]:
    """The options, and the frequencies in float32 or wider. The caller's names for the last three
    arguments start with `prefix`."""
    rotary_dim = arguments.integer("rotary_dim", head_size if rotary_dim is None else rotary_dim)
    if rotary_dim % 2 or not 0 <= rotary_dim <= head_size:
        raise ValueError(
            f"rotary_dim must be even and between 0 and the head size, {head_size}, but got "
            f"{rotary_dim}. Pass the number of leading features to turn, twice that of the pairs."
        )
    if arguments.number(f"{prefix}base", base) <= 0:
        raise ValueError(
            f"{prefix}base must be positive, but got {base}. Pass the model's rope_theta."
        )
    interleaved = arguments.flag(f"{prefix}interleaved", interleaved)
    if frequencies is not None:
        name = f"{prefix}frequencies"
        if base != reference.DEFAULT_BASE:
            raise ValueError(
                f"{name} replaces {prefix}base, but got both, with {prefix}base={base}. "
                "Leave one of them out."
            )
        frequencies = _widened(name, frequencies)
        meaning = f"one for each pair of rotary_dim={rotary_dim} features"
        arguments.require_shape(name, frequencies, (rotary_dim // 2,), meaning)
    return reference.Options(rotary_dim, interleaved, float(base)), frequencies


def _positions(value: Any, tokens: tuple[int, ...]) -> jax.Array:
    value = arguments.array("positions", value)
    is_whole = jnp.issubdtype(value.dtype, jnp.integer)
    positions = (arguments.saturated_int32 if is_whole else _widened)("positions", value)
    if positions.shape[-1:] != tokens[-1:]:
        raise ValueError(
            f"positions must be [B, T] or [T] with T = {tokens[-1]}, but got the shape "
            f"{positions.shape}. Pass one for each token, such as start[:, None] + jnp.arange(T)."
        )
    return arguments.broadcastable("positions", positions, tokens, "[B, T]")


def angles(tokens: tuple[int, ...], positions: Any, frequencies: jax.Array | None) -> Arrays:
    """The operands that give the angles, with an axis for each of the tokens'."""
    operands = {"positions": _positions(positions, tokens)}
    if frequencies is not None and frequencies.size:
        operands["frequencies"] = arguments.with_batch_axes(frequencies, len(tokens))
    return operands


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = reference.DEFAULT_BASE,
    frequencies: ArrayLike | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """Rotary position embeddings: turns pair `i` of each head by `position * frequencies[i]`.

    The angles are not rounded to float32, so they are as accurate at position 1,000,000 as at 1.

    Args:
        x: `[..., T, H, D]`.
        positions: `[..., T]` or `[T]`. Integers or floats, of either sign.
        base: Pair `i` has the frequency `base ** (-2 * i / rotary_dim)`.
        frequencies: `[rotary_dim / 2]`, in place of `base`.
        rotary_dim: How many of the leading features turn, by default all. It must be even.
        interleaved: The pairs are `(2i, 2i + 1)`, as in GPT-J, and not `(i, i + rotary_dim / 2)`,
            as in GPT-NeoX and Hugging Face's Llama.
        implementation: None runs the kernel on an NVIDIA GPU and the reference elsewhere.
            `"xla"` always runs the reference. `"cuda"` runs the kernel or raises.

    Returns:
        An array like `x`.
    """
    implementation = arguments.implementation(implementation)
    x = arguments.floats("x", x)
    arguments.require_axes("x", x, 3, "[..., T, H, D]")
    options, frequencies = checked_rotation(x.shape[-1], rotary_dim, interleaved, base, frequencies)
    operands = {"x": x} | angles(x.shape[:-2], positions, frequencies)
    return pairing.apply(_ROPE, operands, options, implementation, ("out",))[0]

"""`rope`: the public function and the declaration of its primitives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, pointwise, rows
from jaxkern._ops.pointwise import rope_buffers
from jaxkern._ops.pointwise.reference import rope as reference

# The kernel holds up to 8 heads of 16 bits in 64 KiB of shared memory.
_MAX_HEAD_SIZE = 4096
_MAX_POSITION_AXES = 128
AXES = {"positions": "", "positions_low": "", "frequencies": "pairs", "frequencies_low": "pairs"}
EQUAL_GRADS = {"positions_low_grad": "positions_grad", "frequencies_low_grad": "frequencies_grad"}


def uncovered(operands: Shaped, options: reference.Options, head_axes: int = 1) -> str | None:
    name = next(name for name in operands if name not in AXES)
    x = operands[name]
    if x.shape[-1] > _MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {_MAX_HEAD_SIZE}, but got {x.shape[-1]}"
    if _rotation(options).axes and (count := operands["positions"].shape[-1]) > _MAX_POSITION_AXES:
        return f"the kernels take up to {_MAX_POSITION_AXES} positions a token, but got {count}"
    main_first = {name: x} | {**operands}
    return pointwise.too_wide_a_dtype({name: x}) or rows.uncovered(main_first, None, head_axes + 1)


def saved(operands: Shaped, options: reference.Options) -> list[str]:
    angles = [name for name in operands if name in AXES]
    has_angle_grads = any(jnp.issubdtype(operands[name].dtype, jnp.floating) for name in angles)
    return list(operands) if has_angle_grads else angles


def _rotation(options: Any) -> reference.Options:
    return getattr(options, "rotation", options)


def forward_pass(name: str, forward: Callable[[Arrays, Any], Arrays]) -> Pass:
    def adapter(launch: Launch, operands: Arrays, wanted: Shaped, options: Any) -> Arrays:
        return rope_buffers.adapted(launch, _rotation(options))(operands, wanted)

    return Pass(name, forward, adapter=adapter)


def backward_pass(name: str, backward: Callable[[Arrays, Any], Arrays]) -> Pass:
    """The kernel rotates the cotangents back. Angles are rarely learned, so their gradients are
    those of the reference, `backward`."""

    def adapter(launch: Launch, operands: Arrays, wanted: Shaped, options: Any) -> Arrays:
        buffers = {name: x for name, x in operands.items() if name.endswith(GRAD)}
        buffers |= {name: operands[name] for name in AXES if name in operands}
        of_angles = [name for name in wanted if name.removesuffix(GRAD) in AXES]
        others = {name: x for name, x in wanted.items() if name not in of_angles}
        grads = rope_buffers.adapted(launch, _rotation(options))(buffers, others)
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
        forward=forward_pass("jaxkern_rope_forward", reference.forward),
        backward=backward_pass("jaxkern_rope_backward", reference.backward),
        axes={"x": "heads head_size", "out": "heads head_size", **AXES},
        independent={"heads"},
        broadcast=AXES,
        equal_grads=EQUAL_GRADS,
        results=pointwise.out_like("x"),
        saved=saved,
        recomputes=True,
        required={"x_grad", "out_grad"},
        uncovered=uncovered,
        attributes=rope_buffers.attributes,
    )
)


@functools.cache
def with_position_axes(operation: Operation) -> Operation:
    """The variant for `axes`, whose positions are `[..., A]`."""
    positions = dict.fromkeys(("positions", "positions_low"), "position_axes")
    return dataclasses.replace(operation, axes={**operation.axes, **positions})


def _widened(operand: str, name: str, value: Any) -> Arrays:
    """The argument `name` in float32 or wider and, if that rounds a NumPy array, what it lost."""
    given = arguments.array(name, value)
    high = arguments.reals(name, given)
    arrays = {operand: high.astype(wide_dtype(high))}
    if isinstance(given, np.ndarray) and given.dtype.itemsize > high.dtype.itemsize:
        with np.errstate(invalid="ignore"):
            low = (given - given.astype(np.float32)).astype(np.float32)
        if low.any():
            arrays[operand + reference.LOW] = jnp.asarray(low)
    return arrays


def _frequencies(name: str, value: Any, rotary_dim: int, room: int) -> Arrays:
    arrays = _widened("frequencies", name, value)
    given, pairs = arrays["frequencies"].shape, rotary_dim // 2
    if given == (pairs,):
        return arrays if pairs else {}
    fix = "Pass the frequencies alone, not a table of angles; map over several with jax.vmap"
    if len(given) != 1:
        fix = arguments.shape_fix(name, given, (pairs,), fix)
    elif 2 * given[0] <= room:
        fix = f"To rotate {2 * given[0]} features, pass rotary_dim={2 * given[0]}"
    else:
        fix = "Pass one for each pair that rotates, and not one for each feature"
    raise ValueError(
        f"{name} must have the shape {(pairs,)}, one for each pair of rotary_dim={rotary_dim} "
        f"features, but got {given}. {fix}."
    )


def checked_rotation(
    head_size: int,
    rotary_dim: Any,
    interleaved: Any,
    base: Any,
    frequencies: Any,
    prefix: str = "",
    start: int = 0,
) -> tuple[reference.Options, Arrays]:
    """The options, and the operands that hold any frequencies. The caller's names for
    `interleaved`, `base` and `frequencies` begin with `prefix`."""
    rotary_dim = arguments.integer("rotary_dim", head_size if rotary_dim is None else rotary_dim)
    if rotary_dim % 2 or not 0 <= rotary_dim <= head_size:
        raise ValueError(
            f"rotary_dim must be even and between 0 and the head size, {head_size}, but got "
            f"{rotary_dim}. Pass the number of leading features to rotate, twice that of the pairs."
        )
    if arguments.number(f"{prefix}base", base) <= 0:
        raise ValueError(
            f"{prefix}base must be positive, but got {base}. Pass the model's rope_theta."
        )
    interleaved = arguments.flag(f"{prefix}interleaved", interleaved)
    options, name = reference.Options(rotary_dim, interleaved, float(base)), f"{prefix}frequencies"
    if frequencies is None:
        return options, {}
    if base != reference.DEFAULT_BASE:
        raise ValueError(
            f"{name} replaces {prefix}base, but got both, with {prefix}base={base}. "
            "Leave one of them out."
        )
    return options, _frequencies(name, frequencies, rotary_dim, head_size - start)


def checked_features(head_size: int, rotary_dim: Any, rotary_start: Any) -> tuple[Any, int]:
    """`rotary_dim`, by default all features from the start on, and `rotary_start`."""
    start = arguments.integer("rotary_start", rotary_start)
    if start == 0:
        return rotary_dim, 0
    count = arguments.integer("rotary_dim", head_size - start if rotary_dim is None else rotary_dim)
    if not 0 <= start <= head_size - max(count, 0):
        raise ValueError(
            f"The features that rotate must lie within the head size, {head_size}, but got "
            f"rotary_start={start} and rotary_dim={rotary_dim}. To rotate the last R features, "
            f"pass rotary_start={head_size} - R alone."
        )
    return count, start if count else 0


def checked_axes(axes: Any, rotary_dim: int) -> tuple[int, ...] | None:
    if axes is None:
        return None
    axes = axes.tolist() if isinstance(axes, np.ndarray) else axes
    if not isinstance(axes, Sequence) or not all(map(arguments.is_python_int, axes)):
        raise TypeError(
            f"axes must be a sequence of Python ints, but got {axes!r}. Pass a tuple; under "
            "jax.jit, close over it or name it in static_argnames."
        )
    if len(axes) != rotary_dim // 2:
        raise ValueError(
            f"axes must have {rotary_dim // 2} entries, one for each pair of rotary_dim="
            f"{rotary_dim} features, but got {len(axes)}. For sections such as (16, 24, 24), "
            "pass np.repeat(range(3), sections)."
        )
    return tuple(map(int, axes))


def _count_axes(shape: tuple[int, ...], tokens: tuple[int, ...], axes: tuple[int, ...]) -> int:
    """`A`, once the positions are known to fit."""
    if shape[-2:-1] != tokens[-1:]:
        raise ValueError(
            f"Beside axes, positions must be [B, T, A] or [T, A] with T = {tokens[-1]}, but got "
            f"the shape {shape}. Put each token's coordinates last, as jnp.stack(..., -1) does."
        )
    if shape[-1] == 0 or not all(0 <= axis < shape[-1] for axis in axes):
        raise ValueError(
            f"axes must lie in [0, {shape[-1]}) for positions of the shape {shape}, but got "
            f"{sorted(set(axes))}. Pass each pair's index into their last axis."
        )
    return shape[-1]


def _positions(value: Any, tokens: tuple[int, ...], axes: tuple[int, ...] | None) -> Arrays:
    value = arguments.array("positions", value)
    if jnp.issubdtype(value.dtype, jnp.integer):
        arrays = {"positions": arguments.saturated_int32("positions", value)}
    else:
        arrays = _widened("positions", "positions", value)
    shape, layout = tokens, "[B, T]"
    if axes is not None:
        shape, layout = (*tokens, _count_axes(value.shape, tokens, axes)), "[B, T, A]"
    elif value.shape[-1:] != tokens[-1:]:
        raise ValueError(
            f"positions must be [B, T] or [T] with T = {tokens[-1]}, but got the shape "
            f"{value.shape}. Pass one for each token, such as start[:, None] + jnp.arange(T)."
        )
    return {k: arguments.broadcastable("positions", x, shape, layout) for k, x in arrays.items()}


def angles(
    tokens: tuple[int, ...], positions: Any, frequencies: Arrays, axes: tuple[int, ...] | None
) -> Arrays:
    """The operands that give the angles, with an axis for each of the tokens'."""
    shared = {name: arguments.with_batch_axes(x, len(tokens)) for name, x in frequencies.items()}
    return _positions(positions, tokens, axes) | shared


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = reference.DEFAULT_BASE,
    frequencies: ArrayLike | None = None,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    axes: Sequence[int] | np.ndarray | None = None,
    interleaved: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """Rotary position embeddings: rotates pair `i` of each head by `position * frequencies[i]`.

    The angles are not rounded to float32, so they are as accurate at position 1,000,000 as at 1.
    NumPy's float64 `frequencies` and `positions` keep their accuracy too, even without
    `jax_enable_x64`. Close over such an array: as an argument of `jax.jit`, or in `jnp.asarray`,
    JAX rounds it to float32 first.

    Every floating array gets a gradient. The kernels take bfloat16, float16 and float32, head
    sizes up to 4,096, and up to 128 positions a token.

    Args:
        x: `[..., T, H, D]`.
        positions: `[..., T]` or `[T]`, and beside `axes` `[..., T, A]` or `[T, A]`. Integers or
            floats, of either sign.
        base: RoPE's theta. Pair `i` has the frequency `base ** (-2 * i / rotary_dim)`.
        frequencies: `[rotary_dim / 2]`, in place of `base`. Pass only one of the two.
        rotary_dim: How many features rotate, by default all from `rotary_start` on. Even.
        rotary_start: The first feature that rotates, as in MLA, whose heads end with those.
        axes: A Python int for each pair, which picks its position from the last axis of
            `positions`, as in M-RoPE for images and video.
        interleaved: The pairs are `(2i, 2i + 1)`, as in GPT-J, and not `(i, i + rotary_dim / 2)`,
            as in GPT-NeoX and Hugging Face's Llama. Both count from `rotary_start`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        ```python
        x, positions = jax.random.normal(jax.random.key(0), (8, 2, 32)), 1_000_000 + jnp.arange(8)
        rotated = jk.rope(x, positions)
        assert jnp.allclose(jk.rope(rotated, -positions), x, atol=1e-4)
        ```
    """
    implementation = arguments.implementation(implementation)
    x = arguments.floats("x", x)
    arguments.require_axes("x", x, 3, "[..., T, H, D]")
    rotary_dim, start = checked_features(x.shape[-1], rotary_dim, rotary_start)
    options, rates = checked_rotation(
        x.shape[-1], rotary_dim, interleaved, base, frequencies, start=start
    )
    axes = checked_axes(axes, options.rotary_dim)
    options = dataclasses.replace(options, rotary_start=start or None, axes=axes)
    operands = {"x": x} | angles(x.shape[:-2], positions, rates, axes)
    operation = _ROPE if axes is None else with_position_axes(_ROPE)
    return pairing.apply(operation, operands, options, implementation, ("out",))[0]

"""`rope_qkv`: the public function and the declaration of its primitives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, partitioning, primitive
from jaxkern._mechanism.declaration import GRAD, Arrays, Implementation, Operation
from jaxkern._ops.common import arguments
from jaxkern._ops.pointwise import rope_buffers
from jaxkern._ops.pointwise.reference import rope_qkv as reference
from jaxkern._ops.pointwise.reference.rope import DEFAULT_BASE
from jaxkern._ops.pointwise.reference.rope import Options as Rotation
from jaxkern._ops.pointwise.rope import (
    AXES,
    EQUAL_GRADS,
    angles,
    backward_pass,
    checked_axes,
    checked_features,
    checked_rotation,
    forward_pass,
    rope,
    saved,
    uncovered,
    with_position_axes,
)
from jaxkern._ops.rowwise import rms_norm

_PARTS = ("query", "key", "value")

# Tokens count as a batch axis.
_ROPE_QKV = primitive.register(
    Operation(
        name="rope_qkv",
        forward=forward_pass("jaxkern_rope_qkv_forward", reference.forward),
        backward=backward_pass("jaxkern_rope_qkv_backward", reference.backward),
        axes={
            "qkv": "groups all_heads head_size",
            "query": "groups query_heads head_size",
            "key": "groups key_heads head_size",
            "value": "groups key_heads head_size",
            **AXES,
        },
        independent={"groups"},
        broadcast=AXES,
        equal_grads=EQUAL_GRADS,
        results=lambda operands, options: dict.fromkeys(_PARTS, operands["qkv"].dtype),
        saved=saved,
        recomputes=True,
        required={*_PARTS, *(name + GRAD for name in ("qkv", *_PARTS))},
        uncovered=functools.partial(uncovered, head_axes=2),
        attributes=lambda options: rope_buffers.attributes(options.rotation),
    )
)


@functools.cache
def _for_group_of(query_heads: int, key_heads: int) -> Operation:
    sizes = {"query_heads": query_heads, "key_heads": key_heads}
    return dataclasses.replace(
        _ROPE_QKV, fixed_sizes=sizes | {"all_heads": query_heads + 2 * key_heads}
    )


def checked_groups(groups: Any, heads: int, key_heads: int) -> int:
    groups = arguments.count("groups", groups)
    if heads % groups or key_heads % groups:
        raise ValueError(
            f"groups must divide the {heads} query heads and the {key_heads} key heads, but got "
            f"{groups}. Pass 1 if all query heads come first, or {key_heads} if each key follows "
            "its queries."
        )
    return groups


def checked_qk_norm(head_size: int, query: Any, key: Any, epsilon: Any) -> tuple[Arrays, float]:
    """The scales that are given, under their arguments' names, and the epsilon."""
    given = {"query_norm_scale": query, "key_norm_scale": key}
    scales = {name: arguments.reals(name, x) for name, x in given.items() if x is not None}
    for name, scale in scales.items():
        fix = "For a norm over all heads together, apply rms_norm to the projection"
        arguments.require_shape(name, scale, (head_size,), "one for each feature of a head", fix)
    return scales, arguments.non_negative("norm_epsilon", epsilon)


def rope_qkv(
    qkv: ArrayLike,
    positions: ArrayLike,
    *,
    heads: int,
    key_heads: int | None = None,
    groups: int = 1,
    base: float = DEFAULT_BASE,
    frequencies: ArrayLike | None = None,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    axes: Sequence[int] | np.ndarray | None = None,
    interleaved: bool = False,
    query_norm_scale: ArrayLike | None = None,
    key_norm_scale: ArrayLike | None = None,
    norm_epsilon: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits a QKV projection into queries, keys and values, and applies `rope` to the first two.

    That takes one pass over memory, forward and backward, where XLA would copy each slice first.
    A QK norm takes two more over the queries and keys.
    Accuracy, gradients, and the kernels' dtypes and limits are as in `rope`.

    | `groups` | The last axis of `qkv` holds |
    |---|---|
    | 1 | All query heads, then the keys', then the values' |
    | `K` | Each KV head's queries, then its key and its value, as in Megatron-LM and Falcon |
    | Any divisor of `H` and `K` | So many equal pieces, each in the first order |

    Args:
        qkv: `[..., T, (H + 2K) * D]`.
        positions: `[..., T]` or `[T]`, and beside `axes` `[..., T, A]` or `[T, A]`. Integers or
            floats, of either sign.
        heads: `H`, the number of query heads.
        key_heads: `K`, the number of KV heads, which is smaller under GQA. By default `H`.
        groups: The order of the last axis, as above. Devices that hold whole groups exchange
            nothing.
        base: RoPE's theta. Pair `i` has the frequency `base ** (-2 * i / rotary_dim)`.
        frequencies: `[rotary_dim / 2]`, in place of `base`. Pass only one of the two.
        rotary_dim: How many of each head's features rotate, by default all from `rotary_start` on.
            It must be even.
        rotary_start: The first feature that rotates, as in MLA, whose heads end with those.
        axes: A Python int for each pair, which picks its position from the last axis of
            `positions`, as in M-RoPE for images and video.
        interleaved: The pairs are `(2i, 2i + 1)`, and not `(i, i + rotary_dim / 2)`.
        query_norm_scale: `[D]`. Applies `rms_norm` to each query head before `rope` (QK norm).
        key_norm_scale: `[D]`, the same for the keys.
        norm_epsilon: Of both norms.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The query, `[..., T, H, D]`, and the key and the value, `[..., T, K, D]`.

    Example:
        ```python
        qkv = jax.random.normal(jax.random.key(0), (8, (4 + 2 * 2) * 16))  # T=8, H=4, K=2, D=16
        query, key, value = jk.rope_qkv(qkv, jnp.arange(8), heads=4, key_heads=2)
        heads = qkv.reshape(8, -1, 16)
        assert jnp.allclose(key, jk.rope(heads[:, 4:6], jnp.arange(8)), atol=1e-5)
        assert (value == heads[:, 6:]).all()
        ```
    """
    implementation = arguments.implementation(implementation)
    qkv = arguments.floats("qkv", qkv)
    arguments.require_axes("qkv", qkv, 2, "[..., T, (H + 2K) * D]")
    heads = arguments.count("heads", heads)
    key_heads = heads if key_heads is None else arguments.count("key_heads", key_heads)
    groups, all_heads = checked_groups(groups, heads, key_heads), heads + 2 * key_heads
    head_size, rest = divmod(qkv.shape[-1], all_heads)
    if rest:
        raise ValueError(
            f"the last axis of qkv must be (H + 2K) * D, a multiple of {all_heads} for "
            f"heads={heads} and key_heads={key_heads}, but got the shape {qkv.shape}. Pass the "
            "numbers of heads that the projection was built for."
        )
    rotary_dim, start = checked_features(head_size, rotary_dim, rotary_start)
    rotation, rates = checked_rotation(
        head_size, rotary_dim, interleaved, base, frequencies, start=start
    )
    operands = {"qkv": partitioning.unflatten(qkv, -1, (groups, all_heads // groups, head_size))}
    scales, epsilon = checked_qk_norm(head_size, query_norm_scale, key_norm_scale, norm_epsilon)
    axes = checked_axes(axes, rotation.rotary_dim)
    rotation = dataclasses.replace(rotation, rotary_start=start or None, axes=axes)
    if scales:
        rotation, rates = Rotation(0, axes=None if axes is None else ()), {}
    operands |= angles(qkv.shape[:-1], positions, rates, axes)
    options = reference.Options(rotation, heads // groups, key_heads // groups)
    operation = _for_group_of(options.query_heads, options.key_heads)
    operation = operation if axes is None else with_position_axes(operation)
    parts = pairing.apply(operation, operands, options, implementation, _PARTS)
    query, key, value = map(reference.ungrouped, parts)
    if not scales:
        return query, key, value

    def finish(x: jax.Array, name: str) -> jax.Array:
        if name in scales:
            x = rms_norm(x, scales[name], epsilon=epsilon, implementation=implementation)
        how: dict[str, Any] = {"base": base, "frequencies": frequencies, "axes": axes}
        how |= {"rotary_dim": rotary_dim, "rotary_start": start}
        return rope(x, positions, **how, interleaved=interleaved, implementation=implementation)

    return finish(query, "query_norm_scale"), finish(key, "key_norm_scale"), value

"""Makes a pass of a function that composes GEMMs, for the kernels and for plain JAX alike."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism import dispatch
from jaxkern._mechanism.declaration import GRAD, Arrays, Body, Runner
from jaxkern._ops.gemm import block_scaled, kernels
from jaxkern._ops.gemm.quantized_stack import QuantizedStack, floats

# Its arrays have one leading axis of entries, of size 1 in weights that all share, and no axis of
# halves: that has joined the next. In a composite, a weight may be a `QuantizedStack`.
Composition = Callable[[Runner, Arrays, Any], Arrays]

KERNELS = (*kernels.KERNELS, *block_scaled.KERNELS)

_ALIGNED = ("features", "hidden", "outputs")


def bodies(
    composition: Composition, axes: Mapping[str, str], weights: Collection[str]
) -> tuple[Body, Body]:
    """The reference, and the composite, which pads sizes that the kernels do not take."""
    body = functools.partial(_run, composition, axes, weights)
    return (
        functools.partial(body, dispatch.in_plain_jax, 1),
        functools.partial(body, dispatch.on_gpu, kernels.ALIGNMENT),
    )


def _run(
    composition: Composition,
    axes: Mapping[str, str],
    weights: Collection[str],
    runner: Runner,
    alignment: int,
    operands: Arrays,
    options: Any,
) -> Arrays:
    def axes_of(name: str) -> list[str]:
        return axes[name.removesuffix(GRAD)].split()

    leading = {name: x.shape[: x.ndim - len(axes_of(name))] for name, x in operands.items()}
    batch = jnp.broadcast_shapes(*leading.values())
    is_shared = all(math.prod(leading[name]) == 1 for name in operands if name in weights)
    sizes = {
        axis: size
        for name, x in operands.items()
        for axis, size in zip(axes_of(name), x.shape[len(batch) :], strict=True)
    }
    padded = {x: n + -n % alignment if x in _ALIGNED else n for x, n in sizes.items()}
    padded = sizes if options.fp8 else padded

    def resized(x: jax.Array, name: str, to: dict[str, int]) -> jax.Array:
        shape = (*x.shape[: len(batch)], *(to[axis] for axis in axes_of(name)))
        changes = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
        return x if shape == x.shape else jax.lax.pad(x, jnp.zeros((), x.dtype), changes)

    def flattened(x: Any, name: str) -> Any:
        is_plain = math.prod(batch) == 1 and all(padded[k] == sizes[k] for k in axes_of(name))
        if isinstance(x, QuantizedStack) and (is_plain or options.fp8):
            return x.as_entries(leading[name] if is_shared else batch)
        x = resized(floats(x), name, padded)
        if not (is_shared and name in weights):
            x = jnp.broadcast_to(x, batch + x.shape[len(batch) :])
        x = jax.lax.collapse(x[None], 0, len(batch) + 1)
        return jax.lax.collapse(x, x.ndim - 2) if "halves" in axes_of(name) else x

    def restored(x: jax.Array, name: str) -> jax.Array:
        return resized(x.reshape(*batch, *(padded[axis] for axis in axes_of(name))), name, sizes)

    results = composition(runner, {k: flattened(x, k) for k, x in operands.items()}, options)
    return {name: restored(x, name) for name, x in results.items()}

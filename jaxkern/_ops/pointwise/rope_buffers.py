"""Adapts a rotation to the kernels, which turn a head's first features by one position a token."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism.declaration import Arrays, Attributes, Launch, Shaped
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.pointwise.reference import rope as reference
from jaxkern._ops.pointwise.reference.rope import Options


def attributes(options: Options) -> Attributes:
    return rows.attributes(dataclasses.replace(options, rotary_start=None, axes=None))


def adapted(launch: Launch, options: Options) -> Launch:
    if options.rotary_start:
        launch = _on_slice(launch, options)
    if options.axes is not None:
        launch = _with_angles(launch, options)
    return with_float64(launch)


def with_float64(launch: Launch) -> Launch:
    """The kernels take float64 positions and frequencies, even where the program has no others."""

    def launch_wide(operands: Arrays, wanted: Shaped) -> Arrays:
        wide = {name: x for name, x in operands.items() if not name.endswith(reference.LOW)}
        if len(wide) == len(operands):
            return launch(operands, wanted)
        with jax.enable_x64():
            for name, high in wide.items():
                if (low := operands.get(name + reference.LOW)) is not None:
                    wide[name] = high.astype(np.float64) + low.astype(np.float64)
            return launch(wide, wanted)

    return launch_wide


def _with_angles(launch: Launch, options: Options) -> Launch:
    """The kernels take frequencies for each token, as `vmap` needs. At position 1, those are its
    angles: a table that is small beside the heads, and as exact as the kernels' own product."""

    def launch_with_angles(operands: Arrays, wanted: Shaped) -> Arrays:
        given = reference.of_pairs(operands["positions"], options)
        rank = given.ndim - 1
        operands = operands | {"positions": jnp.ones((1,) * rank, np.int32)}
        if options.rotary_dim == 0:
            return launch(operands, wanted)
        with jax.enable_x64():
            positions = given.astype(np.float64)
            if given.dtype == np.int32:
                positions = jnp.where(reference.is_saturated(given), jnp.nan, positions)
            frequencies = operands.get("frequencies")
            if frequencies is None:
                frequencies = arguments.with_batch_axes(_default_frequencies(options), rank)
            return launch(operands | {"frequencies": positions * frequencies}, wanted)

    return launch_with_angles


def _default_frequencies(options: Options) -> jax.Array:
    """From float32 constants, since a program without `jax_enable_x64` would round a wider one."""
    exact = reference.default_frequencies(options)
    high = exact.astype(np.float32)
    low = (exact - high).astype(np.float32)
    return jnp.asarray(high).astype(np.float64) + jnp.asarray(low).astype(np.float64)


def _on_slice(launch: Launch, options: Options) -> Launch:
    def launch_on_slice(operands: Arrays, wanted: Shaped) -> Arrays:
        source, (result,) = "x" if "x" in operands else "out_grad", wanted
        part = operands[source][..., options.features]
        shape = jax.ShapeDtypeStruct(part.shape, part.dtype)
        rotated = launch(operands | {source: part}, {result: shape})[result]
        return {result: reference.with_rotated(operands[source], rotated, options)}

    return launch_on_slice

"""Adapts a rotation's options and angles to the kernels' attributes and buffers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism.declaration import Arrays, Attributes, Launch, Shaped
from jaxkern._ops.common import rows
from jaxkern._ops.pointwise.reference import rope as reference
from jaxkern._ops.pointwise.reference.rope import Options


def attributes(options: Options) -> Attributes:
    return rows.attributes(dataclasses.replace(options, axes=None))


def adapted(launch: Launch, options: Options) -> Launch:
    def launch_with_axes(operands: Arrays, wanted: Shaped) -> Arrays:
        if options.axes:
            return launch(operands | {"pair_axes": jnp.asarray(options.axes, np.int32)}, wanted)
        # No pair turns, and the kernels take no empty buffer.
        positions = jnp.zeros((1,) * (operands["positions"].ndim - 1), np.int32)
        return launch(operands | {"positions": positions}, wanted)

    return with_float64(launch if options.axes is None else launch_with_axes)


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

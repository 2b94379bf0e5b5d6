"""Meshes of CPU devices, and what a program holds once the compiler has partitioned it."""

import math
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxkern._mechanism import dispatch

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
auto_or_explicit = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])

_COLLECTIVE = r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def make_mesh(kind, shape=(2, 2)):
    kinds = kind if isinstance(kind, tuple) else (kind, kind)
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), kinds, devices=devices)


def place(mesh, arguments, specs):
    return jax.device_put(tuple(arguments), tuple(NamedSharding(mesh, spec) for spec in specs))


def _shapes(text):
    return [tuple(map(int, re.findall(r"\d+", x))) for x in re.findall(r"\w\[([\d,]*)\]", text)]


def collectives(text):
    """The kind and the number of elements of each array that a compiled program exchanges."""
    found = re.findall(_COLLECTIVE, text)
    return [(kind, math.prod(shape)) for types, kind in found for shape in _shapes(types)]


def partitioned_with_kernels(function, *arguments):
    """The compiled text of a program with the kernels' custom calls. It needs `extension`."""
    ffi_call = jax.ffi.ffi_call

    def under_another_name(name, *results, **options):
        # The CPU compiles only targets that it knows. The program never runs, so any will do.
        call = ffi_call("lapack_sgetrf_ffi", *results, **options)
        return lambda *operands, **attributes: call(*operands, kernel=name, **attributes)

    with (
        mock.patch.object(dispatch, "use_kernel", lambda *_: True),
        mock.patch.object(jax.ffi, "ffi_call", under_another_name),
    ):
        return jax.jit(lambda *xs: function(*xs)).lower(*arguments).compile().as_text()


def first_operands(text, name):
    """The shapes that the custom calls to one kernel read first, in such a text."""
    lines = (line for line in text.splitlines() if f'kernel = "{name}"' in line)
    return {_shapes(line.split("operand_layout_constraints=")[1])[0] for line in lines}

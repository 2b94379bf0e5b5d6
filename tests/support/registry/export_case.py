"""A program whose `jax.export` artifact is kept in `exports/`.

A stored artifact is never rewritten or deleted: a new call, buffer or attribute gets a new case.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

FOLDER = Path(__file__).parents[2] / "exports"


@dataclasses.dataclass(frozen=True)
class Export:
    function: Callable
    arrays: dict
    """The traced arguments. `_Random` stands for floats."""
    options: dict = dataclasses.field(default_factory=dict)
    has_backward: bool = True

    def arguments(self):
        rng = np.random.default_rng(0)

        def make(x):
            return rng.normal(size=x.shape).astype(x.dtype) if isinstance(x, _Random) else x

        return {name: make(x) for name, x in self.arrays.items()}

    def program(self, implementation):
        """Gives the results, and the gradient of every floating argument."""
        function = functools.partial(self.function, **self.options, implementation=implementation)

        def run(arrays):
            if not self.has_backward:
                return function(**arrays)
            floats = {k: x for k, x in arrays.items() if isinstance(self.arrays[k], _Random)}
            results, vjp = jax.vjp(lambda floats: function(**arrays | floats), floats)
            # A forward pass that is not differentiated has fewer results.
            return function(**arrays), vjp(jax.tree.map(_cotangent, results))

        return jax.jit(run)

    def export(self):
        checks = jk.export_checks()
        exporter = jax.export.export(
            self.program("cuda"), platforms=["cuda"], disabled_checks=checks
        )
        return exporter(self.arguments())


def _cotangent(result):
    """Irregular values, since a norm's or a rotation's gradient along its own result is zero."""
    index = jnp.arange(1, result.size + 1).reshape(result.shape)
    return ((index * index % 61 - 30) / 16).astype(result.dtype)


_Random = jax.ShapeDtypeStruct
forward_only = functools.partial(Export, has_backward=False)


def bf16(*shape):
    return _Random(shape, jnp.bfloat16)


def f32(*shape):
    return _Random(shape, jnp.float32)


def ints(*values):
    return np.array(values, np.int32)


def mask_of(*shape):
    return np.arange(np.prod(shape)).reshape(shape) % 5 != 3


ACTIVATIONS = bf16(2, 3, 32)
HEADS = bf16(2, 3, 4, 16)

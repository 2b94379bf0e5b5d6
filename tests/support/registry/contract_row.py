"""What the contract and sharding suites need to know of a call."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    """From floating arrays and `implementation` to a tuple of arrays."""
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple
    specs: tuple[P, ...]
    """A layout of the arguments over "data" and "model" that needs no gather."""
    result_specs: tuple[P, ...]
    custom_calls: tuple[str, ...] = ()
    """The forward calls and then any backward call, or nothing if no kernel covers the row."""
    backward_calls: tuple[str, ...] = ()
    """Those of a backward pass of several kernels. Only the first call's shard is then known."""
    result_dtype: object = None
    """The first result's, if not the first argument's."""
    kernel_shard: tuple[int, ...] | None = None
    """The shape that the first custom call reads under `specs`, if not the first argument's."""
    backward_shard: tuple[int, ...] | None = None
    """The same for the backward call, where that differs."""
    is_fp8: bool = False
    """Then it has no float64, and runs on the CPU: a kernel's last bit may change a code."""

    @property
    def calls_with_known_shards(self):
        return self.custom_calls[:1] if self.backward_calls else self.custom_calls

    def shard_read_by(self, name):
        return (name.endswith("_backward") and self.backward_shard) or self.kernel_shard

    @property
    def dtype(self):
        return self.dtypes[0]

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return tuple(np.asarray(rng.standard_normal(shape)).astype(dtype) for shape, dtype in pairs)

    def bound(self, implementation):
        chosen = implementation if self.custom_calls or implementation == "xla" else None
        return functools.partial(self.function, implementation=chosen)


def both_passes(function):
    """A function of the same arguments that gives the results and every gradient."""

    def run(*arguments):
        results, vjp = jax.vjp(function, *arguments)
        return results, vjp(jax.tree.map(jnp.cos, results))

    return run


@functools.cache
def plain(row: Row, implementation: str | None) -> Callable:
    """Both passes under no other transformation, compiled once for all tests."""
    return jax.jit(both_passes(row.bound(implementation)))


def both_calls(name):
    return f"jaxkern_{name}_forward", f"jaxkern_{name}_backward"

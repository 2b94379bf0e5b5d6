"""Runs a function with its results and its scratch memory on top of a chosen byte."""

import time

import jax
import numpy as np

# The allocator rounds sizes up to this. Unfilled, the rest of a block would stay clean.
_GRAIN = 256


def _filled(shape, dtype, byte):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return jax.device_put(np.full(count, byte, np.uint8).view(dtype).reshape(shape))


def _bytes_in_use(device):
    return (device.memory_stats() or {}).get("bytes_in_use", 0)


def _soil_next_allocation(device, size, byte):
    """The allocator picks the best fit, so the next request of this size gets one of these."""
    before = _bytes_in_use(device)
    size += -size % _GRAIN
    # XLA may first take a few bytes for a table of the results.
    sizes = (size, _GRAIN, size, size)
    for block in jax.block_until_ready([_filled(x, np.uint8, byte) for x in sizes]):
        block.delete()
    # A transfer lets go of its buffer a moment after it has ended.
    deadline = time.monotonic() + 0.1
    while _bytes_in_use(device) > before and time.monotonic() < deadline:
        time.sleep(1e-4)


def compile_over_dirt(function, arguments, compiler_options):
    """A function from a byte to the results, on the host. The arguments are on the device."""
    inner = jax.jit(function)
    shapes = jax.tree.leaves(inner.eval_shape(*arguments))
    # Each result takes over a donated array of its own type, which leaves XLA one allocation.
    outer = jax.jit(lambda _, xs: inner(*xs), donate_argnums=0, keep_unused=True)
    program = outer.lower(shapes, arguments).compile(compiler_options)
    scratch = program.memory_analysis().temp_size_in_bytes

    def run(byte):
        donors = jax.block_until_ready([_filled(x.shape, x.dtype, byte) for x in shapes])
        _soil_next_allocation(*donors[0].devices(), scratch, byte)
        return jax.device_get(program(donors, arguments))

    return run

"""Grows a small problem past the sizes at which an index or a grid overflows."""

import jax
import jax.numpy as jnp

# A tenth lies past the limit, so a sum that stopped there would show.
ENTRIES, ELEMENTS = 72_000, 2**31 * 11 // 10


def both_passes(problem, arrays, implementation):
    # The results serve as their own cotangents, which saves memory.
    results, vjp = problem.forward(arrays, implementation)
    return jax.tree.leaves((results, vjp and vjp(results)))


def repeated(x, copies, axis=0):
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spread = jnp.broadcast_to(
        x.reshape(*before, 1, -1, *after), (*before, copies, x.shape[axis], *after)
    )
    return spread.reshape(*before, -1, *after)

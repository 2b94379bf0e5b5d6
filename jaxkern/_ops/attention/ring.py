"""Passes KV shards around a mesh axis (context parallelism), as far as the mask reaches."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays
from jaxkern._numerics import wide_dtype
from jaxkern._ops.attention.reference.attention import Options
from jaxkern._ops.common.arguments import INT32_MAX, INT32_MIN

# From a shard and the offset of this device's queries against it: the results that stay on the
# device, and those that belong to the shard.
Visit = Callable[[Arrays, jax.Array], tuple[Arrays, Arrays]]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Devices that each hold `queries` consecutive queries and `keys` consecutive keys."""

    axis_name: Hashable
    size: int
    queries: int
    keys: int
    options: Options

    def offset(self, device: Any, owner: Any) -> Any:
        """The `query_offset` of a device's queries against the keys of their owner."""
        return device * self.queries - owner * self.keys

    def visible_offsets(self) -> tuple[int, int]:
        """The least and greatest offset at which any query of a block sees any key."""
        left, right = self.options.window or (None, None)
        right = 0 if self.options.is_causal else right
        return (
            INT32_MIN if right is None else max(1 - self.queries - right, INT32_MIN),
            INT32_MAX if left is None else min(self.keys - 1 + left, INT32_MAX),
        )

    def legs(self) -> list[tuple[int, int]]:
        """The direction and number of hops of each trip that a shard makes from its owner."""
        if not self.queries or not self.keys:
            return []
        least, greatest = self.visible_offsets()
        onward = back = 0
        for device in range(self.size):
            first = max(-((greatest - self.offset(device, 0)) // self.keys), 0)
            last = min((self.offset(device, 0) - least) // self.keys, self.size - 1)
            if first <= last:
                onward, back = max(onward, device - first), max(back, last - device)
        # A shard that goes far enough onward reaches the devices behind its owner too.
        back = min(back, self.size - 1 - onward)
        return [(direction, hops) for direction, hops in ((1, onward), (-1, back)) if hops]

    def shift(self, arrays: Arrays, distance: int) -> Arrays:
        pairs = [(i, (i + distance) % self.size) for i in range(self.size)]
        return {name: jax.lax.ppermute(x, self.axis_name, pairs) for name, x in arrays.items()}


def _widen(arrays: Arrays) -> Arrays:
    return {name: x.astype(wide_dtype(x)) for name, x in arrays.items()}


def _add(total: Arrays, part: Arrays) -> Arrays:
    return {name: x + part[name].astype(x.dtype) for name, x in total.items()}


def zeros_like(arrays: Arrays) -> Arrays:
    return {name: jnp.zeros_like(x) for name, x in arrays.items()}


class Reduction(NamedTuple):
    """How the results of visits become one total, in float32 or wider. By default, their sum."""

    start: Callable[[Arrays], Arrays] = _widen
    combine: Callable[[Arrays, Arrays], Arrays] = _add
    empty_like: Callable[[Arrays], Arrays] = zeros_like
    """What stands in for the results of a fully masked shard."""


def circulate(
    ring: Ring, shard: Arrays, own: tuple[Arrays, Arrays], visit: Visit, reduction: Reduction
) -> tuple[Arrays, Arrays]:
    """Visits each other shard that this device's queries can see. `own` is from its own `shard`.

    Returns the reduction of what stayed here, and the sum of what all devices found for this
    device's shard. No visit waits for a transfer of its own step.
    """
    start, combine, empty_like = reduction
    totals = start(own[0]), _widen(own[1])
    if not any(x.size for x in jax.tree.leaves(own)):
        return totals
    least, greatest = ring.visible_offsets()
    device = jax.lax.axis_index(ring.axis_name)

    def nothing() -> tuple[Arrays, Arrays]:
        return empty_like(own[0]), zeros_like(own[1])

    def step(held: Arrays, totals: Any, direction: int, hop: Any) -> tuple[Arrays, Arrays]:
        offset = ring.offset(device, (device - direction * hop) % ring.size)
        if (least, greatest) == (INT32_MIN, INT32_MAX):
            kept, carried = visit(held, offset)
        else:
            is_visible = (least <= offset) & (offset <= greatest)
            kept, carried = jax.lax.cond(is_visible, lambda: visit(held, offset), nothing)
        # A shard's sum follows one step behind it, so that it travels during this visit.
        return combine(totals[0], kept), _add(ring.shift(totals[1], direction), carried)

    for direction, hops in ring.legs():

        def send_and_step(state: Any, hop: jax.Array, direction: int = direction) -> Any:
            held, totals = state
            return (ring.shift(held, direction), step(held, totals, direction, hop)), None

        # A loop, since the compiler could run unrolled transfers first and hold every shard.
        state = ring.shift(shard, direction), totals
        if hops > 1:
            state, _ = jax.lax.scan(send_and_step, state, jnp.arange(1, hops, dtype=jnp.int32))
        kept, carried = step(*state, direction, hops)
        totals = kept, ring.shift(carried, -direction * hops)
    return totals

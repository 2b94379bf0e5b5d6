"""Passes KV shards around a mesh axis (context parallelism), as far as the mask reaches."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism.declaration import Arrays
from jaxkern._numerics import wide_dtype
from jaxkern._ops.attention import zigzag
from jaxkern._ops.attention.reference.attention import Options
from jaxkern._ops.common.arguments import INT32_MAX, INT32_MIN

# One entry for each chunk that a device holds.
Chunks = list[Arrays]
# From the number of a chunk of this device's queries, a KV chunk, and the offset between them: the
# results that stay on the device, and those that belong to the KV chunk.
Visit = Callable[[int, Arrays, jax.Array], tuple[Arrays, Arrays]]


class Block(NamedTuple):
    """One of a device's chunks of queries against one of a shard's KV chunks."""

    query_chunk: int
    key_chunk: int
    is_certain: bool
    """Whether every device has to compute it, so that none need ask."""


@dataclasses.dataclass(frozen=True)
class Ring:
    """Devices that each hold one chunk of consecutive tokens, or two in a zigzag."""

    axis_name: Hashable
    size: int
    queries: int
    """In a chunk, like `keys`."""
    keys: int
    options: Options
    chunks: int = 1

    def offset(self, device: Any, owner: Any, query_chunk: int = 0, key_chunk: int = 0) -> Any:
        """The `query_offset` of a chunk of a device's queries against one of the owner's keys."""
        first_query = zigzag.chunks_of(device, self.size)[query_chunk] * self.queries
        return first_query - zigzag.chunks_of(owner, self.size)[key_chunk] * self.keys

    def diagonal_offset(self, chunk: int) -> jax.Array | None:
        """That of this device's queries against its keys of the same chunk. None if always 0."""
        if self.queries == self.keys:
            return None
        device = jax.lax.axis_index(self.axis_name)
        return self.offset(device, device, chunk, chunk)

    def visible_offsets(self) -> tuple[int, int]:
        """The least and greatest offset at which any query of a block sees any key."""
        left, right = self.options.window or (None, None)
        right = 0 if self.options.is_causal else right
        return (
            INT32_MIN if right is None else max(1 - self.queries - right, INT32_MIN),
            INT32_MAX if left is None else min(self.keys - 1 + left, INT32_MAX),
        )

    def is_visible(self, offset: Any) -> Any:
        least, greatest = self.visible_offsets()
        return (least <= offset) & (offset <= greatest)

    def blocks(self, distances: Sequence[int]) -> list[Block]:
        """Those that any device sees of the shards that have come these distances onward."""
        if not self.queries or not self.keys:
            return []
        device = np.arange(self.size)[:, None]
        owner = (device - np.array(distances)) % self.size
        seen = {x: self.is_visible(self.offset(device, owner, *x)) for x in self._pairs()}
        return [Block(*pair, bool(x.all())) for pair, x in seen.items() if x.any()]

    def legs(self) -> list[tuple[int, int]]:
        """The direction and number of hops of each trip that a shard makes from its owner."""
        if not self.queries or not self.keys:
            return []
        device, owner = np.ogrid[: self.size, : self.size]
        seen = sum(self.is_visible(self.offset(device, owner, *x)) for x in self._pairs())
        distances = np.where(seen, device - owner, 0)
        onward = int(distances.max())
        # A shard that goes far enough onward reaches the devices behind its owner too.
        back = min(-int(distances.min()), self.size - 1 - onward)
        return [(direction, hops) for direction, hops in ((1, onward), (-1, back)) if hops]

    def shift(self, chunks: Chunks, distance: int) -> Chunks:
        pairs = [(i, (i + distance) % self.size) for i in range(self.size)]
        return jax.tree.map(lambda x: jax.lax.ppermute(x, self.axis_name, pairs), chunks)

    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.chunks), range(self.chunks)))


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
    ring: Ring,
    shard: Chunks,
    diagonal: Sequence[tuple[Arrays, Arrays]],
    visit: Visit,
    reduction: Reduction,
) -> tuple[Chunks, Chunks]:
    """Visits each block that this device's queries can see, but for those in `diagonal`.

    That holds the results of each chunk of queries against the same chunk of the own `shard`.
    Returns the reduction of what stayed here, and the sum of what all devices found for this
    device's shard. No visit waits for a transfer of its own step.
    """
    start, combine, empty_like = reduction
    kept, carried = [start(x) for x, _ in diagonal], [_widen(x) for _, x in diagonal]
    if not any(x.size for x in jax.tree.leaves(diagonal)):
        return kept, carried
    device = jax.lax.axis_index(ring.axis_name)

    def nothing() -> tuple[Arrays, Arrays]:
        return empty_like(diagonal[0][0]), zeros_like(diagonal[0][1])

    def add_blocks(
        blocks: list[Block], distance: Any, held: Chunks, kept: Chunks, carried: Chunks
    ) -> tuple[Chunks, Chunks]:
        kept, carried = list(kept), list(carried)
        for i, j, is_certain in blocks:
            offset = ring.offset(device, (device - distance) % ring.size, i, j)
            run = functools.partial(visit, i, held[j], offset)
            found = run() if is_certain else jax.lax.cond(ring.is_visible(offset), run, nothing)
            kept[i], carried[j] = combine(kept[i], found[0]), _add(carried[j], found[1])
        return kept, carried

    def travel(direction: int, hops: int, kept: Chunks, carried: Chunks) -> tuple[Chunks, Chunks]:
        blocks = ring.blocks([direction * hop for hop in range(1, hops + 1)])

        def step(hop: Any, held: Chunks, kept: Chunks, carried: Chunks) -> tuple[Chunks, Chunks]:
            # A shard's sum follows one step behind it, so that it travels during this visit.
            return add_blocks(blocks, direction * hop, held, kept, ring.shift(carried, direction))

        def send_and_step(state: Any, hop: jax.Array) -> Any:
            return (ring.shift(state[0], direction), *step(hop, *state)), None

        # A loop, since the compiler could run unrolled transfers first and hold every shard.
        state = ring.shift(shard, direction), kept, carried
        if hops > 1:
            state, _ = jax.lax.scan(send_and_step, state, jnp.arange(1, hops, dtype=jnp.int32))
        kept, carried = step(hops, *state)
        return kept, ring.shift(carried, -direction * hops)

    off_diagonal = [x for x in ring.blocks([0]) if x.query_chunk != x.key_chunk]
    kept, carried = add_blocks(off_diagonal, 0, shard, kept, carried)
    for direction, hops in ring.legs():
        kept, carried = travel(direction, hops, kept, carried)
    return kept, carried

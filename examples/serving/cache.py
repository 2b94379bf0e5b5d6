"""The keys and values of a batch of sequences, and the pool that their pages come from."""

import math
from typing import NamedTuple

import jax

NO_PAGE = -1

# Separate arrays: a slice of a stacked cache would be copied on its way to a kernel.
Layers = list[tuple[jax.Array, jax.Array]]


class Cache(NamedTuple):
    layers: Layers
    lengths: jax.Array
    page_table: jax.Array | None = None  # Without one, each sequence has one block.


class PagePool:
    """Which pages are free. Their old contents need no clearing."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.free = list(range(pages))

    def pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)

    def allocate(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(self.pages_for(tokens))]

    def release(self, pages: list[int]) -> None:
        self.free += pages

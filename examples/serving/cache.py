"""The keys and values of a batch of sequences, in one block each or in pages."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

NO_PAGE = -1


class Cache(NamedTuple):
    # Separate arrays: a slice of a stacked cache would be copied on its way to a kernel.
    layers: list[tuple[jax.Array, jax.Array]]
    lengths: jax.Array
    page_table: jax.Array | None = None


def deal_pages(capacities: Sequence[int], page_size: int) -> np.ndarray:
    """A page table that gives each sequence what it needs, a page to each in turn."""
    counts = -(-np.asarray(capacities) // page_size)
    needed = np.arange(counts.max())[:, None] < counts
    numbers = needed.cumsum().reshape(needed.shape) - 1
    return np.where(needed, numbers, NO_PAGE).T.astype(np.int32)

"""Packed tokens, `[..., N, H, D]` beside `new_lengths` `[..., B]`, and how to cut them into pieces.

A piece is a run of one sequence's tokens. Taken as a sequence of its own, it makes a packed call an
ordinary one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Pieces(NamedTuple):
    """Each field but the last is `[pieces]`. Those in use come first, in the tokens' order."""

    owners: jax.Array
    """The sequence, counted through all leading axes. Any one for padding."""
    offsets: jax.Array
    """How many of its tokens come before the piece."""
    first_tokens: jax.Array
    counts: jax.Array
    is_padding: jax.Array
    is_spoiled: jax.Array
    """Whether it is the padding of a call with bad counts, in which all tokens are."""
    in_use: jax.Array

    def take(self, array: jax.Array) -> jax.Array:
        """From each sequence's entry to each piece's. One that all share stays one."""
        if array.shape[0] == 0:
            return jnp.zeros_like(array, shape=self.owners.shape + array.shape[1:])
        return array if array.shape[0] == 1 else array.at[self.owners].get(mode="clip")

    def each(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.take(array), self.owners.shape + array.shape[1:])


class Packing(NamedTuple):
    """Runs of tokens, `[entries, B + 1]`. Entries come from `vmap`, and each ends in padding."""

    runs: jax.Array
    starts: jax.Array
    is_bad: jax.Array
    tokens: int

    @classmethod
    def of(cls, new_lengths: jax.Array, tokens: int) -> "Packing":
        counts = jax.lax.collapse(new_lengths[None], 0, -1)
        # The first sum that exceeds the tokens has not wrapped yet.
        too_many = jnp.cumsum(counts.clip(0, tokens + 1), 1) > tokens
        is_bad = ((counts < 0) | too_many).any(1, keepdims=True)
        counts = jnp.where(is_bad, 0, counts)
        runs = jnp.concatenate([counts, tokens - counts.sum(1, counts.dtype, keepdims=True)], 1)
        return cls(runs, jnp.cumsum(runs).reshape(runs.shape) - runs, is_bad, tokens)

    @classmethod
    def even(cls, sequences: int, tokens: int) -> "Packing":
        """That of an array `[B, T, ...]` whose first axes are joined."""
        return cls.of(jnp.full(sequences, tokens, jnp.int32), sequences * tokens)

    @property
    def counts(self) -> jax.Array:
        """Of each sequence. All are 0 in an entry with a bad one."""
        return self.runs[:, :-1].ravel()

    @property
    def first_tokens(self) -> jax.Array:
        return self.starts[:, :-1].ravel()

    def cut(self, size: int, longer_than: int = 0, most: int | None = None) -> Pieces:
        """Into pieces of up to `size` tokens: the padding, and the sequences of more tokens than
        `longer_than`. With a size of 1, piece `i` is token `i`."""
        entries, width = self.runs.shape
        if size == 1:
            most = entries * self.tokens
        elif most is None:
            cut_runs = jax.core.min_dim(width - 1, self.tokens // (longer_than + 1)) + 1
            most = entries * ((self.tokens + cut_runs * (size - 1)) // size)
        is_padding = jnp.arange(width) == width - 1
        runs = jnp.where((self.runs > longer_than) | is_padding[None], self.runs, 0).ravel()
        each = -(-runs // size)
        ends, index = jnp.cumsum(each), jnp.arange(most, dtype=jnp.int32)
        run = _count_up_to(ends[:-1], index)
        offsets, entry = (index - (ends - each)[run]) * size, run // width
        is_padding = (run % width == width - 1) | (offsets >= runs[run])
        return Pieces(
            owners=jnp.where(is_padding, 0, run - entry),
            offsets=offsets,
            first_tokens=self.starts.ravel()[run] + jnp.minimum(offsets, runs[run]),
            counts=(runs[run] - offsets).clip(0, size),
            is_padding=is_padding,
            is_spoiled=self.is_bad[entry, 0],
            in_use=each.sum(dtype=jnp.int32, keepdims=True),
        )


def _count_up_to(ascending: jax.Array, values: jax.Array) -> jax.Array:
    """One fused reduction, where a binary search would be a loop of kernels."""
    return (ascending[None] <= values[:, None]).sum(1, jnp.int32)


def gather(tokens: jax.Array, pieces: Pieces, size: int) -> jax.Array:
    """From `[N, ...]` to `[pieces, size, ...]`. Rows past a piece's count hold anything."""
    rows = pieces.first_tokens[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
    return tokens.at[rows].get(mode="clip")


def scatter(by_piece: jax.Array, pieces: Pieces, count: int) -> jax.Array:
    """The way back, for pieces that cover all `count` tokens."""
    tokens = jnp.arange(count, dtype=jnp.int32)
    piece = _count_up_to(pieces.first_tokens[1:], tokens)
    return by_piece[piece, tokens - pieces.first_tokens[piece]]


def is_packed(tokens: Any, lengths: Any) -> bool:
    """For tokens with two axes after their own."""
    return tokens.ndim - 3 < lengths.ndim

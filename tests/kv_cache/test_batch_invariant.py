"""With `batch_invariant`, a sequence's bits depend on neither its place nor its neighbours."""

import functools

import jax
import numpy as np
import pytest

import jaxkern as jk
from cache_trial import assert_same_bits, check_decode, pack, problem

CACHES = {
    "plain": {},
    "fp8": {"fp8": True},
    "latent": {"K": 1, "D": 320, "value_size": 256, "scale": 0.06},
}


@pytest.mark.parametrize(
    "lengths",
    [[5000], [1, 3000, 0, 500], [i * 37 % 400 for i in range(70)]],
    ids=["one_long", "skewed", "many"],
)
def test_values(implementation, lengths):
    check_decode(implementation, lengths, H=2, K=1, D=24, batch_invariant=True)


@pytest.mark.parametrize("kind", CACHES)
def test_bits_depend_on_neither_place_nor_neighbours(implementation, kind):
    arguments, _ = problem([1500] * 4, page_size=16, **CACHES[kind])
    static = {x: arguments.pop(x) for x in ("value_size", "scale") if x in arguments}
    attend = jax.jit(
        functools.partial(
            jk.decode_attention,
            **static,
            batch_invariant=True,
            return_residual=True,
            implementation=implementation,
        )
    )
    first = attend(**arguments | {"lengths": np.array([1400, 1500, 1500, 1500])})
    for place, lengths in ((2, [3, 0, 1400, 77]), (3, [900, 1, 1500, 1400])):
        rolled = {name: np.roll(arguments[name], place, 0) for name in ("query", "page_table")}
        moved = attend(**arguments | rolled | {"lengths": np.array(lengths)})
        for actual, expected in zip(moved, first, strict=True):
            assert_same_bits(actual[place], expected[0])


@pytest.mark.parametrize("count", [2, 140])
def test_packed_bits_depend_on_neither(implementation, kernel_path, count):
    arguments, _ = problem([900] * 3, T=150, D=16, page_size=16)
    attend = jax.jit(
        functools.partial(
            jk.decode_attention, packed=True, batch_invariant=True, implementation=implementation
        )
    )
    results = []
    for place, lengths, counts in (
        (0, [800, 900, 30], [count, 150, 1]),
        (2, [5, 700, 800], [3, 1, count]),
    ):
        query = pack(np.roll(arguments["query"], place, 0), counts, 300 - sum(counts))
        own = {"query": query, "page_table": np.roll(arguments["page_table"], place, 0)}
        out = attend(
            **arguments | own | {"lengths": np.array(lengths)}, new_lengths=np.array(counts)
        )
        results.append(np.asarray(out)[sum(counts[:place]) :][:count])
    assert_same_bits(*results)

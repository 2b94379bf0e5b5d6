"""`append_kv` writes the right slots, bit for bit, and no others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from cache_trial import appended, assert_same_bits, call, normal, shuffled_table

BF16 = jnp.bfloat16
paging = pytest.mark.parametrize("page_size", [None, 4], ids=["contiguous", "paged"])


def problem(past, *, T=3, K=2, D=8, capacity=12, page_size=None, dtype=BF16, seed=0):
    rng, batch = np.random.default_rng(seed), len(past)
    arguments, leading = {"past_lengths": np.asarray(past)}, (batch, capacity)
    if page_size:
        arguments["page_table"], pages = shuffled_table(rng, batch, capacity, page_size)
        leading = (pages, page_size)
    for name in ("key", "value"):
        arguments[name] = normal(rng, (batch, T, K, D), dtype)
        arguments[f"{name}_cache"] = normal(rng, (*leading, K, D), dtype)
    return arguments


def expected(arguments):
    places = [arguments.get(x) for x in ("past_lengths", "new_lengths", "page_table")]
    return [appended(arguments[f"{x}_cache"], arguments[x], *places) for x in ("key", "value")]


def check(implementation, arguments):
    actual = call(jk.append_kv, implementation, arguments)
    for cache, wanted in zip(actual, expected(arguments), strict=True):
        assert_same_bits(cache, wanted)


@pytest.mark.parametrize(
    ("dtype", "K", "D", "T", "page_size"),
    [
        (BF16, 8, 128, 1, None),
        (BF16, 8, 128, 70, 16),
        (jnp.float16, 3, 5, 4, 1),
        (jnp.float16, 1, 6, 9, None),
        (jnp.float32, 3, 7, 5, 7),
        (jnp.float32, 2, 300, 2, 256),
    ],
)
def test_sizes(implementation, dtype, K, D, T, page_size):
    sizes = {"T": T, "K": K, "D": D, "capacity": T + 20, "page_size": page_size}
    check(implementation, problem([0, 13, 20], dtype=dtype, **sizes))


@paging
def test_padding_and_idle_sequences_are_not_written(implementation, page_size):
    arguments = problem([1, 2, 3, 4, 5], page_size=page_size)
    check(implementation, arguments | {"new_lengths": np.array([2, 0, 3, -1, 9])})


@paging
def test_slots_out_of_range_are_dropped(implementation, page_size):
    check(implementation, problem([10, 12, -2, 2**31 - 1, -(2**31), 4], page_size=page_size))


def test_pages_out_of_range_are_dropped(implementation):
    arguments = problem([3, 3, 3, 3], page_size=4)
    arguments["page_table"][:3, 1] = [-1, len(arguments["key_cache"]), 2**31 - 1]
    check(implementation, arguments)


def test_wide_integers_do_not_wrap(implementation):
    arguments = problem(np.array([2**32 + 1, 0], np.int64), page_size=4)
    arguments["page_table"] = arguments["page_table"].astype(np.uint64)
    arguments["page_table"][1, 0] += 2**32
    for name, cache in zip(
        ("key_cache", "value_cache"),
        jk.append_kv(**arguments, implementation=implementation),
        strict=True,
    ):
        assert_same_bits(cache, arguments[name])


@paging
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_batch_axes(implementation, page_size, batch):
    flat = problem(np.arange(int(np.prod(batch))), page_size=page_size)
    shaped = {
        name: x if page_size and "cache" in name else x.reshape(batch + x.shape[1:])
        for name, x in flat.items()
    }
    actual = call(jk.append_kv, implementation, shaped)
    for cache, wanted in zip(actual, expected(flat), strict=True):
        assert_same_bits(cache, wanted.reshape(shaped["key_cache"].shape))


@paging
@pytest.mark.parametrize("empty", [{"T": 0}, {"D": 0}, {"capacity": 0}, {"past": []}], ids=str)
def test_empty(implementation, page_size, empty):
    arguments = problem(**{"past": [0, 1], "page_size": page_size} | empty)
    check(implementation, arguments | {"past_lengths": arguments["past_lengths"].astype(int)})


def test_vmap_gives_each_entry_its_own_pool(implementation):
    entries = [problem([0, 5], page_size=4, seed=seed) for seed in range(3)]
    entries[0]["page_table"][1, 1] = len(entries[0]["key_cache"])
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *entries)
    actual = jax.vmap(functools.partial(jk.append_kv, implementation=implementation))(**stacked)
    for i, entry in enumerate(entries):
        for cache, wanted in zip(actual, expected(entry), strict=True):
            assert_same_bits(cache[i], wanted)


def test_caches_that_are_not_donated_stay_as_they_were(implementation):
    arguments = problem([0, 5])
    on_device = jax.tree.map(jnp.array, arguments)
    jax.block_until_ready(jk.append_kv(**on_device, implementation=implementation))
    assert_same_bits(on_device["key_cache"], arguments["key_cache"])


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds(implementation):
    check(implementation, problem(np.arange(66_000) % 3, T=1, K=1, capacity=2))

"""A paged call gives the same results where its pages are the last of more than 2**31 elements."""

import functools

import jax
import numpy as np
import pytest

import jaxkern as jk
from kernel_paths import on_path
from large_trial import ELEMENTS, both_passes, repeated
from registry.families import chain, kv_cache
from registry.kernel_call import BF16
from rounding import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.large]

CACHES = ("key_cache", "value_cache", "caches")
MIXED = {"T": 140, "new_lengths": [1, 140, 0, 3], "padding": 5, "D": 128}
LATENT = {"K": 1, "D": 576, "value_size": 512, "scale": 0.04, "page_size": 16}
PROBLEMS = {
    "fp8": lambda: kv_cache.decode([131, 5, 777], D=128, fp8=True, page_size=16),
    "latent": lambda: kv_cache.decode([33, 200], **LATENT),
    "latent_many_heads": lambda: kv_cache.decode([33, 200], H=64, **LATENT),
    "packed": lambda: kv_cache.decode([90, 300, 0, 3], page_size=16, **MIXED),
    "packed_fp8": lambda: kv_cache.decode([90, 300, 0, 3], fp8=True, page_size=7, **MIXED),
    "append": lambda: kv_cache.packed_fp8(jk.append_kv, 64, BF16),
    "step": lambda: kv_cache.packed_fp8(jk.inference.cached_attention, 64, BF16, heads=6),
    "chain": lambda: chain.decoder(layers=1, page_size=16),
}


def in_last_copy(problem, copies, implementation, arrays):
    """Repeats the pools, and sends the page table to the last copy."""
    pools = {name: x for name, x in arrays.items() if name in CACHES}
    pages = len(jax.tree.leaves(pools)[0])
    first = (copies - 1) * pages
    arrays = arrays | jax.tree.map(lambda x: repeated(x, copies), pools)
    results = both_passes(
        problem, arrays | {"page_table": arrays["page_table"] + first}, implementation
    )
    return [x[first:] if len(x) == first + pages else x for x in results]


@pytest.mark.parametrize("path", ["default", "portable"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_pages_past_2_to_the_31_elements(implementation, name, path):
    problem = PROBLEMS[name]()
    pool = jax.tree.leaves([problem.arrays.get(x) for x in CACHES])[0]
    assert 2**31 % pool.size, "an index that wraps must land on other numbers"

    def run(copies):
        program = jax.jit(functools.partial(in_last_copy, problem, copies, implementation))
        results = jax.device_get(program(problem.arrays))
        # A sequence that does not fit gives NaN in both runs.
        return [np.nan_to_num(x.astype(np.float32), neginf=0) for x in results]

    with on_path(path):
        assert_same(run(ELEMENTS // pool.size), run(1), BF16)

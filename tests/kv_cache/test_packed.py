"""Packed calls: prefill and decode side by side, with no batch axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from cache_stand_in import through_adapter
from cache_trial import (
    DTYPES,
    FP8,
    assert_same_bits,
    call,
    check_decode,
    normal,
    pack,
    problem,
    shuffled_table,
)
from random_seeds import each_seed
from rounding import assert_same

BF16, F16, F32 = DTYPES
paging = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])
MIXED = {"T": 150, "new_lengths": [1, 150, 0, 8, 9, 1], "D": 16}
LENGTHS = [77, 260, 5, 8, 140, 1]


@pytest.fixture
def run(implementation, kernel_path):
    return lambda _, **arguments: through_adapter(implementation, **arguments)


@paging
@pytest.mark.parametrize("padding", [0, 131])
def test_prefill_beside_decode(run, page_size, padding):
    check_decode("cuda", LENGTHS, run, padding, page_size=page_size, **MIXED)


def test_every_option(run):
    options = {
        "starts": [3, 120, 0, -1, 135, 0],
        "local_window_size": (40, 0),
        "scale": np.float32(0.2),
        "softcap": 1.5,
        "alibi_slopes": np.float32([0.5, 0.1, 0.01, 0]),
        "sinks": np.float32([3, -np.inf, 0, -2]),
    }
    check_decode("cuda", LENGTHS, run, 3, page_size=7, **MIXED, **options)


def test_heads_that_the_prefill_kernel_cannot_read_are_decoded(run):
    sinks = np.float32([3, -np.inf, 0, -2])
    sizes = {"T": 20, "new_lengths": [1, 20, 0, 8], "D": 5, "page_size": 3}
    check_decode("cuda", [77, 15, 5, 8], run, 2, sinks=sinks, **sizes)


@each_seed(16, without_gpu=2)
def test_random_schedules(run, seed):
    rng = np.random.default_rng(seed)
    new = rng.choice([0, 1, 1, 1, 2, 5, 17, 128, 129], rng.integers(1, 9))
    new[rng.integers(len(new))] += 1
    lengths = new + rng.choice([0, 1, 15, 16, 127, 300], len(new))
    K = rng.choice([1, 2, 3])
    sizes = {"T": new.max(), "K": K, "H": K * rng.choice([1, 2, 7]), "D": rng.choice([8, 64, 80])}
    options = {"page_size": rng.choice([1, 5, 16, 64]), "fp8": rng.random() < 0.3}
    if rng.random() < 0.5:
        options["local_window_size"] = (int(rng.choice([0, 20, 200])), 0)
    dtype = DTYPES[rng.integers(3)]
    check_decode(
        "cuda", lengths, run, rng.integers(9), new_lengths=new, dtype=dtype, **sizes, **options
    )


def packed_problem(**description):
    arguments, _ = problem(LENGTHS, **MIXED | description)
    return arguments | {"query": pack(arguments["query"], MIXED["new_lengths"], 2), "packed": True}


@pytest.mark.parametrize("D", [16, 5])
@pytest.mark.parametrize(
    "counts", [[1, 150, -1, 8, 9, 1], [1, 150, 3, 8, 9, 1], [2**31 - 1, 2**31 - 1, 2, 0, 0, 0]]
)
def test_bad_counts_spoil_the_whole_call(run, counts, D):
    arguments = packed_problem(page_size=16, D=D) | {"new_lengths": counts}
    for implementation, attend in (("cuda", run), ("xla", through_adapter)):
        assert all(np.isnan(x.astype(F32)).all() for x in attend(implementation, **arguments))


def test_a_bad_length_or_page_spoils_its_tokens_alone(run):
    good = packed_problem(page_size=16)
    bad = good | {
        "lengths": np.array([-1, 260, 9999, 8, 140, 1]),
        "page_table": good["page_table"].copy(),
    }
    bad["page_table"][1, 16] = -1
    for implementation, attend in (("cuda", run), ("xla", through_adapter)):
        actual, expected = (attend(implementation, **x)[0] for x in (bad, good))
        assert np.isnan(actual[:151].astype(F32)).all()
        assert_same_bits(actual[151:], expected[151:])


@paging
@pytest.mark.parametrize(("B", "N"), [(0, 3), (2, 0), (0, 0)])
def test_empty(implementation, page_size, B, N):
    cache = np.ones((4, page_size, 1, 8) if page_size else (B, 16, 1, 8), BF16)
    table = np.zeros((B, 1), int) if page_size else None
    options = {"heads": 2, "rotary_dim": 8, "page_table": table, "packed": True, "new_lengths": 0}
    out, keys, _ = jk.inference.cached_attention(
        np.ones((N, 32), BF16), cache, cache, 0, implementation=implementation, **options
    )
    assert_same_bits(out, np.zeros((N, 16), BF16))
    assert_same_bits(keys, cache)


def layer_problem(page_size, dtype, seed=0):
    """`cached_attention`'s arguments with a batch axis, for four heads over two of 16."""
    rng, arguments, leading = np.random.default_rng(seed), {}, (4, 48)
    if page_size:
        arguments["page_table"], pages = shuffled_table(rng, *leading, page_size)
        leading = (pages, page_size)
    return arguments | {
        "qkv": normal(rng, (4, 20, 128), F32),
        "key_cache": normal(rng, (*leading, 2, 16), dtype),
        "value_cache": normal(rng, (*leading, 2, 16), dtype),
        "past_lengths": np.array([28, 7, 3, 0]),
        "new_lengths": rng.permutation([1, 20, 0, 3]),
        "starts": np.array([2, 0, 1, 0]),
        "key_norm_scale": normal(rng, 16, F32),
    }


def as_packed(arguments):
    return arguments | {"qkv": pack(arguments["qkv"], arguments["new_lengths"], 3)}


@paging
@pytest.mark.parametrize("dtype", [F32, FP8], ids=["float32", "fp8"])
def test_a_packed_layer_does_what_a_padded_one_does(implementation, page_size, dtype):
    arguments = layer_problem(page_size, dtype)
    if dtype == FP8:
        arguments |= {"key_scale": np.float32([0.5, 0.01]), "value_scale": np.float32(3)}
    attend = functools.partial(
        call, jk.inference.cached_attention, implementation, heads=4, rotary_dim=8
    )
    (out, *caches), padded = attend(as_packed(arguments), packed=True), attend(arguments)
    assert_same(out, np.nan_to_num(pack(padded[0], arguments["new_lengths"], 3)), F32)
    for actual, expected in zip(caches, padded[1:], strict=True):
        assert_same(actual.astype(F32), expected.astype(F32), F32)


@paging
def test_bad_counts_write_nothing(implementation, page_size):
    arguments = as_packed(layer_problem(page_size, F32)) | {"new_lengths": [9, 9, 9, 1]}
    out, *caches = call(
        jk.inference.cached_attention, implementation, arguments, heads=4, packed=True
    )
    assert np.isnan(out).all()
    assert_same_bits(caches[0], arguments["key_cache"])
    assert_same_bits(caches[1], arguments["value_cache"])


@paging
def test_vmap_gives_each_entry_its_own_counts(implementation, page_size):
    entries = [as_packed(layer_problem(page_size, F32, seed)) for seed in range(2)]
    options = {"heads": 4, "rotary_dim": 8, "packed": True, "implementation": implementation}
    attend = jax.jit(functools.partial(jk.inference.cached_attention, **options))
    actual = jax.vmap(attend)(**jax.tree.map(lambda *xs: jnp.stack(xs), *entries))
    expected = jax.tree.map(lambda *xs: np.stack(xs), *(attend(**x) for x in entries))
    assert_same(actual, expected, F32)


@pytest.mark.host
def test_padding_does_not_reach_the_gradient_of_a_norm():
    arguments = as_packed(layer_problem(16, F32))

    def loss(scale):
        given = arguments | {"key_norm_scale": scale, "query_norm_scale": scale}
        return jk.inference.cached_attention(**given, heads=4, packed=True)[0].sum()

    assert np.isfinite(jax.jit(jax.grad(loss))(arguments["key_norm_scale"])).all()


@pytest.mark.host
def test_export_with_any_number_of_tokens_and_sequences():
    arguments = jax.tree.map(jnp.asarray, as_packed(layer_problem(None, F32)))
    attend = jax.jit(
        lambda x: jk.inference.cached_attention(**x, heads=4, rotary_dim=8, packed=True)
    )
    sizes = dict.fromkeys(arguments, "b, ...") | {"qkv": "n, ...", "key_norm_scale": "..."}
    exported = jax.export.export(attend)(jax.export.symbolic_args_specs(arguments, sizes))
    assert_same(exported.call(arguments), attend(arguments), F32)

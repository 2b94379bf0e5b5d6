"""The custom calls on caches, lowered for CUDA and not run, and their split over CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from cache_trial import normal, packed, shuffled_table
from lowering import custom_calls, lower, parse
from meshes import auto_or_explicit, collectives, make_mesh, partitioned_with_kernels, place
from rounding import assert_same

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

attend = functools.partial(jk.inference.cached_attention, heads=8, rotary_dim=16)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def int32(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def aliases(text, name):
    line = next(x for x in text.splitlines() if f"custom_call @{name}" in x)
    return re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d)", line)


def test_append_overwrites_both_caches():
    cache, rows = bf16(9, 16, 2, 5), bf16(3, 4, 2, 5)
    text = lower(
        lambda *xs: jk.append_kv(*xs[:5], new_lengths=xs[4], page_table=xs[5])[1],
        *(cache, cache, rows, rows, int32(3), int32(3, 7)),
    )
    assert parse(text, "jaxkern_append_kv") == (
        {},
        dict.fromkeys(("key_cache", "value_cache"), "9x16x2x5xbf16")
        | dict.fromkeys(("key", "value"), "3x4x2x5xbf16")
        | {"past_lengths": "3xi32", "new_lengths": "3xi32", "page_table": "3x7xi32"},
        dict.fromkeys(("new_key_cache", "new_value_cache"), "9x16x2x5xbf16"),
    )
    assert aliases(text, "jaxkern_append_kv") == [("0", "0"), ("1", "1")]


def test_decode_shares_what_the_sequences_share(extension):
    def decode(query, cache, lengths, table, sinks):
        options = {"page_table": table, "sinks": sinks, "local_window_size": (7, 0), "softcap": 2.0}
        return jk.decode_attention(query, cache, cache, lengths, **options)

    mapped = jax.vmap(decode, (0, None, 0, 0, None))
    text = lower(
        mapped, bf16(5, 3, 1, 4, 4), bf16(9, 16, 2, 4), int32(5, 3), int32(5, 3, 7), bf16(4)
    )
    attributes, operands, results = parse(text, "jaxkern_decode_attention")
    assert attributes.keys() == {"scale", "softcap", "window_left", "batch_invariant"}
    assert operands == dict.fromkeys(("key_cache", "value_cache"), "9x16x2x4xbf16") | {
        "query": "15x1x4x4xbf16",
        "lengths": "15xi32",
        "page_table": "15x7xi32",
        "sinks": "1x4xf32",
    }
    workspace = extension.decode_workspace(15, 1, 4, 2, 4, 4, False)
    assert results == {"out": "15x1x4x4xbf16", "workspace": f"{workspace}xui8"}


@pytest.mark.parametrize(
    ("tokens", "options", "calls"),
    [
        (1, {}, ["decode_attention"]),
        (512, {}, ["attention_forward"]),
        (512, {"starts": 3}, ["prefill_attention"]),
        (512, {"local_window_size": 9}, ["prefill_attention"]),
        (512, {"page_table": np.zeros((2, 3), int)}, ["prefill_attention"]),
    ],
)
def test_calls_of_cached_attention_and_their_export(tokens, options, calls):
    cache = bf16(2, 1024, 2, 16)
    arguments = bf16(2, tokens, 192), cache, cache, int32(2)
    function = jax.jit(functools.partial(attend, **options))
    checks = jk.export_checks()
    text = jax.export.export(function, platforms=["cuda"], disabled_checks=checks)(*arguments)
    text = text.mlir_module()
    assert custom_calls(text) == [f"jaxkern_{name}" for name in ("rope_append_kv", *calls)]
    assert aliases(text, "jaxkern_rope_append_kv") == [("0", "0"), ("1", "1")]
    attributes, operands, results = parse(text, "jaxkern_rope_append_kv")
    assert attributes.keys() == {"rotary_dim", "interleaved", "base"}
    assert operands.keys() == {"key_cache", "value_cache", "qkv", "past_lengths"} | (
        options.keys() - {"local_window_size"}
    )
    assert results["query"] == f"2x{tokens}x8x16xbf16"


@pytest.mark.parametrize(
    ("cache", "cause"),
    [(bf16(1, 8, 1, 264), "head sizes up to 256"), (bf16(1, 2**30, 1, 1), r"fewer than 2\*\*30")],
)
def test_uncovered_caches_warn_or_raise(cache, cause):
    arguments = bf16(1, 1, 1, cache.shape[-1]), cache, cache, int32(1)
    with pytest.warns(jk.FallbackWarning, match=cause):
        assert custom_calls(lower(jk.decode_attention, *arguments)) == []
    with pytest.raises(ValueError, match=cause):
        lower(functools.partial(jk.decode_attention, implementation="cuda"), *arguments)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("is_paged", [False, True], ids=["contiguous", "paged"])
def test_split_caches_stay_where_they_are(kind, is_paged):
    """Sequences go over one mesh axis and heads over the other. `qkv` is split across its parts."""
    rng = np.random.default_rng(0)
    table, pages = shuffled_table(rng, 4, 24, 12)
    keys, values = (normal(rng, (pages if is_paged else 4, 12, 4, 16), "f4") for _ in "kv")
    arguments = normal(rng, (4, 2, 256), "f4"), keys, values, np.array([0, 3, 7, 10], "i4"), table

    @jax.jit
    def layer(qkv, keys, values, past, table):
        return attend(qkv, keys, values, past, page_table=table if is_paged else None)

    expected = layer(*arguments)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    cached = P(None if is_paged else "data", None, "model")
    specs = P("data", None, "model"), cached, cached, P("data"), P("data")
    placed = jax.device_put(arguments, tuple(NamedSharding(mesh, x) for x in specs))
    with jax.set_mesh(mesh):
        program = layer.lower(*placed).compile()
        actual = layer(*placed)
    assert_same(actual, expected, np.float32)
    assert actual[1].sharding.is_equivalent_to(placed[1].sharding, 4)
    moved = re.findall(r"= (\S+) (?:all-\w+|all-to-all|collective-permute)\(", program.as_text())
    assert [x for x in moved if ",12," in x] == []


@auto_or_explicit
@pytest.mark.parametrize("is_paged", [False, True], ids=["contiguous", "paged"])
@pytest.mark.parametrize("groups", [2, 3, 4, 12])
def test_devices_that_hold_whole_groups_of_qkv_exchange_nothing(kind, is_paged, groups):
    rng, K = np.random.default_rng(0), 12
    table, pages = shuffled_table(rng, 2, 12, 6)
    keys, values = (normal(rng, (pages if is_paged else 2, 6, K, 4), "f4") for _ in "kv")
    qkv = normal(rng, (2, 2, 4 * K, 4), "f4")
    options = {"heads": 2 * K, "rotary_dim": 4, "page_table": table if is_paged else None}

    def layer(*arrays, groups=groups):
        return jk.inference.cached_attention(*arrays, np.array([0, 3]), groups=groups, **options)

    arrays, heads = (packed(qkv, K, groups), keys, values), P(None, None, "model")
    placed = place(make_mesh(kind, (1, 4)), arrays, [heads] * 3)
    assert_same(jax.jit(layer)(*placed), layer(packed(qkv, K, 1), keys, values, groups=1), "f4")
    text = partitioned_with_kernels(layer, *placed)
    assert (collectives(text) == []) == (groups % 4 == 0)


@pytest.mark.parametrize("mesh_shape", [(2, 1), (2, 2)])
def test_an_ungrouped_split_qkv_leaves_the_caches_their_type(mesh_shape):
    mesh = make_mesh(AxisType.Explicit, mesh_shape)
    arrays = np.ones((2, 1, 32)), np.ones((2, 8, 2, 4))
    qkv, cache = place(mesh, arrays, [P("data", None, "model"), P("data")])
    _, keys, _ = jk.inference.cached_attention(qkv, cache, cache, 0, heads=4)
    assert jax.typeof(keys) == jax.typeof(cache)


def test_a_first_prefill_takes_new_lengths_that_are_split_with_the_batch():
    def layer(qkv, cache, new_lengths):
        return jk.inference.cached_attention(qkv, cache, cache, 0, heads=4, new_lengths=new_lengths)

    rng = np.random.default_rng(0)
    arrays = normal(rng, (2, 3, 32), "f4"), normal(rng, (2, 8, 2, 4), "f4"), np.int32([3, 1])
    placed = place(make_mesh(AxisType.Explicit), arrays, [P("data")] * 3)
    assert_same(jax.jit(layer)(*placed), layer(*arrays), "f4")


def test_past_and_new_lengths_may_be_split_differently():
    def layer(qkv, cache, past, new):
        return jk.inference.cached_attention(qkv, cache, cache, past, heads=4, new_lengths=new)

    rng = np.random.default_rng(0)
    floats = normal(rng, (2, 3, 32), "f4"), normal(rng, (2, 8, 2, 4), "f4")
    arrays = *floats, np.int32([2, 5]), np.int32([3, 1])
    placed = place(make_mesh(AxisType.Explicit), arrays, [P("data")] * 3 + [P("model")])
    assert_same(jax.jit(layer)(*placed), jax.jit(layer)(*arrays), "f4")


@pytest.mark.parametrize(("B", "T"), [(0, 1), (2, 0)])
@pytest.mark.parametrize("spec", [P("data"), P(None, None, "model")], ids=["sequences", "heads"])
def test_no_new_tokens_leave_split_caches_as_they_are(B, T, spec):
    arrays = np.zeros((B, T, 32)), np.ones((B, 8, 2, 4))
    qkv, cache = place(make_mesh(AxisType.Explicit), arrays, [spec] * 2)
    out, keys, _ = jk.inference.cached_attention(qkv, cache, cache, 0, heads=4)
    assert (out.shape, jax.typeof(keys)) == ((B, T, 16), jax.typeof(cache))
    np.testing.assert_array_equal(keys, arrays[1])


@pytest.mark.parametrize("is_packed", [False, True])
def test_scratch_follows_the_new_tokens_and_not_the_table(is_packed):
    query, cache = bf16(*((64 * 32,) if is_packed else (64, 32)), 32, 128), bf16(1024, 16, 8, 128)

    def chunks(query, cache, lengths, table):
        options = {"new_lengths": lengths % 33, "page_table": table, "packed": is_packed}
        return jk.decode_attention(query, cache, cache, lengths, **options)

    text = lower(chunks, query, cache, int32(64), int32(64, 8192))
    calls = ["jaxkern_decode_attention"] * is_packed + ["jaxkern_prefill_attention"]
    assert custom_calls(text) == calls
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    assert max(np.prod(list(map(int, x[:-1].split("x")))) for x in shapes) < 2**25
    reference = jax.jit(chunks).lower(query, cache, int32(64), int32(64, 8192)).compile()
    assert reference.memory_analysis().temp_size_in_bytes < 256 * 2**20


def test_too_many_queries_or_tokens_are_refused():
    cache, many = bf16(2**15, 1, 1, 1), bf16(1, 2**30, 1, 1)
    decode = functools.partial(jk.decode_attention, implementation="cuda")
    with pytest.raises(ValueError, match=r"2\*\*30 queries in all"):
        lower(decode, bf16(2**15, 1, 2**15, 1), cache, cache, int32(2**15))
    append, cache = functools.partial(jk.append_kv, implementation="cuda"), bf16(1, 8, 1, 1)
    with pytest.raises(ValueError, match=r"2\*\*30 sequences and tokens"):
        lower(append, cache, cache, many, many, int32(1))

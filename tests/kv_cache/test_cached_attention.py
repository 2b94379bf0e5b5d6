"""`cached_attention`: what it writes, what it attends to, and a whole generation in one program."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from cache_trial import (
    DTYPES,
    appended,
    assert_same_bits,
    call,
    exact,
    normal,
    packed,
    shuffled_table,
    turned,
)
from rounding import assert_accurate, assert_same

BF16, F16, F32 = DTYPES
paging = pytest.mark.parametrize("page_size", [None, 8], ids=["contiguous", "paged"])
attend = jk.inference.cached_attention


def caches(rng, batch, capacity, K, D, dtype, page_size):
    table, leading = None, (batch, capacity)
    if page_size:
        table, pages = shuffled_table(rng, batch, capacity, page_size)
        leading = (pages, page_size)
    return *(normal(rng, (*leading, K, D), dtype) for _ in "kv"), table


def dense(cache, table):
    return cache if table is None else cache[table].reshape(len(table), -1, *cache.shape[2:])


def check(implementation, past, *, T=3, H=4, K=2, D=32, dtype=BF16, page_size=None, **given):
    """Checks the written slots, and then the output against attention over them."""
    rng, past = np.random.default_rng(0), np.array(past)
    keys, values, table = caches(rng, len(past), past.max() + T, K, D, dtype, page_size)
    qkv = normal(rng, (len(past), T, H + 2 * K, D), dtype)
    static = {
        x: given.pop(x)
        for x in ("groups", "rotary_dim", "rope_base", "rope_interleaved", "norm_epsilon")
        if x in given
    }
    arguments = {
        "qkv": packed(qkv, K, static.get("groups", 1)),
        "key_cache": keys,
        "value_cache": values,
    }
    arguments |= {"past_lengths": past, "page_table": table, **given}
    actual, reference = (
        call(attend, x, arguments, heads=H, **static) for x in (implementation, "xla")
    )

    rotary_dim = static.get("rotary_dim", 0)
    default = static.get("rope_base", 1e4) ** (-np.arange(0, rotary_dim, 2) / max(rotary_dim, 1))
    slots = past[:, None] + np.arange(T)
    positions = slots - np.reshape(given.get("starts", 0), (-1, 1))
    positions = given.pop("positions", positions)
    heads = qkv[:, :, : H + K].astype(float)
    for name, own in (("query_norm_scale", np.s_[:, :, :H]), ("key_norm_scale", np.s_[:, :, H:])):
        if (scale := given.pop(name, None)) is not None:
            rms = np.sqrt(
                np.mean(heads[own] ** 2, -1, keepdims=True) + static.get("norm_epsilon", 1e-6)
            )
            heads[own] = heads[own] / rms * scale
    rotation = rotary_dim, given.pop("rope_frequencies", default), static.get("rope_interleaved")
    rotated = turned(heads, positions, *rotation)

    new = given.get("new_lengths", np.full(len(past), T))
    is_real = np.arange(T) < np.reshape(new, (-1, 1))
    written, reference_written = (
        np.take_along_axis(dense(x[1], table), slots[..., None, None], 1)
        for x in (actual, reference)
    )
    exact_keys = rotated.take(np.s_[:, :, H:]).take(is_real)
    assert_accurate("keys", written[is_real], reference_written[is_real], exact_keys, dtype)
    assert_same_bits(actual[1], appended(keys, written, past, new, table))
    assert_same_bits(actual[2], appended(values, qkv[:, :, H + K :], past, new, table))

    # The oracle's keys are its own, so that their rounding counts as the error of both sides.
    oracle_keys = appended(keys.astype(float), rotated.value[:, :, H:], past, new, table)
    seen = dense(oracle_keys, table), dense(actual[2], table)
    out, _ = exact(rotated.value[:, :, :H], *seen, past + new, **given)
    results = (x[0].reshape(out.value.shape) for x in (actual, reference))
    assert_accurate("out", *results, out, dtype)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(
    ("dtype", "D", "rotary_dim"),
    [
        (BF16, 128, 128),
        (BF16, 256, 64),
        (F16, 72, 48),
        (F16, 80, 20),
        (F32, 44, 24),
        (F32, 255, 254),
    ],
)
def test_rotations(implementation, dtype, D, rotary_dim, interleaved):
    rotation = {"rotary_dim": rotary_dim, "rope_interleaved": interleaved, "rope_base": 5e5}
    check(implementation, [0, 37], D=D, dtype=dtype, **rotation)


@pytest.mark.parametrize(
    ("dtype", "D", "rotary_dim", "normed"),
    [
        (BF16, 128, 128, "query key"),
        (F16, 72, 48, "query"),
        (F32, 11, 6, "key"),
        (F32, 256, 0, "query key"),
    ],
)
def test_qk_norm(implementation, dtype, D, rotary_dim, normed):
    rng = np.random.default_rng(1)
    scales = {f"{x}_norm_scale": 1 + normal(rng, D, F32) / 4 for x in normed.split()}
    options = {"rotary_dim": rotary_dim, "norm_epsilon": 0.25, "page_size": 8}
    check(implementation, [0, 37], H=6, D=D, dtype=dtype, **options, **scales)


def test_a_tree_of_drafts_takes_its_positions_from_its_depths(implementation):
    ancestors = np.array([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]] * 2, bool)
    positions = np.array([[5, 6, 6], [37, 38, 38]])
    check(implementation, [5, 37], rotary_dim=32, positions=positions, new_mask=ancestors)


@pytest.mark.parametrize(("H", "K", "D"), [(12, 12, 64), (3, 1, 5), (64, 8, 128), (2, 1, 1)])
def test_without_rotation(implementation, H, K, D):
    check(implementation, [5, 0], T=1, H=H, K=K, D=D)


@pytest.mark.parametrize(("H", "K", "groups", "D"), [(32, 8, 8, 64), (12, 6, 2, 20), (3, 3, 3, 7)])
def test_groups(implementation, H, K, groups, D):
    check(implementation, [5, 0], H=H, K=K, D=D, groups=groups, rotary_dim=D // 2 * 2)


@paging
@pytest.mark.parametrize("T", [4, 180], ids=["tokens", "prompt"])
def test_every_option(implementation, page_size, T):
    check(
        implementation,
        [0, 30, 11],
        T=T,
        page_size=page_size,
        rotary_dim=16,
        rope_frequencies=np.linspace(1, 0.01, 8, dtype=np.float32),
        new_lengths=np.array([T, T - 1, 0]),
        starts=np.array([2, 7, 0]),
        scale=0.2,
        local_window_size=(12, 0),
        softcap=4.0,
        alibi_slopes=np.array([0.5, 0.1, 0.01, 0], np.float32),
        sinks=np.array([3, 1, 0, -2], np.float32),
    )


def test_later_chunk_of_a_prompt(implementation):
    check(implementation, [0, 150], T=300, rotary_dim=32)


def test_angles_keep_their_precision_at_a_late_position(implementation):
    qkv = np.tile(np.array([1, 0], F32), (1, 1, 3))
    empty = np.zeros((1, 131_072, 1, 2), F32)
    _, keys, _ = attend(
        qkv, empty, empty, 131_071, heads=1, rotary_dim=2, implementation=implementation
    )
    np.testing.assert_allclose(keys[0, -1, 0], [np.cos(131_071), np.sin(131_071)], atol=1e-6)


@paging
def test_a_sequence_that_does_not_fit_is_spoiled_alone(implementation, page_size):
    rng = np.random.default_rng(0)
    keys, values, table = caches(rng, 4, 16, 1, 8, F32, page_size)
    qkv, past = normal(rng, (4, 2, 24), F32), np.array([15, 3, -1, 2**31 - 1])
    run = functools.partial(attend, qkv, keys, values, heads=1, page_table=table)
    out, *written = run(past, implementation=implementation)
    assert np.isnan(np.asarray(out)[[0, 2, 3]]).all()
    assert_same(out[1], run(3, implementation="xla")[0][1], F32)
    for cache, before, rows in zip(written, (keys, values), np.split(qkv, 3, -1)[1:], strict=True):
        assert_same_bits(cache, appended(before, rows[:, :, None], past, None, table))


def test_vmap_over_frequencies(implementation):
    rng = np.random.default_rng(0)
    keys, values, table = caches(rng, 2, 16, 1, 8, F32, 4)
    qkv, frequencies = normal(rng, (2, 2, 32), F32), rng.random((3, 4), F32)

    def run(own):
        options = {"rope_frequencies": own, "page_table": table, "implementation": implementation}
        return attend(qkv, keys, values, 9, heads=2, rotary_dim=8, **options)

    expected = jax.tree.map(lambda *xs: np.stack(xs), *map(run, frequencies))
    assert_same(jax.vmap(run)(frequencies), expected, F32)


@paging
def test_generation_in_one_program_copies_no_cache(implementation, page_size):
    rng, prompts, steps, H, K, D = np.random.default_rng(0), np.array([6, 2]), 20, 4, 2, 16
    keys, values, table = caches(rng, 2, 40, K, D, F32, page_size)
    qkv = normal(rng, (2, 6 + steps, H + 2 * K, D), F32)
    layer = functools.partial(
        attend, heads=H, rotary_dim=D, page_table=table, implementation=implementation
    )

    def generate(keys, values, qkv, prompts):
        def step(carry, _):
            keys, values, past = carry
            token = jnp.take_along_axis(qkv, past[:, None, None], 1)
            out, keys, values = layer(token, keys, values, past)
            return (keys, values, past + 1), out[:, 0]

        _, keys, values = layer(qkv[:, :6], keys, values, 0, new_lengths=prompts)
        (keys, values, _), outs = jax.lax.scan(step, (keys, values, prompts), length=steps)
        return keys, values, outs.swapaxes(0, 1)

    arguments = (keys, values, qkv.reshape(2, 6 + steps, -1), prompts.astype(np.int32))
    lowered = jax.jit(generate, donate_argnums=(0, 1)).lower(*arguments)
    # By default, XLA records no CUDA graph for so few kernels.
    program = lowered.compile({"xla_gpu_graph_min_graph_size": 1})
    cache_type = re.escape(f"f32[{','.join(map(str, keys.shape))}]")
    assert not re.search(cache_type + r"\S* copy(-start)?\(", program.as_text())

    positions = np.arange(6 + steps)
    rotated = turned(
        qkv[:, :, : H + K], positions, D, 1e4 ** (-np.arange(0, D, 2) / D), False
    ).value
    whole, _ = exact(rotated[:, :, :H], rotated[:, :, H:], qkv[:, :, H + K :], [6 + steps] * 2)
    # Again with other lengths, for which a recorded graph must read the new ones.
    for lengths in (arguments[3], arguments[3][::-1].copy()):
        *_, outs = program(jnp.array(keys), jnp.array(values), arguments[2], lengths)
        expected = np.stack([x[n : n + steps] for x, n in zip(whole.value, lengths, strict=True)])
        assert_same(np.asarray(outs), expected.reshape(outs.shape).astype(F32), F32)


@paging
@pytest.mark.parametrize(("batch", "T"), [((0,), 1), ((2,), 0), ((), 2), ((2, 1), 2)])
def test_batch_axes_and_empty_ones(implementation, page_size, batch, T):
    cache = np.zeros((*((3,) if page_size else batch), 8, 1, 4), BF16)
    table = np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1) if page_size else None
    qkv = np.ones((*batch, T, 16), BF16)
    out, _, values = attend(
        qkv, cache, cache, 0, heads=2, rotary_dim=4, page_table=table, implementation=implementation
    )
    assert_same_bits(out, np.ones((*batch, T, 8), BF16))
    assert np.count_nonzero(values) == qkv.size // 4

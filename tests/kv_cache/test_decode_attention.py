"""`decode_attention` against the oracle, on caches whose unused slots are NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from cache_stand_in import through_adapter
from cache_trial import DTYPES, assert_same_bits, check_decode, decode, problem, store
from jaxkern._ops.kv_cache import prefill
from jaxkern._ops.kv_cache.reference import decode_attention as reference
from kernel_paths import for_kernels
from rounding import assert_same

BF16, F16, F32 = DTYPES
paging = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])

OPTIONS = {
    "new_lengths": {"new_lengths": [1, 3, 0, 2]},
    "starts": {"starts": [-4, 38, 17, 200]},
    "window": {"local_window_size": (20, 0)},
    "window_of_one": {"local_window_size": 0},
    "widest_window": {"local_window_size": 2**31 - 1},
    "scale": {"scale": -0.3},
    "zero_scale": {"scale": 0.0},
    "traced_scale": {"scale": np.float32(0.2)},
    "softcap": {"softcap": 1.5},
    "alibi_slopes": {"alibi_slopes": np.array([0.5, 0.1, 0.01, 0], np.float32)},
    "sinks": {"sinks": np.array([3, -np.inf, 0, -2], np.float32)},
}
EVERY_OPTION = {
    name: x
    for key in (
        "new_lengths",
        "starts",
        "window",
        "traced_scale",
        "softcap",
        "alibi_slopes",
        "sinks",
    )
    for name, x in OPTIONS[key].items()
}
LENGTHS = [2, 40, 75, 130]


def probe(lengths, capacity, page_size=None):
    """Each output is the mean index of the slots that its query sees."""
    shape = (len(lengths), capacity, 1, 64)
    values = np.broadcast_to(np.arange(capacity)[:, None, None], shape).astype(BF16)
    stored = store([np.zeros(shape, BF16), values], map(range, lengths), page_size)
    return {"query": np.zeros((len(lengths), 1, 1, 64), BF16), "lengths": lengths, **stored}


@paging
def test_dirty_cache(implementation, page_size):
    out, _ = decode(implementation, **probe([3], 128, page_size))
    assert (out == 1).all()


@paging
def test_merging_empty_splits(implementation, page_size):
    out, residual = decode(implementation, **probe([0, 1], 4096, page_size))
    assert (out == 0).all()
    assert residual.ravel().tolist() == [-np.inf, 0]


def test_a_nan_sink_shows_without_keys(implementation):
    out, _ = decode(implementation, **probe([0, 1], 4096), sinks=np.float32([np.nan]))
    assert np.isnan(out).all()


def test_a_window_keeps_every_key_inside_it(implementation):
    out, _ = decode(implementation, **probe([1, 5, 100], 100), local_window_size=(4, 0))
    assert out[:, 0, 0, 0].tolist() == [0, 2, 97]


@pytest.mark.parametrize("D", [64, 128, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda x: x.__name__)
def test_every_kernel(implementation, dtype, D):
    check_decode(implementation, [1, 16, 17, 33, 300], D=D, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "D"),
    [(BF16, 1), (F16, 5), (BF16, 80), (BF16, 100), (F16, 255), (F32, 7), (F32, 132), (F32, 201)],
)
def test_other_head_sizes(implementation, dtype, D):
    check_decode(implementation, [7, 70], T=2, D=D, dtype=dtype, page_size=8)


@pytest.mark.parametrize(
    ("T", "H", "K"),
    [(1, 14, 2), (1, 5, 5), (1, 71, 1), (4, 8, 2), (5, 9, 3), (16, 6, 2), (40, 2, 1)],
)
def test_groups_and_new_tokens(implementation, T, H, K):
    check_decode(implementation, [T, 3, 150], T=T, H=H, K=K)


@pytest.mark.parametrize("page_size", [1, 3, 16, 48, 256])
def test_page_sizes(implementation, page_size):
    check_decode(implementation, LENGTHS, T=2, page_size=page_size)


@pytest.mark.parametrize("option", OPTIONS)
def test_option_alone(implementation, option):
    check_decode(implementation, LENGTHS, T=3, **OPTIONS[option])


@paging
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda x: x.__name__)
def test_every_option(implementation, dtype, page_size):
    check_decode(implementation, LENGTHS, T=3, dtype=dtype, page_size=page_size, **EVERY_OPTION)


@pytest.mark.parametrize(
    "lengths",
    [[9000], [1, 3000, 0, 1, 500], [i * 37 % 90 for i in range(100)]],
    ids=["one_long", "skewed", "many_short"],
)
def test_division_of_the_work(implementation, lengths):
    check_decode(implementation, lengths, H=2, K=1, D=72, capacity=max(lengths))


@pytest.mark.host
def test_the_reference_reads_a_wide_table_in_strips(monkeypatch):
    arguments, _ = problem(LENGTHS, T=3, dtype=F32, page_size=8, **EVERY_OPTION)
    arguments["query"] = np.nan_to_num(arguments["query"])
    floats = {name: arguments.pop(name) for name in ("query", "value_cache", "sinks")}

    def run():
        jax.clear_caches()
        attend = functools.partial(jk.decode_attention, **arguments, return_residual=True)
        grad = jax.grad(lambda floats: jnp.sin(attend(**floats)[0]).sum())
        return jax.jit(lambda floats: (attend(**floats), grad(floats)))(floats)

    whole = run()
    monkeypatch.setattr(reference, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(reference, "_STRIP", 3 * 4 * 8 * 128)
    assert_same(run(), whole, F32)


def test_scores_far_from_zero(implementation):
    check_decode(implementation, [300, 40], scale=30.0, dtype=F32)


def check_bad_sequences(run, implementation, page_size, T=2):
    lengths = [190, 5, 100, 190, 190, 190, 64]
    sizes = {"T": T, "capacity": 192, "page_size": page_size, "dtype": F32}
    good, _ = problem(lengths, new_lengths=[T] * 7, sinks=np.ones(4, np.float32), **sizes)
    bad = good | {"lengths": np.array([193, -1, 100, 190, 190, 190, 64])}
    bad["new_lengths"] = np.array([T, T, T, T + 1, -1, T, T])
    spoiled = [0, 1, 3, 4]
    if page_size:
        bad["page_table"] = good["page_table"].copy()
        bad["page_table"][5, 11] = len(good["key_cache"])
        bad["page_table"][6, 0] = -1
        spoiled += [5, 6]
    whole = np.setdiff1d(range(7), spoiled)
    for actual, expected in zip(run(implementation, **bad), decode("xla", **good), strict=True):
        assert np.isnan(actual[spoiled]).all()
        assert_same(actual[whole], expected[whole], F32)


@paging
def test_a_bad_length_or_page_spoils_its_sequence_alone(implementation, page_size):
    check_bad_sequences(decode, implementation, page_size)


def test_nan_in_one_sequence_reaches_no_other(implementation):
    arguments, _ = problem([50, 50, 50])
    clean, _ = decode(implementation, **arguments)
    arguments["value_cache"][1, 20] = np.nan
    out, _ = decode(implementation, **arguments)
    assert np.isnan(out[1].astype(F32)).all()
    assert_same_bits(out[::2], clean[::2])


def test_same_bits_every_time(implementation):
    arguments = jax.device_put(problem([2000, 30], H=8)[0])
    attend = jax.jit(functools.partial(jk.decode_attention, implementation=implementation))
    assert len({np.asarray(attend(**arguments)).tobytes() for _ in range(4)}) == 1


@paging
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_batch_axes(implementation, page_size, batch):
    flat, _ = problem(list(range(20, 20 + int(np.prod(batch)))), page_size=page_size, dtype=F32)
    shaped = {
        name: x if page_size and "cache" in name else x.reshape(batch + x.shape[1:])
        for name, x in flat.items()
    }
    expected = tuple(x.reshape(batch + x.shape[1:]) for x in decode("xla", **flat))
    assert_same(decode(implementation, **shaped), expected, F32)


@pytest.mark.parametrize(
    "mapped", [("query", "lengths", "page_table"), ("key_cache",), ("sinks", "scale")], ids=str
)
def test_vmap_over_pages(implementation, mapped):
    first, _ = problem([20, 31], capacity=32, page_size=8, dtype=F32)
    first |= {"sinks": np.ones(4, np.float32), "scale": np.float32(0.1)}
    first["page_table"][0, 3] = len(first["key_cache"]) if "key_cache" in mapped else -1
    others = {x: first[x][::-1] if x in ("lengths", "page_table") else first[x] / 2 for x in mapped}
    attend = functools.partial(jk.decode_attention, implementation=implementation)
    actual = jax.vmap(lambda own: attend(**first | own))(
        {name: np.stack([first[name], x]) for name, x in others.items()}
    )
    assert_same(actual, np.stack([attend(**first), attend(**first | others)]), F32)


@paging
@pytest.mark.parametrize("empty", ["B", "T", "H", "D", "capacity"])
def test_empty(implementation, page_size, empty):
    B, T, H, D, capacity = ({"B": 2, "T": 1, "H": 2, "D": 8, "capacity": 16} | {empty: 0}).values()
    keys = np.ones((B, capacity, 1, D), BF16)
    table = np.zeros((B, 1), int) if page_size else None
    arguments = {"key_cache": keys, "value_cache": keys, "page_table": table, "lengths": 0}
    out, residual = decode(implementation, query=np.ones((B, T, H, D), BF16), **arguments)
    assert_same_bits(out, np.zeros((B, T, H, D), BF16))
    assert_same_bits(residual, np.full((B, T, H), -np.inf, F32))


@pytest.mark.host
def test_float64_runs_the_reference():
    with jax.enable_x64():
        arguments, dense = problem([9, 30], T=2, dtype=np.float64, capacity=30)
        out, residual = decode(None, **arguments)
        expected = jk.dot_product_attention(
            arguments["query"], *dense, is_causal=True, query_offset=np.array([7, 28])
        )
    assert residual.dtype == np.float64
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-14)


PREFILLS = {
    "plain": {},
    "padded": {"new_lengths": [140, 0, 99, 140]},
    "starts": {"starts": [3, 0, 130, 7]},
    "window": {"local_window_size": 9},
    "paged": {"page_size": 16},
    "all": EVERY_OPTION | {"new_lengths": [140, 0, 99, 1], "page_size": 7},
}


@pytest.fixture
def as_prefill(implementation, kernel_path):
    def run(_, **arguments):
        assert prefill.is_prefill(arguments)
        return through_adapter(implementation, **arguments)

    return run


@pytest.mark.parametrize("case", PREFILLS)
def test_prefill(as_prefill, case):
    check_decode("cuda", [140, 150, 200, 260], as_prefill, T=140, D=16, **PREFILLS[case])


@pytest.mark.parametrize(("D", "page_size"), [(5, None), (5, 16), (24, 16)])
def test_prefill_in_float32_keeps_its_accuracy(as_prefill, D, page_size):
    sizes = {"T": 140, "D": D, "dtype": F32, "page_size": page_size}
    check_decode("cuda", [140, 150, 200, 260], as_prefill, **sizes)


@pytest.mark.parametrize(
    ("dtype", "D", "E", "page_size"),
    [
        (BF16, 192, 128, 1),
        *for_kernels(
            (BF16, 64, 64, 16),
            (F16, 40, 56, 3),
            (BF16, 128, 128, 16),
            (F16, 96, 96, 256),
            (F16, 256, 256, 48),
            (F32, 128, 72, 16),
            (F32, 256, 256, 5),
        ),
    ],
)
def test_every_prefill_kernel(as_prefill, dtype, D, E, page_size):
    sizes = {"T": 270, "D": D, "E": E, "dtype": dtype, "page_size": page_size}
    check_decode("cuda", [270, 700], as_prefill, **sizes)


@pytest.mark.parametrize(("D", "E"), [(192, 128), (24, 72), (7, 3)])
def test_values_of_another_head_size(implementation, D, E):
    check_decode(implementation, LENGTHS, T=2, D=D, E=E, page_size=16)


@pytest.mark.parametrize("T", [1, 140])
def test_a_window_that_wraps_around_its_pages(implementation, kernel_path, T):
    """The pool holds only the window and the new tokens, and the table goes round it."""
    length, window, page_size = 700, 50, 16
    whole, dense = problem([length], T=T, H=16, D=16, local_window_size=(window, 0))
    pages = (window + T) // page_size + 2
    table = (np.arange(-(-length // page_size)) % pages)[None]
    pool = {}
    for name, rows in zip(("key_cache", "value_cache"), dense, strict=True):
        pool[name] = np.zeros((pages, page_size, *rows.shape[2:]), rows.dtype)
        for slot in range(length):
            pool[name][table[0, slot // page_size], slot % page_size] = rows[0, slot]
    actual = decode(implementation, **whole | pool, page_table=table)
    assert_same(actual, decode("xla", **whole), BF16)


@paging
def test_a_bad_prefill_spoils_its_sequence_alone(as_prefill, page_size):
    check_bad_sequences(as_prefill, "cuda", page_size, T=80)


@pytest.mark.gpu
@pytest.mark.parametrize(("B", "K"), [(66_000, 1), (1, 66_000)])
def test_more_rows_than_a_grid_axis_holds(implementation, B, K):
    values = np.broadcast_to(np.arange(2)[:, None, None], (B, 2, K, 8)).astype(BF16)
    zeros = np.zeros_like(values)
    out = jk.decode_attention(zeros[:, :1], zeros, values, 2, implementation=implementation)
    assert (np.asarray(out) == 0.5).all()


@pytest.mark.gpu
@pytest.mark.large
@paging
def test_more_than_2_to_the_31_elements(implementation, page_size):
    batch, capacity, K, D = 66, 32768, 8, 128
    leading = (batch * capacity // page_size, page_size) if page_size else (batch, capacity)
    table = np.arange(leading[0]).reshape(batch, -1) if page_size else None
    rows = np.broadcast_to(np.arange(1, batch + 1)[:, None, None, None], (batch, 1, 3 * K, D))

    @jax.jit
    def last_slots(qkv):
        caches = [jnp.full((*leading, K, D), x, BF16) for x in (0, -1)]
        shared = {"page_table": table, "implementation": implementation}
        caches = jk.append_kv(*caches, qkv[:, :, :K], qkv[:, :, :K], capacity - 2, **shared)
        out, *_ = jk.inference.cached_attention(
            qkv.reshape(batch, 1, -1), *caches, capacity - 1, heads=K, starts=capacity - 2, **shared
        )
        return out

    assert (np.arange(1, batch + 1) == np.asarray(last_slots(rows.astype(BF16)))[:, 0].T).all()

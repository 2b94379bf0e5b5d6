"""Small inputs with known answers, each of a kind that has broken attention kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from attention_trial import both_passes, check, inputs, run

pytestmark = pytest.mark.usefixtures("kernel_path")


@pytest.fixture
def attend(implementation):
    def compile_and_run(*arrays, **options):
        options |= {"implementation": implementation}
        return jax.jit(lambda *xs: jk.dot_product_attention(*xs, **options))(*arrays)

    return compile_and_run


def probe_inputs(T, S=None, batch=1, heads=1):
    """Zero scores and `value[j] = j`, so an output is the mean index of the visible keys."""
    S = T if S is None else S
    query, key = (np.zeros((batch, n, heads, 64), np.float16) for n in (T, S))
    return query, key, key + np.arange(S, dtype=np.float16)[:, None, None]


def assert_means(out, expected):
    expected = np.broadcast_to(np.asarray(expected, float)[..., None, None], out.shape)
    np.testing.assert_allclose(np.asarray(out, float), expected, rtol=np.finfo(np.float16).eps)


@pytest.mark.parametrize("length", [1, 127, 129, 192])
def test_ragged_last_tile(attend, length):
    out = attend(*probe_inputs(length))
    assert_means(out, (length - 1) / 2)


@pytest.mark.parametrize(("offset", "expected"), [(0, [0, 0.5]), (3, [1.5, 2])])
def test_causal_with_unequal_lengths(attend, offset, expected):
    out = attend(*probe_inputs(2, 5), is_causal=True, query_offset=offset)
    assert_means(out, expected)


def test_key_lengths_alone(attend):
    out = attend(*probe_inputs(8, batch=2), key_value_seq_lengths=[3, 8])
    assert_means(out, [[1], [3.5]])


def test_window_alone(attend):
    out = attend(*probe_inputs(8), local_window_size=(2, 0))
    assert_means(out, [0, 0.5, 1, 2, 3, 4, 5, 6])


def test_documents_do_not_see_each_other(attend):
    ids = [[1, 1, 1, 2, 2, 2]]
    out = attend(*probe_inputs(6), is_causal=True, segment_ids=ids)
    assert_means(out, [0, 0.5, 1, 3, 3.5, 4])


def test_broadcast_mask(attend):
    mask = np.arange(8) < np.reshape([3, 8], (2, 1, 1, 1))
    assert_means(attend(*probe_inputs(8, batch=2), mask=mask), [[1], [3.5]])


def test_rows_that_see_nothing(implementation):
    query, key, value = probe_inputs(8)
    arrays = {"query": query, "key": key, "value": value, "out_grad": np.ones_like(value)}
    results = run(arrays, implementation=implementation, is_causal=True, mask=np.arange(8) >= 3)
    assert_means(results["out"], [0, 0, 0, 3, 3.5, 4, 4.5, 5])
    assert np.isneginf(results["residual"][:, :3]).all()
    assert all(np.isfinite(results[f"{x}_grad"]).all() for x in ("query", "key", "value"))


@pytest.mark.parametrize("leading", [(2, 3), (1, 3), (2, 1), (1, 1)], ids=str)
def test_bias_gradient(implementation, leading):
    bias = np.random.default_rng(2).standard_normal((*leading, 16, 16), np.float32)
    arrays = inputs(16, H=3) | {"bias": bias}
    results = check(arrays, implementation)
    assert (results["bias_grad"].shape, results["bias_grad"].dtype) == (bias.shape, np.float32)


def test_head_groups_that_are_no_power_of_two(attend):
    query, key = np.zeros((1, 5, 14, 64), np.float16), np.zeros((1, 5, 2, 64), np.float16)
    value = key + np.arange(2, dtype=np.float16)[:, None]
    out = attend(query, key, value)
    assert_means(np.swapaxes(out, 1, 2), [0] * 7 + [1] * 7)


@pytest.mark.parametrize("many", ["batch", "heads"])
def test_grid_limits(attend, many):
    out = attend(*probe_inputs(2, **{many: 65_536}))
    assert (np.asarray(out) == 0.5).all()


@pytest.mark.parametrize("E", [32, 96])
def test_float16_with_narrower_and_wider_values(implementation, E):
    check(inputs(E=E, dtype=jnp.float16), implementation)


@pytest.mark.parametrize(
    "sizes", [{"T": 0, "S": 3}, {"S": 0}, {"batch": (2, 0)}, {"H": 0, "K": 1}, {"H": 0}], ids=str
)
def test_empty_arrays(sizes):
    arrays = inputs(**sizes)
    results = run(arrays, implementation="cuda", is_causal=True)
    assert results["out"].shape == arrays["out_grad"].shape
    assert np.isneginf(results.pop("residual")).all()
    assert not any(x.any() for x in results.values())


def test_head_size_of_zero_averages_the_values():
    query, key, value = probe_inputs(4)
    out = jk.dot_product_attention(query[..., :0], key[..., :0], value, implementation="cuda")
    assert_means(out, 1.5)


@pytest.mark.gpu
def test_compiled_program_runs_nothing_but_the_two_kernels(implementation):
    program = jax.jit(lambda x: both_passes(x, is_causal=True, implementation=implementation))
    text = program.lower(inputs(256, H=4, K=2)).compile().as_text()
    opcodes = re.findall(r"[})\]] ([a-z-]+)\(", text[text.index("ENTRY") :])
    free = ("parameter", "get-tuple-element", "tuple", "bitcast")
    assert [x for x in opcodes if x not in free] == ["custom-call"] * 2

"""A traced `local_window_size`, which the kernels read from device memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_options import EVERY_OPTION, with_options
from attention_trial import both_passes, check, inputs, run
from lowering import custom_calls, lower, parse
from meshes import auto_or_explicit, first_operands, make_mesh, partitioned_with_kernels, place
from rounding import assert_same

MIN, MAX = -(2**31), 2**31 - 1
OTHER_OPTIONS = [x for x in EVERY_OPTION if x != "window"]


def seen(T, S, window, **options):
    """Which keys each query sees, read from attention over one-hot values."""
    query, key = (jnp.zeros((length, 1, 8), jnp.float16) for length in (T, S))
    value = jnp.eye(S, dtype=jnp.float16)[:, None]
    out = jk.dot_product_attention(query, key, value, local_window_size=window, **options)
    return out[:, 0] != 0


def assert_sees(actual, left, right, offset, is_causal):
    left, right, offset = (np.int64(x).reshape(-1, 1, 1) for x in (left, right, offset))
    i, j = np.indices(actual.shape[1:])
    p = i + offset
    expected = (p - left <= j) & (j <= p + right) & ((j <= p) | (not is_causal))
    assert expected.any() and not expected.all()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("T", "S", "is_causal"), [(5, 8, False), (8, 3, True)])
def test_any_int32_sides_and_offset(T, S, is_causal, implementation, kernel_path):
    values = np.int32([MIN, MIN + 2, -9, -4, -1, 0, 1, 2, 3, 6, 12, MAX - 2, MAX])
    cases = [x.ravel() for x in np.meshgrid(values, values, values)]

    def one(left, right, offset):
        options = {"is_causal": is_causal, "implementation": implementation}
        return seen(T, S, (left, right), query_offset=offset, **options)

    assert_sees(jax.jit(jax.vmap(one))(*cases), *cases, is_causal)


@pytest.mark.parametrize(
    ("form", "offset", "is_causal"),
    [
        (lambda x: x, 0, True),
        (lambda x: (x, 0), 2, True),
        (lambda x: (3, x), -7, False),
        (lambda x: (2**40, x), MAX, False),
    ],
    ids=["scalar", "left", "right", "unbounded"],
)
def test_beside_static_values(form, offset, is_causal, implementation, kernel_path):
    sides = np.int32([MIN, -MAX, -1, 0, 1, 2, 4, 5, 6, 9, MAX])
    options = {"query_offset": offset, "is_causal": is_causal, "implementation": implementation}
    actual = jax.jit(lambda: jax.lax.map(lambda x: seen(6, 8, form(x), **options), sides))()
    window = form(sides)
    assert_sees(actual, *(window if isinstance(window, tuple) else [window] * 2), offset, is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("D", [64, 128, 256, 512])
@pytest.mark.parametrize(
    ("window", "is_causal"),
    [
        ((150, 0), True),
        ((MAX, 7), True),
        ((3, 9), False),
        ((-140, 200), False),
        ((300, -131), True),
    ],
)
def test_over_several_blocks(window, is_causal, D, implementation, kernel_path):
    arrays = inputs(400, D=D, batch=(1,)) | {"local_window_size": np.int32(window)}
    check(arrays, implementation, is_causal=is_causal)


@pytest.mark.parametrize("window", [(-5, 3), (-200, -200), (MIN, MIN)])
def test_sides_that_cross_leave_nothing(window, implementation, kernel_path):
    arrays = inputs(400, batch=(1,)) | {"local_window_size": np.int32(window)}
    results = run(arrays, implementation=implementation)
    assert np.isneginf(results.pop("residual")).all()
    assert not any(x.any() for x in results.values())


@pytest.mark.host
def test_a_numpy_pair_is_read_as_a_traced_one():
    sides = np.array([-1, 3])
    np.testing.assert_array_equal(seen(6, 8, sides), jax.jit(lambda x: seen(6, 8, x))(sides))


def test_beside_every_other_option(implementation, kernel_path):
    arrays, static = with_options(inputs(200, 300, H=4, K=2), OTHER_OPTIONS)
    check(arrays | {"local_window_size": np.int32([70, 5])}, implementation, **static)


@pytest.mark.host
def test_the_kernels_get_the_keys_as_they_are(extension):
    arrays = inputs(40) | {"local_window_size": np.int32(9)}
    text = lower(functools.partial(both_passes, is_causal=True), arrays)
    assert custom_calls(text) == ["jaxkern_attention_forward", "jaxkern_attention_backward"]
    buffers = parse(text, "jaxkern_attention_backward")[1]
    assert (buffers["key"], buffers["window_left"]) == ("2x40x2x64xbf16", "2xi32")


def test_interleaved_projections(implementation):
    qkv = np.random.default_rng(0).standard_normal((6, 2, 2 * 3 * 8), np.float32)

    def attend(window):
        options = {"local_window_size": window, "implementation": implementation}
        return jk.interleaved.self_attention(qkv, heads=2, **options)

    assert_same(jax.jit(attend)(2), jax.jit(lambda: attend(2))(), np.float32)


@pytest.mark.host
@auto_or_explicit
def test_each_device_takes_its_own_shard(kind, extension):
    query = inputs(8, H=4, D=8)["query"]
    placed = place(make_mesh(kind), [query, np.int32(2)], [P("data", None, "model"), P()])

    def attend(x, window):
        return jk.dot_product_attention(x, x, x, local_window_size=window)

    text = partitioned_with_kernels(attend, *placed)
    assert first_operands(text, "jaxkern_attention_forward") == {(1, 8, 2, 8)}
    assert "all-gather" not in text

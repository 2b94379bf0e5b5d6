"""A traced `local_window_size`: the reference, and its translation for the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import attention_stand_in
import jaxkern as jk
from attention_options import EVERY_OPTION, with_options
from attention_trial import both_passes, check, inputs
from jaxkern._mechanism import dispatch
from jaxkern._ops.attention import AttentionOptions
from lowering import custom_calls, lower, parse
from meshes import auto_or_explicit, first_operands, make_mesh, partitioned_with_kernels, place
from rounding import assert_same

MIN, MAX = -(2**31), 2**31 - 1
BY_INDEX = ("mask", "bias", "alibi", "dropout")
COVERED = [x for x in EVERY_OPTION if x not in (*BY_INDEX, "window")]


@pytest.fixture(params=[None, "cuda"], ids=["reference", "translated"])
def path(request, monkeypatch, extension):
    """With "cuda", plain JAX stands in for kernels that know only a custom call's attributes."""

    def launch(target, attributes, buffers, shapes):
        assert buffers.keys().isdisjoint({"window_left", "window_right"})
        options = AttentionOptions(
            **{x: attributes.get(x) for x in ("scale", "query_offset", "is_causal", "softcap")},
            window=(attributes["window_left"], attributes["window_right"]),
            dropout_rate=0.0,
            precision=None,
            reproducible=False,
        )
        return attention_stand_in.launch(options, buffers, shapes)

    monkeypatch.setattr(dispatch, "use_kernel", lambda call, *_: call.implementation == "cuda")
    monkeypatch.setattr(dispatch, "_launch", launch)
    return request.param


def seen(T, S, window, **options):
    """Which keys each query sees, read from attention over one-hot values."""
    query, key, value = jnp.zeros((T, 1, 8)), jnp.zeros((S, 1, 8)), jnp.eye(S)[:, None]
    out = jk.dot_product_attention(query, key, value, local_window_size=window, **options)
    return out[:, 0] * (out[:, 0] > 0).sum(-1, keepdims=True)


def assert_sees(actual, left, right, offset, is_causal):
    left, right, offset = (np.int64(x).reshape(-1, 1, 1) for x in (left, right, offset))
    i, j = np.indices(actual.shape[1:])
    p = i + offset
    expected = (p - left <= j) & (j <= p + right) & ((j <= p) | (not is_causal))
    assert expected.any() and not expected.all()
    # A key that counted twice would have twice the weight.
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.host
@pytest.mark.parametrize(("T", "S", "is_causal"), [(5, 8, False), (8, 3, True)])
def test_any_int32_sides_and_offset(T, S, is_causal, path):
    values = np.int32([MIN, MIN + 2, -9, -4, -1, 0, 1, 2, 3, 6, 12, MAX - 2, MAX])
    cases = [x.ravel() for x in np.meshgrid(values, values, values)]

    def run(left, right, offset):
        options = {"is_causal": is_causal, "implementation": path}
        return seen(T, S, (left, right), query_offset=offset, **options)

    assert_sees(jax.jit(jax.vmap(run))(*cases), *cases, is_causal)


@pytest.mark.host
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
def test_beside_static_values(form, offset, is_causal, path):
    sides = np.int32([MIN, -MAX, -1, 0, 1, 2, 4, 5, 6, 9, MAX])
    options = {"query_offset": offset, "is_causal": is_causal, "implementation": path}
    actual = jax.jit(lambda: jax.lax.map(lambda x: seen(6, 8, form(x), **options), sides))()
    window = form(sides)
    assert_sees(actual, *(window if isinstance(window, tuple) else [window] * 2), offset, is_causal)


def every_covered_option(**sizes):
    arrays, static = with_options(inputs(H=4, K=2, **sizes), COVERED)
    past = np.arange(arrays["key"].shape[1]) >= arrays["key_value_seq_lengths"][:, None]
    arrays["key"][past] = arrays["value"][past] = np.nan
    return arrays, static


@pytest.mark.host
def test_translated_gradients(path):
    arrays, static = every_covered_option(T=20, S=30, D=12)
    if path is None:
        arrays, static = with_options(inputs(20, 30, D=12), [*COVERED, *BY_INDEX])
    check(arrays | {"local_window_size": np.int32([6, 2])}, path, **static)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("window", "is_causal"), [((150, 0), True), ((MAX, 0), True), ((3, 9), False)]
)
def test_kernels(window, is_causal, implementation, kernel_path):
    arrays = inputs(400, batch=(1,)) | {"local_window_size": np.int32(window)}
    check(arrays, implementation, is_causal=is_causal)


@pytest.mark.gpu
def test_kernels_with_every_option_that_they_take(implementation, kernel_path):
    arrays, static = every_covered_option(T=200, S=300)
    check(arrays | {"local_window_size": np.int32([70, 5])}, implementation, **static)


@pytest.mark.host
def test_one_launch_a_pass_in_linear_memory(extension):
    T = 2**16 + 8
    arrays = dict.fromkeys(inputs(), jax.ShapeDtypeStruct((1, T, 2, 64), jnp.bfloat16))
    arrays |= {"local_window_size": np.int32(9), "segment_ids": np.zeros((1, T), np.int32)}
    text = lower(functools.partial(both_passes, is_causal=True), arrays)
    assert custom_calls(text) == ["jaxkern_attention_forward", "jaxkern_attention_backward"]
    assert parse(text, "jaxkern_attention_backward")[1]["key"] == f"1x{3 * T - 1}x2x64xbf16"
    assert f"{T}x{T}" not in text and f"{T}x{3 * T - 1}" not in text


@pytest.mark.host
@pytest.mark.parametrize("option", BY_INDEX)
def test_what_the_kernels_cannot_take_warns(option, extension):
    arrays, static = with_options(inputs(8), [option])
    attend = functools.partial(both_passes, **static)
    with pytest.warns(jk.FallbackWarning, match=f"(?i)traced local_window_size beside {option}"):
        assert custom_calls(lower(attend, arrays | {"local_window_size": np.int32(2)})) == []


@pytest.mark.host
def test_interleaved_projections_take_the_reference(extension):
    qkv = np.random.default_rng(0).standard_normal((6, 2, 2 * 3 * 8), np.float32)

    def attend(window):
        return jk.interleaved.self_attention(qkv, heads=2, local_window_size=window)

    assert_same(jax.jit(attend)(2), jax.jit(lambda: attend(2))(), np.float32)
    with pytest.warns(jk.FallbackWarning, match="traced local_window_size for interleaved"):
        lower(attend, 2)


@pytest.mark.host
@auto_or_explicit
def test_each_device_translates_its_own_shard(kind, extension):
    query = inputs(8, H=4, D=8)["query"]
    placed = place(make_mesh(kind), [query, np.int32(2)], [P("data", None, "model"), P()])

    def attend(x, window):
        return jk.dot_product_attention(x, x, x, local_window_size=window)

    text = partitioned_with_kernels(attend, *placed)
    assert first_operands(text, "jaxkern_attention_forward") == {(1, 8, 2, 8)}
    assert "all-gather" not in text

"""The reference, for every option. In float64 no mistake can hide in the rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from attention_trial import assert_results, check, exact, inputs, run_on_cpu, with_residual_grad
from jaxkern._ops.attention.reference import attention as reference
from rounding import assert_same

pytestmark = pytest.mark.host

B, T, S, H = 3, 7, 9, 4
_rng = np.random.default_rng(0)

# For each option, its traced and its static arguments.
OPTIONS = {
    "bias": ({"bias": np.where(_rng.random((H, T, S)) < 0.2, -np.inf, _rng.random((H, T, S)))}, {}),
    "mask": ({"mask": _rng.random((B, 1, T, S)) < 0.7}, {}),
    "scale": ({"scale": np.float64(-0.7)}, {}),
    "causal": ({"query_offset": np.array([2, -3, 0])}, {"is_causal": True}),
    "query_lengths": ({"query_seq_lengths": np.array([99, 4, -1])}, {}),
    "key_lengths": ({"key_value_seq_lengths": np.array([5, 2**40, 0])}, {}),
    "window": ({}, {"local_window_size": (3, 1)}),
    "segments": ({"segment_ids": tuple(_rng.choice([-5, 2**33 - 5], (B, n)) for n in (T, S))}, {}),
    "softcap": ({}, {"softcap": 1.5}),
    "alibi": ({"alibi_slopes": _rng.random(H)}, {}),
    "sinks": ({"sinks": np.array([0.5, -np.inf, 3, -2])}, {}),
    "dropout": ({"dropout_rng": np.array([4, 5], np.uint32)}, {"dropout_rate": 0.3}),
}


def arguments(names, dtype=np.float64):
    arrays, options = with_residual_grad(inputs(T, S, H, 2, 5, 3, (B,), dtype)), {}
    for name in names:
        arrays |= OPTIONS[name][0]
        options |= OPTIONS[name][1]
    return arrays, options


def check_both_derivatives(arrays, **options):
    """Checks the hand-written backward pass, and JAX's derivative of the forward one."""
    with jax.enable_x64():
        expected = check(arrays, None, **options)
        derived = run_on_cpu(arrays, implementation="xla", **options)
        assert_results(derived, derived, exact(arrays, **options), arrays["query"].dtype)
    return expected


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_alone(name):
    arrays, options = arguments([name])
    with jax.enable_x64():
        check(arrays, None, **options)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, jnp.bfloat16, jnp.float16])
def test_all_options_together(dtype):
    arrays, options = arguments(OPTIONS, dtype)
    check_both_derivatives(arrays, **options)


def test_rows_that_see_nothing_have_zero_gradients_whatever_their_cotangent():
    arrays, options = arguments(["causal", "key_lengths", "bias", "scale"])
    arrays["residual_grad"][1, :3] = arrays["residual_grad"][2] = np.nan
    results = check_both_derivatives(arrays, **options)
    assert np.isneginf(results["residual"][2]).all()
    assert not results["query_grad"][2].any()


def test_nan_past_a_length_reaches_nothing():
    arrays, options = arguments(["query_lengths", "key_lengths", "softcap", "scale", "alibi"])
    arrays["bias"] = np.ones((B, 1, T, S))
    for name in ("query", "out_grad", "residual_grad"):
        arrays[name][1, 4:] = np.nan
    arrays["key"][0, 5:] = arrays["value"][0, 5:] = np.nan
    arrays["bias"][1, :, 4:] = arrays["bias"][0, :, :, 5:] = np.nan
    results = check_both_derivatives(arrays, **options)
    assert not any(np.isnan(x).any() for x in results.values())


def test_huge_finite_bias_on_a_whole_row_keeps_its_gradient():
    arrays = inputs(T, S, dtype=np.float32)
    results = run_on_cpu(arrays, bias=np.float32(-1e30))
    expected = run_on_cpu(arrays, scale=0.0)
    assert_same(results["value_grad"], expected["value_grad"], np.float32)


def test_low_part_of_the_residual_holds_what_a_huge_bias_rounds_away():
    arrays = inputs(3, 5, 1, D=1, batch=(), dtype=np.float32)
    operands = arrays | {"bias": np.array([0, -1e30, -np.inf], np.float32).reshape(1, 3, 1)}
    options = reference.Options(0.0, 0, False, None, None, 0.0, None, False)
    low = jax.jit(lambda x: reference.forward(x, options))(operands)["residual_low"]
    assert_same(low[:, 0], np.array([0, np.log(5), 0], np.float32), np.float32)


def test_wide_numpy_segment_ids_stay_apart():
    ids = np.array([[0, 2**32, 0, 2**32, 7]])
    check(inputs(5, batch=(1,), dtype=np.float32), None, segment_ids=ids)


def test_agrees_with_jax_nn_where_every_row_sees_a_key():
    arrays = inputs(T, S, H, 2, 8, dtype=np.float32)
    qkv = [arrays[name] for name in ("query", "key", "value")]
    positional = (*qkv, np.ones((H, T, 1), np.float32).cumsum(1), ~np.eye(T, S, 1, bool))
    options = {
        "scale": 0.3,
        "is_causal": True,
        "local_window_size": 3,
        "key_value_seq_lengths": np.array([S, 5], np.int32),
        "return_residual": True,
    }
    expected = jax.jit(lambda: jax.nn.dot_product_attention(*positional, **options))()
    assert_same(jk.dot_product_attention(*positional, **options), expected, np.float32)


def dropout_pattern(rng, batch=(2,), heads=3, size=64, rate=0.25, **options):
    """Which probabilities survive, `[..., T, H, S]`, read through an identity as the values."""
    zeros = np.zeros((*batch, size, heads, 1), np.float32)
    identity = np.broadcast_to(np.eye(size, dtype=np.float32)[:, None], (*zeros.shape[:-1], size))
    out = jk.dot_product_attention(
        zeros, zeros, identity, dropout_rate=rate, dropout_rng=rng, **options
    )
    return np.asarray(out) > 0


def test_dropout_depends_only_on_the_key_and_the_indices():
    pattern = dropout_pattern(jax.random.key(1), batch=(4,))
    np.testing.assert_array_equal(dropout_pattern(jax.random.PRNGKey(1), batch=(4,)), pattern)
    smaller = dropout_pattern(jax.random.key(1), batch=(1, 3), heads=2, size=50)
    np.testing.assert_array_equal(smaller[0], pattern[:3, :50, :2, :50])


def test_broadcast_dropout_shares_one_pattern():
    arrays, options = arguments(["dropout"], np.float32)
    check(arrays, None, broadcast_dropout=True, **options)
    pattern = dropout_pattern(jax.random.key(1, impl="rbg"), broadcast_dropout=True)
    assert (pattern == pattern[:1, :, :1]).all()
    assert not pattern.all()


def test_dropout_bits_look_independent():
    rate = 0.25
    keys = jax.random.key(0), jax.random.key(1)
    patterns = np.stack([dropout_pattern(key, size=256, rate=rate) for key in keys])
    z = (patterns - (1 - rate)) / np.sqrt(rate * (1 - rate))
    pairs = [z * np.roll(z, 1, axis) for axis in range(z.ndim)]
    # The corners of a rectangle, which come from only two row words and two column words.
    corners = pairs[2] * np.roll(pairs[2], 1, -1)
    for product in (z, *pairs, corners):
        # Five standard errors, where an axis of size 2 counts each pair twice.
        assert abs(product.mean()) < 5 * np.sqrt(2 / product.size)


def test_infinite_bias_hides_a_score_that_overflows():
    query = np.full((1, 1, 1), 1e30, np.float32)
    key, value = np.array([[0, 1e30], [3, 5]], np.float32)[..., None, None]
    assert jk.dot_product_attention(query, key, value, np.array([0, -np.inf])).item() == 3


def test_unbatched_inputs_take_a_batch_axis_of_one_as_in_jax_nn():
    query, key, value = _rng.standard_normal((3, T, H, 8), np.float32)
    options = {
        "bias": _rng.standard_normal((1, H, T, T), np.float32),
        "mask": np.tri(T, dtype=bool)[None, None],
        "query_seq_lengths": np.array([T], np.int32),
        "key_value_seq_lengths": np.array([3], np.int32),
    }
    actual = jk.dot_product_attention(query, key, value, **options)
    assert_same(actual, jax.nn.dot_product_attention(query, key, value, **options), np.float32)


def test_numpy_segment_ids_are_never_cut_to_match_jax_ones():
    query, value = np.zeros((2, 1, 1), np.float32), np.array([3, 5], np.float32)[:, None, None]
    ids = jnp.array([1, 2])
    out = jk.dot_product_attention(query, query, value, segment_ids=(ids, np.array([2, 1])))
    assert out.ravel().tolist() == [5, 3]
    with pytest.raises(ValueError, match=f"must fit int32, but got 2 to {2**32 + 1}"):
        jk.dot_product_attention(query, query, value, segment_ids=(ids, np.array([2, 2**32 + 1])))

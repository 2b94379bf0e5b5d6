"""`softmax`, `log_softmax` and `attention_softmax`: every option, and rows with hidden entries."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from rounding import assert_same
from row_trial import FLOATS, attention_softmax, check, run_on_cpu, softmax

BF16, F16, F32, F64 = FLOATS
both = pytest.mark.parametrize("function", ["softmax", "log_softmax"])


@both
def test_pytorch_shapes(implementation, function):
    cases = [
        softmax(function, (16, 33, 15, 16), BF16, deviation=deviation, axis=axis)
        for axis in range(4)
        for deviation in (1, 1000)
    ]
    check(cases, implementation)


@both
def test_scalars_and_empty_arrays(implementation, function):
    cases = [softmax(function, (), F32, axis=axis) for axis in (0, -1)]
    cases += [softmax(function, x, BF16, axis=i) for x in ((0, 3), (3, 0)) for i in (0, 1)]
    assert check(cases, implementation)[0]["out"] == (function == "softmax")


def test_several_axes(implementation):
    axes = [None, (1, 2), (-1, -2), (0, 2), (3, 0), ()]
    cases = [softmax("softmax", (3, 4, 5, 6), F32, (4, 1, 6), axis=axis) for axis in axes]
    check([*cases, softmax("log_softmax", (9, 20, 1, 1), F32, axis=1)], implementation)


@both
def test_result_dtype(implementation, function):
    pairs = [(BF16, F32), (F16, F32), (F32, BF16), (F32, F64), (F64, F32), (BF16, F16)]
    shapes = [((9, 40), -1), ((3, 1031), -1), ((2, 40_000), -1), ((3, 50, 7), 1)]
    cases = [
        softmax(function, shape, dtype, out=out, axis=axis)
        for shape, axis in shapes
        for dtype, out in pairs
    ]
    check(cases if implementation else cases[::5], implementation)


@both
def test_where_broadcasts_along_any_axes(implementation, function):
    masks = [(), (37,), (5, 1), (4, 1, 37), (4, 1, 1), (4, 5, 37)]
    cases = [softmax(function, (4, 5, 37), BF16, x, axis=i) for x in masks for i in (2, 1, 0)]
    check(cases if implementation else cases[::2], implementation)


def spoil(case, hidden):
    """Puts NaN in the hidden entries of the input and of the cotangent."""
    names = next(iter(case.arrays)), "out_grad"
    arrays = {x: case.arrays[x] for x in names}
    return case.given(**{x: np.where(hidden, np.nan, y).astype(y.dtype) for x, y in arrays.items()})


@both
def test_hidden_entries_and_empty_rows_reach_nothing(implementation, function):
    cases = []
    for shape in [(5, 12), (5, 1031), (5, 40_001), (5, 600_000), (5, 12, 3), (5, 20_000, 3)]:
        case = softmax(function, shape, F32, shape, axis=1)
        x, where = case.arrays["x"], case.arrays["where"]
        where[0] = False
        # Whole pieces of a row see nothing, and the one entry left is far below zero.
        where[1, :-1], where[1, -1], x[1] = False, True, -1e30
        x[2], case.arrays["out_grad"][2] = -np.inf, np.nan
        cases.append(spoil(case, ~where))
    for results in check(cases if implementation else cases[::4], implementation):
        assert not results["x_grad"][[0, 2]].any()


@both
def test_minus_infinity_and_huge_logits(implementation, function):
    cases = [softmax(function, x, F32, axis=1) for x in ((4, 50), (4, 70_000), (4, 300, 5))]
    for case in cases:
        x, half = case.arrays["x"], case.arrays["x"].shape[1] // 2
        x[0, :half], x[1, half:], x[2], x[3] = -np.inf, -np.inf, 3e38, x[3] - 1e6
    check(cases, implementation)


def test_no_worse_than_jax_nn(implementation):
    for function in ("softmax", "log_softmax"):
        case = softmax(function, (64, 1000), BF16)
        (ours,), exact = check([case], implementation), case.exact()
        with jax.default_device(jax.devices("cpu")[0]):
            out, vjp = jax.vjp(jax.jit(getattr(jax.nn, function)), case.arrays["x"])
            theirs = {"out": out, "x_grad": vjp(case.arrays["out_grad"])[0]}
        for name, result in theirs.items():
            errors = [np.asarray(x, float) - exact[name].value for x in (ours[name], result)]
            assert np.linalg.norm(errors[0]) <= np.linalg.norm(errors[1]), name


SCORES = (2, 3, 9, 21)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
def test_each_attention_option_alone(implementation, dtype):
    options = [
        {},
        {"scale": -0.3},
        {"scale": 0},
        {"is_causal": True},
        {"local_window_size": (2, 0)},
        {"local_window_size": 3},
        {"alibi": True},
        {"bias": SCORES},
        {"mask": SCORES},
    ]
    check([attention_softmax(SCORES, dtype, **x) for x in options], implementation)


def test_attention_positions(implementation):
    def at(offset, **options):
        return attention_softmax(SCORES, F16, query_offset=offset, **options)

    cases = [at(x, is_causal=True, local_window_size=(5, 3), alibi=True) for x in (12, -4, 24)]
    cases += [at(x, is_causal=True) for x in (2**31 - 1, -(2**31))]
    cases += [at(3, local_window_size=2**31 - 1), at(-30, local_window_size=(0, 25))]
    for offset in (np.array(5, np.int8), np.array([-3, 2**40])):
        cases.append(attention_softmax(SCORES, F32, is_causal=True).given(query_offset=offset))
    check(cases, implementation)


def test_attention_bias_and_mask_broadcast(implementation):
    shapes = [(21,), (9, 1), (1, 3, 9, 21), (2, 1, 1, 21), (2, 1, 9, 21), ()]
    pairs = zip(shapes, shapes[1:] + shapes[:1], strict=True)
    cases = [attention_softmax(SCORES, BF16, bias, mask) for bias, mask in pairs]
    narrow_bias = cases[2].given(bias=cases[2].arrays["bias"].astype(F16))
    check([*cases, narrow_bias], implementation)


@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.__name__)
def test_every_attention_option_with_dirty_hidden_scores(implementation, dtype):
    shapes = [(3, 9, 21), (2, 2, 3, 9, 21), (1, 2, 300, 300), (1, 2, 3, 40_001)]
    cases = []
    for shape in shapes if implementation else shapes[:1]:
        offset = shape[-1] - shape[-2] - 1
        options = {"is_causal": True, "local_window_size": shape[-1] // 2, "query_offset": offset}
        case = attention_softmax(shape, dtype, shape[-2:], shape[-1:], alibi=True, **options)
        case.arrays["bias"][1], case.arrays["bias"][:, -3] = -np.inf, -np.inf
        future = ~np.tri(*shape[-2:], offset, dtype=bool)
        case = spoil(case, future | ~case.arrays["mask"])
        cases.append(case.given(scale=np.array(0.4, np.float32)))
    for results in check(cases, implementation):
        assert not results["out"][..., 1, :].any()
    (differentiated,) = run_on_cpu(cases[:1], "xla")
    assert all(np.isfinite(x).all() for x in differentiated.values())


def test_attention_without_queries_or_keys(implementation):
    shapes = [(2, 0, 3), (2, 3, 0), (0, 2, 3, 3)]
    check([attention_softmax(x, BF16, x[-2:], is_causal=True) for x in shapes], implementation)


def test_attention_weights_give_dot_product_attention(implementation):
    rng = np.random.default_rng(0)
    query, key, value = rng.normal(size=(3, 2, 10, 3, 8)).astype(F32)
    options = {"scale": 0.3, "is_causal": True, "query_offset": -1, "alibi_slopes": [0.1, 0.2, 0.3]}
    scores = np.einsum("bthd,bshd->bhts", query, key)
    weights = jk.attention_softmax(scores, **options, implementation=implementation)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jk.dot_product_attention(query, key, value, **options)
    assert_same(np.einsum("bhts,bshd->bthd", np.asarray(weights), value), expected, F32)


@pytest.mark.parametrize("convert", [int, np.int32])
@pytest.mark.parametrize(
    ("offset", "window", "expected"),
    [
        (2**31 - 1, (2**31 - 3, 0), [[0, 0, 0.5, 0.5], [0, 0, 0, 1]]),
        (-(2**31) + 1, (0, 2**31 - 1), [[1, 0, 0, 0], [0.5, 0.5, 0, 0]]),
        (2**31 - 1, 2**40, [[0.25] * 4] * 2),
    ],
)
def test_window_at_the_ends_of_int32(implementation, offset, window, expected, convert):
    out = jk.attention_softmax(
        np.zeros((1, 2, 4), F32),
        query_offset=convert(offset),
        local_window_size=window,
        implementation=implementation,
    )
    np.testing.assert_allclose(out[0], expected, rtol=1e-6)


def test_infinite_bias_hides_a_score_that_is_not_finite(implementation):
    scores = np.array([[[0, np.nan, np.inf, 0]]], F32)
    bias = np.array([0, -np.inf, -np.inf, 0], F32)

    def weights(scores, scale):
        return jk.attention_softmax(scores, bias, scale=scale, implementation=implementation)[0, 0]

    np.testing.assert_allclose(weights(scores, 1.0), [0.5, 0, 0, 0.5], rtol=1e-6)
    scores_grad, scale_grad = jax.grad(lambda *xs: weights(*xs)[0], (0, 1))(scores, 1.0)
    np.testing.assert_allclose(scores_grad[0, 0], [0.25, 0, 0, -0.25], rtol=1e-6)
    assert scale_grad == 0


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_integers_and_booleans(implementation, name, dtype):
    x, where = np.array([[0, 1, 5], [3, 0, 0]]).astype(dtype), np.array([True, True, False])
    wide = np.float64 if dtype == np.int64 else np.float32
    with jax.enable_x64():
        for options in ({}, {"axis": 0}, {"where": where}):
            actual = getattr(jk, name)(x, **options, implementation=implementation)
            assert_same(actual, getattr(jax.nn, name)(x.astype(wide), **options), wide)


def test_large_integers_stay_apart(implementation):
    x = np.array([[2**30, 2**30 + 1, -(2**31)], [2**30, 2**30 + 1, 2**31 - 1]], np.int32)
    where = np.array([[True, True, True], [True, True, False]])
    out = jk.softmax(x, where=where, implementation=implementation)
    np.testing.assert_allclose(out, [[1 / (1 + np.e), 1 / (1 + 1 / np.e), 0]] * 2, rtol=1e-6)

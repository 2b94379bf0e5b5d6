"""The four norms: every option, mixed dtypes, and inputs that are hard to get right."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from rounding import assert_same
from row_trial import FLOATS, NORMS, check, norm, run

BF16, F16, F32, F64 = FLOATS
# Where the width is a multiple of 8, the forward pass has a kernel for each.
FEW_ROWS, MANY_ROWS = 9, 201
few_and_many_rows = pytest.mark.parametrize(
    "rows", [FEW_ROWS, pytest.param(MANY_ROWS, marks=pytest.mark.gpu)]
)


@pytest.mark.parametrize("dtype", [F32, F64], ids=["float32", "float64"])
def test_paddle_shapes(implementation, dtype):
    cases = [
        norm("layer_norm", (2, 3, 4, 5), dtype, without=x, begin_axis=axis, return_stats=True)
        for axis in (1, 3)
        for x in ((), ("scale",), ("bias",), ("scale", "bias"))
    ]
    check(cases, implementation)


def test_flat_weights_and_any_number_of_leading_axes(implementation):
    shaped = norm("layer_norm", (2, 3, 4, 5), F32, begin_axis=-2)
    flat = shaped.given(**{x: shaped.arrays[x].reshape(-1) for x in ("scale", "bias")})
    whole = norm("layer_norm", (3, 50), BF16, begin_axis=0, return_stats=True)
    check(
        [
            flat,
            whole,
            norm("rms_norm", (70,), F16),
            norm("rms_norm", (2, 1, 3, 2, 9), F32, begin_axis=3),
        ],
        implementation,
    )


@few_and_many_rows
def test_each_weight_is_optional(implementation, rows):
    cases = [
        norm("add_layer_norm", (rows, 72), BF16, without=x)
        for x in itertools.combinations(("scale", "bias", "input_bias"), 2)
    ]
    cases += [norm(x, (rows, 72), BF16, without=("scale", "bias", "input_bias")) for x in NORMS]
    check(cases, implementation)


@pytest.mark.parametrize(
    ("rows", "width"),
    [(11, 40), (11, 1031), (11, 20_008), pytest.param(MANY_ROWS, 1024, marks=pytest.mark.gpu)],
)
def test_mixed_dtypes(implementation, rows, width):
    # The dtypes of x, the weights and the residual.
    mixes = [(BF16, BF16, BF16), (F16, F16, F32), (F32, BF16, BF16), (BF16, F16, F16)]
    mixes += [(F64, F32, F32), (BF16, F64, BF16), (F32, F32, F64)]
    if implementation is None:
        mixes = mixes[width % 3 :: 3]
    cases = [norm("add_layer_norm", (rows, width), *mix) for mix in mixes]
    cases += [norm("rms_norm", (rows, width), *mix[:2]) for mix in mixes]
    check(cases, implementation)


def test_epsilon(implementation):
    cases = [norm(x, (5, 40), F64, epsilon=eps) for x in NORMS[:2] for eps in (0, 0.1)]
    check(cases, implementation)


def test_cancellation(implementation):
    x = np.arange(40_000, 40_004, dtype=np.float32)
    out = jk.layer_norm(x, epsilon=1e-5, implementation=implementation)
    np.testing.assert_allclose(out, [-1.3416, -0.4472, 0.4472, 1.3416], atol=5e-5)


def test_variance_beside_a_huge_mean(implementation):
    shapes = [(2, width) for width in (24, 1000, 5001, 70_000, 600_000)] + [(MANY_ROWS, 1000)]
    cases = [norm("layer_norm", x, F32, mean=10_000, return_stats=True) for x in shapes]
    for case, results in zip(cases, check(cases, implementation), strict=True):
        # A mean that is a few roundings off adds only the square of that to the variance.
        atol = 8 * np.spacing(np.float32(10_000))
        np.testing.assert_allclose(results["variance"], case.exact()["variance"].value, atol=atol)


def test_constant_rows_and_float16_squares_that_overflow(implementation):
    cases = [norm(function, (6, x), F16) for function in NORMS[:2] for x in (300, 304)]
    for case in cases:
        case.arrays["x"][:2] = [[0], [3]]
        case.arrays["x"][2:] *= 10_000
    check(cases, implementation)


@pytest.mark.parametrize("function", NORMS)
def test_nan_stays_in_its_row(implementation, function):
    cases = [norm(function, (7, width), BF16) for width in (5, 100, 1000, 4099)]
    dirty = [
        case.given(x=np.where(np.arange(7)[:, None] == 3, np.nan, case.arrays["x"]).astype(BF16))
        for case in cases
    ]
    results = run(cases + dirty, implementation)
    for clean, spoiled in zip(results[:4], results[4:], strict=True):
        for name in ("out", "x_grad"):
            assert np.isnan(spoiled[name][3].astype(F32)).all()
            assert (
                np.delete(spoiled[name], 3, 0).tobytes() == np.delete(clean[name], 3, 0).tobytes()
            )


def test_empty_arrays(implementation):
    cases = [norm(x, shape, F32) for x in NORMS[1:3] for shape in ((0, 8), (3, 0))]
    check([*cases, norm("layer_norm", (3, 0), BF16, return_stats=True)], implementation)


@few_and_many_rows
def test_normed_is_the_norm_of_the_total_as_returned(implementation, rows):
    # In bfloat16 the total cannot tell these apart, so its norm is zero.
    x = np.tile(np.linspace(0, 0.4, 64, dtype=np.float32), (rows, 1))
    residual = np.full(x.shape, 256, BF16)
    normed, total = jax.jit(lambda *xs: jk.add_layer_norm(*xs, implementation=implementation))(
        x, residual
    )
    np.testing.assert_array_equal(total, residual)
    np.testing.assert_array_equal(normed, np.zeros_like(x))


def test_gradient_through_one_result_alone(implementation):
    x = norm("layer_norm", (3, 8), F32).arrays["x"]

    @jax.jit
    def grads(x):
        def results(x):
            _, mean, variance = jk.layer_norm(x, return_stats=True, implementation=implementation)
            return mean, variance, jk.add_rms_norm(x, 2 * x, implementation=implementation)[1]

        return [jax.grad(lambda x, i=i: results(x)[i].sum())(x) for i in range(3)]

    expected = np.broadcast_arrays(1 / 8, (x - x.mean(-1, keepdims=True)) / 4, 3)
    np.testing.assert_allclose(grads(x), expected, atol=8 * np.finfo(np.float32).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70_001, 24), (3001, 1000), (300, 8193), (40, 70_000)], ids=str)
def test_weight_gradients_repeat_bit_for_bit(implementation, shape):
    case = norm("add_layer_norm", shape, BF16)
    program = jax.jit(lambda arrays: case.both_passes(arrays, implementation))
    arrays = jax.device_put(case.arrays)
    first, *others = jax.device_get([program(arrays) for _ in range(5)])
    for other, name in itertools.product(others, first):
        assert other[name].tobytes() == first[name].tobytes(), name


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(3, 700, 100), (5, 3, 4099), (2, 2, 70_000), (70_000, 2, 8)], ids=str
)
def test_mapped_weights_keep_their_gradients_apart(implementation, shape):
    case = norm("add_layer_norm", shape, F32)
    rng = np.random.default_rng(1)
    arrays = case.arrays | {"scale": rng.normal(size=(shape[0], shape[2])).astype(F32)}
    axes = {name: None if x.ndim == 1 else 0 for name, x in arrays.items()}

    def mapped(implementation):
        function = jax.vmap(lambda x: case.both_passes(x, implementation), (axes,))
        return jax.device_get(jax.jit(function)(arrays))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = mapped(None)
    assert_same(mapped(implementation), expected, F32)


@pytest.mark.parametrize("copies", [1, 8])
def test_float16_total_is_normed_as_returned_at_both_ends_of_its_range(implementation, copies):
    x = np.tile(np.array([[1e-7, 4e-8, 1e-8], [7e4, 1, 1]], F32), copies)
    normed, total = jk.add_rms_norm(
        x, np.zeros_like(x, F16), epsilon=0, implementation=implementation
    )
    np.testing.assert_array_equal(total[:, :3], [[2**-23, 2**-24, 0], [np.inf, 1, 1]])
    np.testing.assert_allclose(normed[0, :3], np.array([2, 1, 0]) / np.sqrt(5 / 3), rtol=1e-6)
    assert np.isnan(normed[1, 0])


# Rows for part of a warp, a block, a cluster and several launches, and for both forward kernels.
SHAPES = [(6, 5), (6, 768), (6, 1031), (MANY_ROWS, 768), (6, 70_001), (6, 600_000)]


def with_rows(function, shape, dtype, rows):
    """A case without biases whose rows, or totals, repeat these."""
    case = norm(function, shape, dtype, without=("bias", "input_bias"))
    case = case.given(x=np.resize(rows, shape).astype(dtype))
    return case.given(residual=np.zeros(shape, dtype)) if "residual" in case.arrays else case


@pytest.mark.parametrize("function", ["layer_norm", "add_layer_norm"])
@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=["bfloat16", "float32", "float64"])
def test_a_constant_row_gives_zeros(implementation, function, dtype):
    levels = np.array([0, 1234.567, -0.1, 7.7e9, 1.3e30, -3e38])[:, None]
    shapes = SHAPES if implementation else SHAPES[:3]
    cases = [with_rows(function, x, dtype, levels.repeat(x[1], 1)) for x in shapes]
    zeros = [x.given(x=np.zeros_like(x.arrays["x"])) for x in cases]
    results = run(cases + zeros, implementation)
    for actual, expected in zip(results[: len(cases)], results[len(cases) :], strict=True):
        assert (actual["out"] == 0).all()
        assert (actual["scale_grad"] == 0).all()
        assert_same(actual["x_grad"], expected["x_grad"], dtype)


def test_a_nearly_constant_row(implementation):
    x = np.full(768, 1234.567, F32)
    x[::3] = np.nextafter(x[0], np.inf, dtype=F32)
    deviations = x.astype(float) - x.astype(float).mean()
    expected = deviations / np.sqrt(np.square(deviations).mean() + 1e-6)
    np.testing.assert_allclose(jk.layer_norm(x, implementation=implementation), expected, rtol=1e-5)


@pytest.mark.parametrize("function", NORMS)
def test_squares_that_overflow_give_nan(implementation, function):
    cases = []
    for shape in SHAPES if implementation else SHAPES[:2]:
        signs = (-1.0) ** np.arange(shape[1])
        for dtype, huge in ((BF16, 1e20), (F32, 1e20), (F64, 1e160)):
            # All squares overflow, or one, or only their sum.
            one = np.where(np.arange(shape[1]) == 3, huge, signs)
            rows = [signs, huge * signs, one, {F64: 1e154}.get(dtype, 1.5e19) * signs]
            cases.append(with_rows(function, shape, dtype, np.array(rows)))
    for results in run(cases, implementation):
        for name in ("out", "x_grad"):
            assert np.isfinite(results[name][::4]).all()
            assert np.isnan(results[name][1:4]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [5, 77, 1001, 50_257, 4096])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_row_has_the_same_bits_wherever_it_stands(width, dtype, implementation):
    rows = np.random.default_rng(0).normal(3, 1, (2, 1, width))
    x, residual = np.repeat(rows, 139, 1).astype(dtype)

    @jax.jit
    def norms(x, residual):
        wide = residual.astype(jnp.float32)
        return (
            jk.layer_norm(x, implementation=implementation),
            jk.rms_norm(wide, implementation=implementation),
            jk.add_layer_norm(x, residual, implementation=implementation)[0],
        )

    for out in map(np.asarray, norms(x, residual)):
        assert (out == out[0]).all()

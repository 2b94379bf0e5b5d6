"""The kernels for plain norms in 16 bits: those for small arrays, and Hopper's for wide rows."""

import itertools

import numpy as np
import pytest

from row_trial import FLOATS, check, norm, run

BF16, F16, F32, _ = FLOATS

pytestmark = pytest.mark.gpu

# Whole and partly filled teams of each size.
SHORT_WIDTHS = (8, 64, 72, 128, 256, 264, 512, 768, 1024, 1032, 2048, 2056, 4096, 5120, 8192)
# One block, clusters of each size, and the backward pass with 64 columns for a thread.
WIDE_WIDTHS = (2561, 8200, 14_337, 16_384, 20_001, 50_257, 100_003, 131_072, 229_377, 262_144)
WIDE_ELEMENTS = 12 * 2**20


def wide_shape(width):
    """More steps than stages, and a last one that not all clusters take."""
    return WIDE_ELEMENTS // width | 1, width


def function_and_dtype(turn):
    return ("layer_norm", "layer_norm", "rms_norm")[turn % 3], (BF16, F16)[turn % 2]


@pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("dtype", "weights"), [(BF16, F32), (BF16, BF16), (F16, F32), (F16, F16)])
def test_short_rows(implementation, function, dtype, weights):
    check([norm(function, (67, x), dtype, weights) for x in SHORT_WIDTHS], implementation)


@pytest.mark.parametrize("shape", [(40_001, 40), (5003, 520), (1001, 4096), (133, 4104)], ids=str)
def test_short_rows_in_several_steps(implementation, shape):
    check([norm("layer_norm", shape, BF16)], implementation)


@pytest.mark.parametrize(("turn", "width"), list(enumerate(WIDE_WIDTHS)))
def test_wide_rows(implementation, turn, width):
    function, dtype = function_and_dtype(turn)
    weights = dtype if turn % 4 > 1 else F32
    check([norm(function, wide_shape(width), dtype, weights)], implementation)


@pytest.mark.parametrize(("turn", "width"), list(enumerate((1544, 1792, 3584, 5128, 7168, 8192))))
def test_narrower_rows_in_large_arrays(implementation, turn, width):
    # Past the short norms' forward pass. `tests/host/rowwise.cc` has the kernels that these take.
    function, dtype = function_and_dtype(turn)
    check([norm(function, (2**24 // width + 3, width), dtype)], implementation)


SHAPES = [(67, 72), (67, 1000), (67, 8184), wide_shape(20_001), wide_shape(32_776)]


@pytest.mark.parametrize("shape", SHAPES[1::2], ids=str)
@pytest.mark.parametrize("without", [("scale",), ("bias",), ("scale", "bias")], ids="-".join)
def test_absent_weights(implementation, shape, without):
    check([norm("layer_norm", shape, BF16, without=without)], implementation)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("return_stats", [False, True])  # Their cotangents need the general kernel.
def test_large_means_and_outliers(implementation, shape, return_stats):
    case = norm("layer_norm", shape, F16, mean=300, return_stats=return_stats)
    case.arrays["x"][::2, 0] = 30_000
    case.arrays["x"][::3, shape[1] // 2] = -30_000
    check([case], implementation)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_constant_rows_give_zeros(implementation, shape):
    levels = {BF16: [0, -0.1, 1234.5, 7.7e9, -3e38], F16: [0, 6e-8, 0.9995, -2047, 65_504]}
    cases = []
    for dtype, values in levels.items():
        case = norm("layer_norm", shape, dtype, without=("bias",))
        x = np.resize(values, shape[0])[:, None].repeat(shape[1], 1)
        cases.append(case.given(x=x.astype(dtype)))
    for results in run(cases, implementation):
        assert (results["out"] == 0).all()
        assert (results["scale_grad"] == 0).all()
        assert np.isfinite(results["x_grad"].astype(F32)).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_row_depends_on_neither_its_place_nor_its_neighbours(implementation, shape):
    cases = [norm(function, shape, BF16) for function in ("layer_norm", "rms_norm")]
    for case in cases:
        for name in ("x", "out_grad"):
            case.arrays[name][:] = case.arrays[name][0]
        case.arrays["x"][3, -1], case.arrays["x"][5, 0] = np.nan, 1e20
    for results, name in itertools.product(run(cases, implementation), ("out", "x_grad")):
        assert np.isnan(results[name][[3, 5]].astype(F32)).all()
        others = np.delete(results[name], [3, 5], 0).astype(F32)
        assert (others == others[0]).all()

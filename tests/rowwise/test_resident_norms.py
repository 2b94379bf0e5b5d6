"""The norms' kernels for rows of one 16-bit type, in each way that they hold a row."""

import numpy as np
import pytest

from row_trial import FLOATS, broadcast_norm, check, norm, run

BF16, F16, F32, _ = FLOATS

pytestmark = pytest.mark.gpu

# In a small array, a warp holds 512 columns if the width is a multiple of 8, and else 640.
WIDTHS = {
    "lanes": (1, 7, 8, 40, 41, 64, 77, 257, 264),
    "warps": (512, 520, 639, 641, 1025, 3072, 8192, 10_239),
    "cluster": (8200, 10_241, 50_257, 131_072, 163_839),
}


def taking_turns(turn, shape):
    function = ("layer_norm", "add_layer_norm", "rms_norm", "layer_norm", "add_rms_norm")[turn % 5]
    dtype = (BF16, F16)[turn % 2]
    weights = (F32, dtype, F32)[turn % 3]
    if shape[-1] % 8 == 0 and not function.startswith("add_"):
        weights = (F16, BF16)[turn % 2]  # The short norms would take the others.
    return norm(function, shape, dtype, weights, without=("input_bias",))


@pytest.mark.parametrize("holder", WIDTHS)
def test_one_step_and_a_partial_one(implementation, holder):
    # Up to a row for each multiprocessor, another kernel takes aligned rows that fit a block.
    rows = 11 if holder == "cluster" else 203
    check([taking_turns(i, (rows, x)) for i, x in enumerate(WIDTHS[holder])], implementation)


@pytest.mark.parametrize(
    ("turn", "shape"),
    list(enumerate([(100_003, 77), (60_001, 128), (5501, 1025), (1601, 5120), (401, 20_001)])),
    ids=str,
)
def test_more_steps_than_stages(implementation, turn, shape):
    check([taking_turns(turn, shape)], implementation)


# Large arrays give a thread more columns: 24, 24, 32, 40, 28, 36 and 36.
LONGER = (648, 768, 4096, 5120, 777, 1025, 2049)


def large_shape(width):
    return 2**23 // width + 3, width


@pytest.mark.parametrize("width", LONGER)
@pytest.mark.parametrize("turn", range(5))
def test_more_columns_for_a_thread(implementation, turn, width):
    check([taking_turns(turn, large_shape(width))], implementation)


@pytest.mark.parametrize("width", [768, 1025])
def test_more_columns_in_groups(implementation, width):
    shape, weights = (37, 2**18 // width + 1, width), (37, 1, width)
    check([broadcast_norm("layer_norm", shape, BF16, BF16, weights, weights)], implementation)


def test_groups_that_start_anywhere_in_a_vector(implementation):
    shapes = [(3, 701, 77), (5, 67, 3072), (300, 3, 641), (3, 5, 10_241)]
    cases = [
        broadcast_norm("layer_norm", x, BF16, BF16, (x[0], 1, x[2]), (x[0], 1, x[2]))
        for x in shapes
    ]
    check(cases, implementation)


# With float32 weights, the short norms take the aligned width.
@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        *(((203, width), F32) for width in (77, 1025, 4096, 20_001)),
        ((203, 4096), BF16),
        *((large_shape(width), BF16) for width in (1025, 4096)),
    ],
    ids=str,
)
@pytest.mark.parametrize("return_stats", [False, True])  # Their cotangents need the general kernel.
def test_large_means_and_outliers(implementation, shape, weights, return_stats):
    case = norm("layer_norm", shape, F16, weights, mean=300, return_stats=return_stats)
    # Each warp looks for a center near its first element.
    case.arrays["x"][::2, 0] = 30_000
    case.arrays["x"][::3, shape[1] // 2] = -30_000
    check([case], implementation)


@pytest.mark.parametrize(
    "shape", [(139, 77), (139, 1025), (139, 20_001), large_shape(777), large_shape(2049)], ids=str
)
def test_a_row_has_the_same_gradient_wherever_it_stands(implementation, shape):
    case = norm("layer_norm", shape, BF16)
    case = case.given(**{x: case.arrays[x][:1].repeat(shape[0], 0) for x in ("x", "out_grad")})
    (results,) = run([case], implementation)
    bits = results["x_grad"].view(np.uint16)
    assert (bits == bits[0]).all()

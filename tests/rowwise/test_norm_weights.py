"""The norms' `scale_offset`, and weights that broadcast against `x`."""

import math
import re

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._ops.rowwise import norm_buffers
from jaxkern._ops.rowwise.reference import norm as reference
from lowering import custom_calls, lower, parse
from rounding import assert_same
from row_trial import FLOATS, NORMS, broadcast_norm, check, norm

BF16, F16, F32, F64 = FLOATS
FORWARD, BACKWARD = "jaxkern_norm_forward", "jaxkern_norm_backward"

# The shapes of x, scale and bias. None is a weight that all rows share.
SHAPES = {
    "adaptive": ((3, 21, 72), (3, 1, 72), (3, 1, 72)),
    "scale alone": ((3, 21, 77), (3, 1, 77), None),
    "bias alone": ((3, 21, 72), None, (3, 1, 72)),
    "heads last": ((2, 9, 3, 40), (1, 1, 3, 40), (1, 1, 3, 40)),
    "heads first": ((2, 3, 17, 40), (1, 3, 1, 40), None),
    "crossed": ((2, 5, 3, 33), (2, 1, 1, 33), (1, 1, 3, 33)),
    "each row": ((2, 5, 72), (2, 5, 72), (1, 5, 72)),
}


def case_of(name, function="layer_norm", dtype=BF16, weights=None, **options):
    shape, scale, bias = SHAPES[name]
    return broadcast_norm(function, shape, dtype, weights, scale, bias, **options)


@pytest.mark.parametrize("name", SHAPES)
def test_broadcast_weights(implementation, name):
    check([case_of(name, "add_layer_norm", BF16, BF16)], implementation)


@pytest.mark.parametrize("name", ["adaptive", "heads last"])
def test_each_norm_and_dtype(implementation, name):
    cases = [
        case_of(name, "layer_norm", F32, return_stats=True),
        case_of(name, "rms_norm", F64, F32),
        case_of(name, "add_rms_norm", F16, residual=F32, scale_offset=1),
    ]
    check(cases, implementation)


@pytest.mark.gpu
def test_many_and_wide_rows(implementation):
    shapes = [((4, 700, 1152), (4, 1, 1152)), ((2, 600, 8, 128), (1, 1, 8, 128))]
    shapes += [((2, 3, 70_001), (2, 1, 70_001)), ((3, 2, 12_289), (1, 2, 12_289))]
    check([broadcast_norm("layer_norm", x, BF16, scale=own) for x, own in shapes], implementation)


def test_size_one_on_normalized_axes(implementation):
    cases = [
        broadcast_norm("layer_norm", (3, 5, 40), BF16, BF16, (3, 1, 1), (1, 1, 1)),
        broadcast_norm("layer_norm", (2, 3, 4, 9), F32, scale=(2, 1, 1, 9), begin_axis=2),
        broadcast_norm("rms_norm", (2, 3, 4, 9), F32, scale=(1, 3, 4, 9), begin_axis=2),
    ]
    check(cases, implementation)


def test_empty_arrays(implementation):
    shapes = [((2, 0, 8), (2, 1, 8)), ((0, 3, 8), (1, 3, 8)), ((2, 3, 0), (2, 3, 1))]
    check([broadcast_norm("rms_norm", x, F32, scale=own) for x, own in shapes], implementation)


def test_scale_offset(implementation):
    cases = [
        norm("rms_norm", (9, 72), BF16, BF16, scale_offset=1),
        norm("rms_norm", (5, 3, 11), F64, F32, scale_offset=-0.1, begin_axis=1),
        norm("add_rms_norm", (201, 72), F32, F16, scale_offset=0.3),
    ]
    check(cases, implementation)


def test_scale_offset_is_added_in_float32(implementation):
    # In bfloat16, 1 + 2**-10 is 1.
    x, scale = np.ones((2, 8), F32), np.full(8, 2**-10, BF16)
    with jax.numpy_dtype_promotion("strict"):
        out = jk.rms_norm(x, scale, scale_offset=1, epsilon=0, implementation=implementation)
    np.testing.assert_allclose(out, 1 + 2**-10, rtol=4 * np.finfo(F32).eps)


def test_sums_over_groups_lose_no_small_term(implementation):
    # The first group's share is 257, which bfloat16 would round to 256.
    x, scale = np.ones((2, 2, 8), BF16), np.ones((2, 1, 8), BF16)
    cotangent = np.array([[256, 1], [-256, 0]], BF16)[..., None].repeat(8, -1)
    _, vjp = jax.vjp(
        lambda bias: jk.layer_norm(x, scale, bias, implementation=implementation), x[0, 0]
    )
    np.testing.assert_array_equal(vjp(cotangent)[0], np.ones(8, BF16))


def launch_in_plain_jax(operands, shapes):
    """The backward custom call, which holds its buffers to what the handler accepts."""
    *leading, width = operands["out_grad"].shape
    weights = {name: x for name, x in (operands | shapes).items() if re.search("scale|bias", name)}
    for x in weights.values():
        assert np.broadcast_shapes(x.shape, (*leading, width)) == (*leading, width)
        assert (x.ndim, x.shape[-1]) == (len(leading) + 1, width)
    rank = max(i + 1 for x in weights.values() for i, size in enumerate(x.shape[:-1]) if size > 1)
    grads = reference.backward(operands, reference.Options(centers=True, epsilon=1e-6))
    for name in weights.keys() & shapes.keys():
        assert shapes[name].size == math.prod(leading[:rank]) * width, name
        grads[name] = grads[name].sum(range(rank, len(leading)))
    return {name: grads[name].reshape(x.shape).astype(x.dtype) for name, x in shapes.items()}


@pytest.mark.host
@pytest.mark.parametrize("name", SHAPES)
def test_adapter_around_the_backward_call(name):
    case = case_of(name, dtype=F32, return_stats=True)
    x, exact = case.arrays["x"], case.exact()
    arrays = {name: np.array(y, ndmin=x.ndim) for name, y in case.arrays.items()}
    operands = {name: arrays[name] for name in ("x", "scale", "out_grad")}
    operands |= {name: exact[name].value.astype(F32) for name in ("mean", "variance")}
    operands |= {name: case.arrays[name] for name in ("mean_grad", "variance_grad")}
    expected = {
        f"{name}_grad": exact[f"{name}_grad"].value.reshape(arrays[name].shape).astype(F32)
        for name in ("x", "scale", "bias")
    }
    adapted = jax.jit(lambda xs: norm_buffers.adapt(launch_in_plain_jax, xs, expected, None))
    assert_same(adapted(operands), expected, F32)


def lowered(case, implementation="cuda"):
    return lower(lambda arrays: case.both_passes(arrays, implementation), case.arrays)


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "x", "scale", "sums", "groups", "around"),
    [
        ("adaptive", "3x21x72", "3x1x72", "3x1x72xbf16", 3, set()),
        ("heads first", "2x3x17x40", "1x3x1x40", "2x3x1x40xf32", 6, {"reduce"}),
        ("heads last", "3x2x9x40", "3x1x1x40", "3x1x1x40xbf16", 3, {"transpose"}),
        ("crossed", "2x3x5x33", "2x1x1x33", "2x3x1x33xf32", 6, {"transpose", "reduce"}),
    ],
)
def test_no_weight_or_gradient_has_the_size_of_x(extension, name, x, scale, sums, groups, around):
    case = case_of(name, weights=BF16)
    text, (*leading, width) = lowered(case), case.arrays["x"].shape
    assert custom_calls(text) == [FORWARD, BACKWARD]
    given = {name: "x".join(map(str, y.shape)) + "xbf16" for name, y in case.arrays.items()}
    assert parse(text, FORWARD)[1].items() >= {name: given[name] for name in ("x", "scale")}.items()

    _, operands, results = parse(text, BACKWARD)
    assert operands["x"] == operands["out_grad"] == results["x_grad"] == f"{x}xbf16"
    assert operands["scale"] == f"{scale}xbf16"
    assert results["scale_grad"] == results["bias_grad"] == sums
    scratch = extension.norm_backward_workspace(groups, math.prod(leading) // groups, width, 4)
    assert results["workspace"] == f"{scratch}xui8"
    assert set(re.findall(r"stablehlo\.(transpose|reduce)\b", text)) == around


@pytest.mark.host
@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize("function", NORMS[1::2])
def test_kernels_get_the_offset_scale_in_float32(function):
    text = lowered(norm(function, (2, 3, 8), BF16, BF16, scale_offset=1))
    assert custom_calls(text) == [FORWARD, BACKWARD]
    assert parse(text, FORWARD)[1]["scale"] == parse(text, BACKWARD)[1]["scale"] == "1x1x8xf32"


@pytest.mark.host
@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(
    ("shape", "scale", "cause"),
    [
        ((2, 3, 8), (2, 3, 1), r"scale of the shape \(2, 3, 1\) would have to be repeated"),
        ((2,) * 9 + (8,), (2, 1) * 4 + (2, 8), "at most 4 runs.*scale has the shape"),
    ],
)
def test_weights_that_no_kernel_covers(shape, scale, cause):
    case = broadcast_norm("rms_norm", shape, F32, scale=scale)
    with pytest.warns(jk.FallbackWarning, match=f"rms_norm.*{cause}") as caught:
        assert custom_calls(lowered(case, None)) == []
    assert len(caught) == 1
    with pytest.raises(ValueError, match=cause):
        lowered(case)
    check([case], None)

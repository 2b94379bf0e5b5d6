"""The buffers and attributes of attention's custom calls, read from programs lowered for CUDA."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

import jaxkern as jk
from attention_options import EVERY_OPTION, OPTIONS, with_options
from attention_trial import both_passes, inputs, with_residual_grad
from lowering import custom_calls, lower, parse
from registry.contract_row import both_passes as both_passes_of

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

FORWARD, BACKWARD = "jaxkern_attention_forward", "jaxkern_attention_backward"


def lower_attention(arrays, **options):
    return lower(functools.partial(both_passes, **options), arrays)


def operations(text):
    return re.findall(r"stablehlo\.(\w+)", text)


def workspace(extension, is_backward, *sizes, **changes):
    names = ("batch", "queries", "keys", "heads", "key_heads", "head_size", "value_size")
    plain = {"itemsize": 2, "mask_shape": None, "has_segments": False, "reproducible": False}
    plain["corrects_query_grad"] = is_backward
    problem = dict(zip(names, sizes, strict=True)) | plain | changes
    return {"workspace": f"{extension.attention_workspace(is_backward=is_backward, **problem)}xui8"}


def test_plain_call_is_two_custom_calls_and_nothing_else(extension):
    text = lower_attention(inputs(5, 7, 4, 2, 16, 8, (3, 2)), is_causal=True, query_offset=-2)
    assert operations(text) == ["custom_call"] * 2

    attributes = {"is_causal": "true", "query_offset": "-2 : i64", "scale": "2.500000e-01 : f64"}
    qkv = {"query": "3x2x5x4x16xbf16", "key": "3x2x7x2x16xbf16", "value": "3x2x7x2x8xbf16"}
    saved = dict.fromkeys(("out", "out_low"), "3x2x5x4x8xbf16")
    saved |= dict.fromkeys(("residual", "residual_low"), "3x2x5x4xf32")
    grads = {f"{name}_grad": x for name, x in qkv.items()} | {"typical_key": "6x2x16xf32"}
    sizes = (6, 5, 7, 4, 2, 16, 8)
    assert parse(text, FORWARD) == (attributes, qkv, saved | workspace(extension, False, *sizes))
    assert parse(text, BACKWARD) == (
        attributes,
        qkv | saved | {"out_grad": saved["out"]},
        grads | workspace(extension, True, *sizes),
    )


def test_buffers_of_all_options(extension):
    arrays, options = with_options(inputs(200, 203, 4, 2, 5, 100), EVERY_OPTION)
    text = lower_attention(arrays, **options | {"local_window_size": (9, 2**40)})
    attributes = {
        "is_causal": "true",
        "window_left": "9 : i64",
        "softcap": "2.000000e+00 : f64",
        "dropout_rate": "3.000000e-01 : f64",
        "reproducible": "true",
    }
    qkv = {"query": "2x200x4x8xbf16", "key": "2x203x2x8xbf16", "value": "2x203x2x104xbf16"}
    operands = qkv | {
        "scale": "2xf32",
        **dict.fromkeys(("query_offset", "query_lengths", "key_lengths"), "2xi32"),
        "bias": "1x4x200x208xbf16",
        "mask": "2x1x200x203xi1",
        "query_segments": "2x200xi32",
        "key_segments": "2x203xi32",
        **dict.fromkeys(("alibi_slopes", "sinks"), "2x4xf32"),
        "dropout_seeds": "2x4x2xui32",
    }
    out, rows = "2x200x4x104xbf16", "2x200x4xf32"
    saved = {"out": out, "out_low": out, "residual": rows, "residual_low": rows}
    grads = {f"{name}_grad": x for name, x in qkv.items()} | {
        "scale_grad": rows,
        "sinks_grad": rows,
        "bias_grad": "1x1x4x200x208xbf16",
        "alibi_slopes_grad": "2x2x4x128x64xf32",
        "typical_key": "2x2x8xf32",
    }
    sizes = (2, 200, 203, 4, 2, 8, 104)
    changes = {"mask_shape": (2, 1, 200, 203), "has_segments": True, "reproducible": True}
    scratch = [workspace(extension, x, *sizes, **changes) for x in (False, True)]
    assert parse(text, FORWARD) == (attributes, operands, saved | scratch[0])
    cotangents = {"out_grad": out, "residual_grad": rows}
    assert parse(text, BACKWARD) == (attributes, operands | saved | cotangents, grads | scratch[1])


@pytest.mark.parametrize("name", OPTIONS)
def test_no_option_falls_back_or_saves_more_than_it_needs(name):
    arrays, options = with_options(inputs(dtype=np.float32), [name])
    text = lower_attention(arrays, **options)
    assert custom_calls(text) == [FORWARD, BACKWARD]
    assert "out_low" not in text


def test_inference_asks_for_no_low_parts():
    x, bias = inputs()["query"], np.zeros(40, np.float32)
    text = lower(jk.dot_product_attention, x, x, x, bias)
    assert list(parse(text, FORWARD)[2]) == ["out", "residual", "workspace"]


def test_traced_values_are_operands():
    traced = {"scale": np.float16(1), "query_offset": np.int8(1)}
    text = lower_attention(with_residual_grad(inputs(5)) | traced)
    for name in (FORWARD, BACKWARD):
        attributes, operands, results = parse(text, name)
        assert attributes == {"is_causal": "false"}
        assert (operands["scale"], operands["query_offset"]) == ("2xf32", "2xi32")
    assert operands["residual_grad"] == results["scale_grad"] == "2x5x2xf32"


def test_gradients_of_options_are_left_out_unless_needed():
    def query_grad(x, traced):
        return jax.grad(lambda q: jk.dot_product_attention(q, x, x, **traced).sum())(x)

    traced = {"scale": 0.5, "bias": np.ones(40), "alibi_slopes": np.ones(2), "sinks": np.ones(2)}
    _, operands, results = parse(lower(query_grad, inputs()["query"], traced), BACKWARD)
    assert set(traced) < set(operands)
    assert "residual_grad" not in operands
    assert list(results) == ["query_grad", "key_grad", "value_grad", "typical_key", "workspace"]


def test_vmap_adds_a_batch_axis_and_no_copy():
    text = lower(jax.vmap(both_passes), inputs(5, batch=(3, 2)))
    assert operations(text) == ["custom_call"] * 2
    assert parse(text, FORWARD)[1]["query"] == "3x2x5x2x64xbf16"


def test_aligned_bias_and_mask_are_passed_as_they_are():
    arrays = inputs(48) | {
        "bias": np.zeros((1, 2, 48, 48), jnp.bfloat16),
        "mask": np.ones((2, 1, 1, 48), bool),
    }
    assert operations(lower_attention(arrays)) == ["custom_call", "custom_call", "reshape"]


@pytest.mark.parametrize(
    ("shape", "dtype", "bias", "partial_sums"),
    [
        ((16, 12, 1024, 1024), jnp.bfloat16, "16x12x1024x1024xbf16", "1x16x12x1024x1024xbf16"),
        ((12, 1024, 1024), jnp.bfloat16, "1x12x1024x1024xbf16", "1x1x12x1024x1024xbf16"),
        ((12, 1024, 1024), jnp.float16, "1x12x1024x1024xf32", "1x1x12x1024x1024xf32"),
        ((1024, 1024), jnp.bfloat16, "1x1x1024x1024xbf16", "5x1x1x1024x1024xf32"),
        ((16, 1, 1, 1024), jnp.bfloat16, "16x1x1x1024xbf16", "3x16x1x128x1024xf32"),
        ((12, 1024, 1), jnp.float32, "1x12x1024x8xf32", "6x1x12x1024x64xf32"),
        ((), jnp.float32, "1x1x1x8xf32", "528x1x1x128x64xf32"),
    ],
)
def test_broadcast_bias_and_mask_are_never_expanded(shape, dtype, bias, partial_sums):
    x = jax.ShapeDtypeStruct((16, 1024, 12, 8), jnp.bfloat16)
    arrays = dict.fromkeys(("query", "key", "value", "out_grad"), x)
    arrays |= {
        "bias": jax.ShapeDtypeStruct(shape, dtype),
        "mask": jax.ShapeDtypeStruct(shape, bool),
    }
    text = lower_attention(arrays)
    _, operands, results = parse(text, BACKWARD)
    assert (operands["bias"], results["bias_grad"]) == (bias, partial_sums)

    def size(tensor):
        return math.prod(map(int, tensor.split("x")[:-1]))

    assert size(operands["mask"]) == math.prod(shape)
    assert max(map(size, re.findall(r"tensor<(\w+f\d+|\w+i1)>", text))) == size(partial_sums)


@pytest.mark.parametrize(
    ("precision", "is_highest"),
    [
        *((x, False) for x in (None, "default", "high", "tensorfloat32", "bfloat16")),
        *((x, True) for x in ("highest", "float32", Precision.HIGHEST, ("default", "highest"))),
        (DotAlgorithmPreset.DEFAULT, False),
        (DotAlgorithmPreset.TF32_TF32_F32, False),
        (DotAlgorithmPreset.BF16_BF16_F32, False),
        (DotAlgorithmPreset.BF16_BF16_F32_X3, True),
        (DotAlgorithmPreset.TF32_TF32_F32_X3, True),
        ("F32_F32_F32", True),
        (DotAlgorithm(jnp.float16, jnp.float16, jnp.float32), False),
        (DotAlgorithm(jnp.float32, jnp.float32, jnp.float32), True),
    ],
)
def test_precision_beyond_tf32_is_the_highest(precision, is_highest):
    text = lower_attention(inputs(dtype=np.float32), precision=precision)
    for name in (FORWARD, BACKWARD):
        assert ("highest_precision" in parse(text, name)[0]) == is_highest


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_default_precision_is_read_at_the_call(dtype):
    def attend(x):
        with jax.default_matmul_precision("highest"):
            return jk.dot_product_attention(x, x, x)

    attributes = parse(lower(attend, inputs(dtype=dtype)["query"]), FORWARD)[0]
    assert ("highest_precision" in attributes) == (dtype == np.float32)
    if dtype == np.float32:
        with pytest.warns(jk.FallbackWarning):
            text = lower(attend, inputs(D=520, dtype=dtype)["query"])
        assert text.count("precision = [HIGHEST, HIGHEST]") == 2


def alternating(count):
    leading = ((2, 1) * 4)[-count:]
    return {"batch": (2,) * (count - 1)}, {"mask": np.ones((*leading, 1, 1), bool)}


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ({"dtype": np.float64}, {}, "the inputs are float64"),
        ({"D": 513, "E": 8}, {}, "query has 513"),
        ({"E": 520}, {}, "value has 520"),
        (*alternating(8), "at most 7 alternating runs.*mask"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_uncovered_call_warns_once_or_raises(sizes, options, cause):
    with jax.enable_x64():
        with pytest.warns(jk.FallbackWarning, match=f"dot_product_attention.*{cause}") as caught:
            assert custom_calls(lower_attention(inputs(**sizes), **options)) == []
        assert len(caught) == 1
        with pytest.raises(ValueError, match=f'implementation="cuda".*{cause}'):
            lower_attention(inputs(**sizes), implementation="cuda", **options)


def test_mask_may_alternate_seven_times():
    sizes, options = alternating(7)
    assert custom_calls(lower_attention(inputs(**sizes), **options)) == [FORWARD, BACKWARD]


@pytest.mark.parametrize("sizes", [{"T": 0, "S": 3}, {"S": 0}, {"batch": (0,)}], ids=str)
def test_empty_arrays_reach_no_kernel(sizes):
    assert custom_calls(lower_attention(inputs(**sizes), implementation="cuda")) == []


@pytest.mark.parametrize(
    ("function", "shapes", "buffers", "queries"),
    [
        (jk.interleaved.self_attention, [(7, 2, 144)], {"qkv": "7x2x3x3x16xf16"}, 7),
        (
            jk.interleaved.cross_attention,
            [(5, 2, 48), (7, 2, 96)],
            {"query": "5x2x3x16xf16", "kv": "7x2x3x2x16xf16"},
            5,
        ),
    ],
    ids=["self", "cross"],
)
def test_interleaved_projections_are_not_copied(extension, function, shapes, buffers, queries):
    arrays = [np.zeros(shape, np.float16) for shape in shapes]
    text = lower(both_passes_of(functools.partial(function, heads=3)), *arrays)
    # The cosine is the test's cotangent, and the broadcast adds an axis of size 1.
    assert set(operations(text)) <= {"reshape", "custom_call", "cosine", "broadcast_in_dim"}

    saved = {"out": f"{queries}x2x3x16xf16", "residual": f"2x{queries}x3xf32"}
    saved |= {"out_low": f"{queries}x2x3x16xbf16", "residual_low": saved["residual"]}
    grads = {f"{name}_grad": x for name, x in buffers.items()} | {"typical_key": "2x3x16xf32"}
    scratch = [workspace(extension, x, 2, queries, 7, 3, 3, 16, 16) for x in (False, True)]
    assert parse(text, FORWARD)[1:] == (buffers, saved | scratch[0])
    cotangent = {"out_grad": saved["out"]}
    assert parse(text, BACKWARD)[1:] == (buffers | saved | cotangent, grads | scratch[1])


def test_vmap_joins_the_batch_of_interleaved_projections():
    def attend(qkv):
        return jk.interleaved.self_attention(qkv, heads=3, mask=np.ones((2, 1, 1, 7), bool))

    text = lower(jax.vmap(attend), np.zeros((4, 7, 2, 144), np.float16))
    _, operands, results = parse(text, FORWARD)
    assert operands == {"qkv": "7x8x3x3x16xf16", "mask": "1x2x1x1x7xi1"}
    assert results["residual"] == "4x2x7x3xf32"


def test_interleaved_fallback_names_its_function():
    with pytest.warns(jk.FallbackWarning, match=r"interleaved\.self_attention.*qkv has 520"):
        lower(lambda x: jk.interleaved.self_attention(x, heads=1), np.zeros((2, 1, 1560), "f2"))

"""The fp8 kernels, and the code that passes blocks between them, which a CPU runs on stand-ins."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8_oracle as oracle
import gemm_trial
import jaxkern as jk
from fp8_stand_in import with_kernels
from fp8_trial import SWIGLU, assert_rounds_alike, assert_shows, differentiated, exact, layer
from gemm_trial import BF16, F16, F32, cotangent, error
from lowering import custom_calls, lower
from quantized_oracle import normal, weight_in
from random_seeds import each_seed
from rounding import EXACT_ROUNDING

pytestmark = pytest.mark.filterwarnings("error::jaxkern.FallbackWarning")
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)

# Tensor cores sum a run in about 14 bits. In a chain of products, that changes a few codes of the
# next operand. Other scales than the oracle's would be 5% off.
ONE_PRODUCT, CHAINED = 0.003, 0.015


def check(function, expected, arrays, bound, **options):
    actual = with_kernels(differentiated(function, **options))(arrays)
    options.pop("preferred_element_type", None)
    assert_rounds_alike(actual, exact(expected, arrays, actual[0], **options), bound)


def linear_passes(arrays):
    return with_kernels(differentiated(jk.linear))(arrays)


@each_seed(9, without_gpu=2)
def test_random_products(seed):
    sizes = np.random.default_rng(seed).integers(1, 700, 3).tolist()
    check(jk.linear, oracle.linear, layer(*sizes, (BF16, F16, F32)[seed % 3], seed), ONE_PRODUCT)


@pytest.mark.gpu
def test_more_tiles_than_multiprocessors():
    check(jk.linear, oracle.linear, layer(2200, 136, 2312, BF16), ONE_PRODUCT)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_weight_gradient_of_more_tiles_than_multiprocessors(dtype):
    """Its last tiles have one quarter, and the sum goes round the stages."""
    check(jk.linear, oracle.linear, layer(520, 2200, 2312, dtype), ONE_PRODUCT)


@pytest.mark.parametrize(
    ("form", "width", "dtype"),
    [
        ("pair", 136, BF16),
        ("packed", 128, F32),
        ("packed", 67, F16),
        ("packed", 256, BF16),
        gpu("pair", 136, F32),
        gpu("pair", 131, F32),
        gpu("ungated", 264, F16),
    ],
)
def test_mlp(form, width, dtype):
    arrays = gemm_trial.dense(150, 140, width, dtype, form, bias=width != 256, N=133)
    check(gemm_trial.mlp, oracle.moe_mlp, arrays, CHAINED, **SWIGLU | {"gated": form != "ungated"})


@pytest.mark.parametrize(
    ("form", "tokens", "width", "dtype", "gate_first"),
    [
        ("packed", 20, 128, F16, True),
        gpu("packed", 200, 384, BF16, False),
        gpu("pair", 4400, 1160, BF16, False),  # Several tiles for each multiprocessor.
        gpu("ungated", 4400, 1160, F16, False),
    ],
)
def test_the_epilogue_rounds_like_a_pass_of_its_own(form, tokens, width, dtype, gate_first):
    arrays = gemm_trial.dense(tokens, 136, width, dtype, form, bias=True, N=16)
    options = {"activation": "silu", "gated": form != "ungated", "gate_first": gate_first}

    def apart(x, weight_out, bias_out, **first):
        weights, biases = (
            [first[name] for name in (f"{kind}_in", f"{kind}_up") if name in first]
            for kind in ("weight", "bias")
        )
        parts = [jk.linear(x, w, b, fp8=True) for w, b in zip(weights, biases, strict=True)]
        if form == "packed":
            parts = jnp.split(parts[0], 2, -1)[:: 1 if gate_first else -1]
        gate, *up = (y.astype(F32) for y in parts)
        hidden = jax.nn.silu(gate) * (up[0] if up else 1)
        return jk.linear(hidden.astype(dtype), weight_out, bias_out, fp8=True)

    fused = functools.partial(gemm_trial.mlp, fp8=True, **options)
    actual, expected = (
        with_kernels(jax.jit(lambda x, f=f: f(**x), compiler_options=EXACT_ROUNDING))(arrays)
        for f in (fused, apart)
    )
    assert error(actual, np.asarray(expected, float)) < ONE_PRODUCT


@pytest.mark.parametrize(("dtype", "result"), [(F16, F32), gpu(BF16, None), gpu(F32, None)])
def test_groups_of_every_kind_of_size(dtype, result):
    arrays = gemm_trial.ragged([5, 0, 300, 128, 1, 131], 130, 20, dtype, rest=140, bias=True)
    arrays["lhs"][-140:] = np.nan
    check(jk.ragged_dot, oracle.ragged_dot, arrays, ONE_PRODUCT, preferred_element_type=result)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[-1, 4], [5, 3]])
def test_bad_sizes_give_nan(sizes):
    arrays = gemm_trial.ragged([3, 4], 8, 8, F32) | {"group_sizes": np.int32(sizes)}
    assert all(np.isnan(x).all() for x in jax.tree.leaves(differentiated(jk.ragged_dot)(arrays)))


@pytest.mark.parametrize(
    ("form", "width", "dtype", "activation"),
    [
        ("pair", 72, BF16, "silu"),
        ("packed", 70, F32, "silu"),
        gpu("packed", 128, F16, "clamped_swiglu"),
        gpu("ungated", 200, F32, "sigmoid"),
    ],
)
def test_experts(form, width, dtype, activation):
    arrays = gemm_trial.experts(200, 130, width, 3, 2, dtype, form, bias=True)
    arrays["experts"][::7, 0] = arrays["experts"][3] = -1
    arrays["x"][3] = np.nan
    options = {"activation": activation, "gated": form != "ungated"}
    check(gemm_trial.moe_mlp, oracle.moe_mlp, arrays, CHAINED, **options)


@pytest.mark.gpu
def test_experts_with_more_tiles_than_multiprocessors():
    """Of the uneven groups, some leave a consumer without rows, and some do not."""
    arrays = gemm_trial.experts(2200, 136, 264, 70, 2, BF16, "pair", bias=True)
    check(gemm_trial.moe_mlp, oracle.moe_mlp, arrays, CHAINED, **SWIGLU)


def test_a_quantized_weight_keeps_its_codes():
    weight = weight_in("fp8", (150, 140))
    # No code is 448, so new scales would change them all.
    weight.values = weight.values.astype(F32).clip(-320, 320).astype(weight.values.dtype)
    check(jk.linear, oracle.linear, layer(9, 150, 140) | {"weight": weight}, ONE_PRODUCT)
    stack = jax.tree.map(lambda x: np.stack([x, x]), weight)
    arrays = gemm_trial.experts(9, 150, 70, 2, 2, F32, "packed") | {"weight_in": stack}
    check(gemm_trial.moe_mlp, oracle.moe_mlp, arrays, CHAINED, **SWIGLU)


def test_the_epilogue_takes_the_halves_of_a_quantized_weight():
    arrays = gemm_trial.dense(1, 150, 128, BF16, "packed", bias=True, N=8)
    arrays["weight_in"] = weight_in("fp8", (150, 256))
    check(gemm_trial.mlp, oracle.moe_mlp, arrays, CHAINED, **SWIGLU)


@pytest.mark.parametrize("mapped", ["x", "weight_up", "bias_in"])
def test_vmap_of_the_epilogue(mapped):
    first, second = (gemm_trial.dense(130, 24, 8, BF16, bias=True, seed=i) for i in range(2))
    entries = np.stack([first[mapped], second[mapped]])

    def run(entry):
        return gemm_trial.mlp(**first | {mapped: entry}, fp8=True, **SWIGLU)

    actual = with_kernels(jax.jit(jax.vmap(run), compiler_options=EXACT_ROUNDING))(entries)
    for out, entry in zip(actual, entries, strict=True):
        expected, _ = exact(oracle.moe_mlp, first | {mapped: entry}, out, **SWIGLU)
        assert error(out, expected.astype(float)) < CHAINED


@pytest.mark.parametrize("shares_weights", [False, True])
def test_vmap(shares_weights):
    entries = [gemm_trial.ragged(x, 20, 16, F32, seed=x[0]) for x in ([140, 3], [13, 130])]
    axes = {"lhs": 0, "group_sizes": 0, "rhs": None if shares_weights else 0}
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *entries)
    if shares_weights:
        stacked["rhs"] = entries[1]["rhs"] = entries[0]["rhs"]
    passes = jax.jit(jax.vmap(differentiated(jk.ragged_dot).__wrapped__, (axes,)))
    results = with_kernels(passes)(stacked)
    for i, arrays in enumerate(entries):
        actual = jax.tree.map(lambda x, i=i: x[i], results)
        assert_rounds_alike(actual, exact(oracle.ragged_dot, arrays, actual[0]), ONE_PRODUCT)


@pytest.mark.gpu
def test_the_error_on_normal_inputs():
    x, weight = normal((256, 4096), BF16), normal((4096, 256), BF16, 1)
    out, grads = linear_passes({"x": x, "weight": weight})
    x, weight, grad = (y.astype(float) for y in (x, weight, cotangent(out)))
    expected = x @ weight, grad @ weight.T, x.T @ grad
    assert max(map(error, (out, grads["x"], grads["weight"]), expected)) < 0.045


@pytest.mark.gpu
def test_zeros_give_zeros():
    out, grads = linear_passes({"x": np.zeros((9, 130), BF16), "weight": np.zeros((130, 8), BF16)})
    assert not any(x.any() for x in (out, *grads.values()))


@pytest.mark.gpu
@pytest.mark.parametrize(("bad", "dtype"), [(np.nan, BF16), (np.inf, F16), (-np.inf, F32)])
def test_what_is_not_finite_shows(bad, dtype):
    assert_shows(bad, linear_passes, dtype)


@pytest.mark.parametrize("gate", [gpu(np.nan), gpu(np.inf), 300])
def test_an_activation_that_is_not_finite_shows(gate):
    """300 squared overflows float16 only once it is rounded."""
    x, bias = np.zeros((130, 8), F16), np.zeros(136, F32)
    x[129, 0] = gate
    weight = np.zeros((8, 136), F16)
    weight[0, 133] = 1
    layers = (weight, weight), (bias, bias), np.ones((136, 8), F16)
    out = with_kernels(jax.jit(lambda x: jk.mlp(x, *layers, fp8=True, **SWIGLU)))(x)
    assert np.isnan(out[129]).all()
    assert not out[:129].any()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_any_magnitude(size):
    arrays = layer(130, 130, 130)
    arrays["x"] *= size
    arrays["weight"] /= size
    check(jk.linear, oracle.linear, arrays, ONE_PRODUCT)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1, 0.3, 1.7e-9])
def test_every_code_and_tie_rounds_as_in_the_reference(scale):
    codes = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(F32)
    ties = (codes[1:] + codes[:-1]) / 2
    weight = np.stack([ties, np.nextafter(ties, 0), -np.nextafter(ties, 448), codes[1:]])
    weight *= np.float32(scale)
    out = jk.linear(448 * np.eye(4, dtype=F32), weight, fp8=True)
    np.testing.assert_allclose(out, 448 * oracle.rounded(weight, 128, 128), rtol=1e-6)


@pytest.mark.gpu
def test_repeats_its_bits_and_treats_all_tokens_alike():
    x, weight = np.repeat(normal((1, 1024), BF16), 300, 0), normal((1024, 264), BF16, 1)
    outs = np.asarray([jk.linear(x, weight, fp8=True) for _ in range(3)])
    assert (outs == outs[0, 0]).all()


@pytest.mark.host
def test_a_cotangent_is_read_once_for_both_of_its_products(extension):
    arrays = gemm_trial.dense(8, 8, 8, BF16)
    calls = custom_calls(lower(differentiated(gemm_trial.mlp, **SWIGLU).__wrapped__, arrays))
    # x and each weight in both passes, and the result's cotangent.
    assert calls.count("jaxkern_fp8_quantize") == 2 + 6 + 1
    assert calls.count("jaxkern_fp8_activation_grad") == 1
    assert calls.count("jaxkern_fp8_gemm_activation") == 1
    assert "jaxkern_fp8_activation" not in calls


_LAYERS = {
    "dense": (gemm_trial.mlp, gemm_trial.dense(8, 8, 8, BF16)),
    "experts": (gemm_trial.moe_mlp, gemm_trial.experts(8, 8, 8, 3, 2, BF16)),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "reads_of_x"), [("dense", 1), ("experts", 2)])
def test_both_passes_share_the_rounded_weights(kind, reads_of_x):
    function, arrays = _LAYERS[kind]
    text = differentiated(function, **SWIGLU).lower(arrays).compile().as_text()
    # And the result's cotangent.
    assert text.count('custom_call_target="jaxkern_fp8_quantize"') == 3 + reads_of_x + 1


@pytest.mark.host
@pytest.mark.parametrize("kind", _LAYERS)
def test_a_forward_pass_alone_rounds_one_way(extension, kind):
    function, arrays = _LAYERS[kind]
    text = lower(lambda x: function(**x, fp8=True, **SWIGLU), arrays)
    assert "by_columns" in text
    assert "by_rows,by_columns" not in text

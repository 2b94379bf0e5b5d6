"""The kernels that read and write int4, mxfp4 and fp8 weights: each code, tile and edge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import quantized_oracle as oracle
from quantized_oracle import KINDS, assert_linear, normal, packed, weight_in
from random_seeds import each_seed
from rounding import assert_same

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
FORMATS = ("int4", "mxfp4", "fp8")
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def product(implementation, *arrays):
    options = {"precision": "highest", "implementation": implementation}
    return jax.jit(lambda *arrays: jk.quantized_matmul(*arrays, **options))(*arrays)


def check(M, w, dtype, implementation):
    """An offset and an outlier channel, as activations have, show a wrong zero point or row."""
    x, bias = normal((M, w.shape[0])) + 1, normal(w.shape[1], seed=2)
    x[:, w.shape[0] // 3] *= 50
    assert_linear(product(implementation, x.astype(dtype), w, bias), x.astype(dtype), w, bias)


def with_scales(w, scales):
    values, _, *others = jax.tree.leaves(w)
    return jax.tree.structure(w).unflatten([values, scales, *others])


def every_code(format, columns):
    """With scales of 1, or for mxfp4 from 2^-8 to 2^7."""
    rows, column = np.ogrid[:64, :columns]
    fields = {"values": packed((rows + column // 16) % 16)}
    if format == "fp8":
        bits = (rows + column).astype(np.uint8)
        fields["values"] = np.where(bits & 127 == 127, 0, bits).view(FP8)
        fields["scales"] = np.ones((1, -(-columns // 128)), F32)
    elif format == "mxfp4":
        fields["scales"] = np.uint8([119 + column[0] % 16, 134 - column[0] % 16])
    else:
        fields |= {"scales": np.ones((1, columns), BF16), "zero_points": np.uint8(column % 16)}
    return jk.QuantizedWeight(**fields, format=format, dtype=F32)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("M", "N", "dtype"),
    [(64, 256, BF16), gpu(64, 256, F16), gpu(64, 257, F32), gpu(16, 256, BF16), gpu(8, 256, BF16)],
)
def test_every_code_is_exact(format, M, N, dtype, implementation):
    w = every_code(format, N)
    actual = product(implementation, np.eye(M, 64, dtype=dtype), w)
    np.testing.assert_array_equal(np.asarray(actual, float), oracle.dense(w)[:M])


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
@pytest.mark.parametrize("dtype", [BF16, gpu(F16)])
def test_a_stored_nan_shows_in_its_own_column(format, dtype, implementation):
    w = weight_in(format, (128, 16))
    (w.scales if format == "mxfp4" else w.values.view(np.uint8))[2, 5] = 255
    for result in (
        product(implementation, normal((3, 128), dtype), w),
        jk.dequantize(w, dtype, implementation=implementation),
    ):
        assert np.flatnonzero(np.isnan(F32(result)).any(0)).tolist() == [5]


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("M", "K", "N", "dtype"),
    [
        (1, 1216, 272, BF16),
        (16, 2184, 144, F16),
        (17, 576, 144, F16),
        (64, 1096, 16, BF16),
        (70, 320, 144, BF16),
        (9, 300, 131, F16),
    ],
)
def test_tiles_and_splits(format, M, K, N, dtype, kernel_path, implementation):
    check(M, weight_in(format, (K, N), 128), dtype, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("M", "N", "group_size", "scale_dtype"),
    [
        (16, 144, 64, BF16),
        (40, 144, 192, F16),
        (20, 132, 32, F16),
        (3, 144, 32, F16),
        (90, 144, 64, BF16),
        (5, 67, 7, BF16),
    ],
)
def test_int4_groups_and_scales(M, N, group_size, scale_dtype, implementation):
    w = weight_in("int4", (576, N), group_size)
    check(M, with_scales(w, w.scales.astype(scale_dtype)), BF16, implementation)


@pytest.mark.parametrize("kind", KINDS)
@each_seed(6, without_gpu=2)
def test_random_cases(kind, seed, implementation):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    M, K, N, group_size = (int(x) for x in rng.integers(1, [50, 300, 300, 150]))
    check(M, weight_in(kind, (K, N), group_size, seed), (F32, BF16, F16)[seed % 3], implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("K", "N", "dtype"), [(100, 136, BF16), (456, 144, BF16), (200, 16, F16)])
def test_many_tokens_meet_the_rounded_weight(kind, K, N, dtype, implementation):
    x, w = normal((300, K), dtype), weight_in(kind, (K, N), 128)
    expected = np.asarray(x, float) @ oracle.dense(w).astype(dtype).astype(float)
    assert_same(product(implementation, x, w), expected.astype(dtype), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8", *KINDS])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_widest_tile_rounds_each_weight_once(kind, dtype, implementation):
    w = weight_in(kind, (256, 144), 128)
    actual, exact = F32(product(implementation, np.eye(256, dtype=dtype), w)), oracle.dense(w)
    finfo = jnp.finfo(dtype)
    tiniest = float(finfo.smallest_subnormal)
    np.testing.assert_allclose(actual, exact, rtol=0.51 * float(finfo.eps), atol=0.51 * tiniest)


@pytest.mark.parametrize("M", [1, gpu(20), gpu(200)])
def test_the_ends_of_mxfp4s_scales(M, implementation):
    exponents = np.uint8([[0, 1, 2, 252] * 4] * 2)
    w = jk.QuantizedWeight(packed(np.ones((64, 16), int)), exponents, format="mxfp4", dtype=F32)
    x = np.full((M, 64), 2.0**100, BF16)
    actual = product(implementation, x, with_scales(w, np.minimum(exponents, 2)))
    if implementation:  # XLA's CPU back end flushes such weights to zero.
        np.testing.assert_array_equal(F32(actual)[-1, :3], [2.0**-22, 2.0**-21, 2.0**-20])
    actual = product(implementation, (1 / F32(x)).astype(BF16), w)
    assert (F32(actual)[:, 3::4] == 2.0**30).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_vmap_over_weights(kind, implementation):
    x, w = normal((3, 5, 70)), weight_in(kind, (3, 70, 9), 16)
    actual = jax.vmap(functools.partial(product, implementation))(x, w)
    assert_same(actual, F32(x @ oracle.dense(w)), F32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "group_size", "dtype"),
    [((2, 70, 67), 5, F32), gpu((256, 520), 128, BF16), gpu((131, 264), 48, F32)],
)
def test_dequantize_rounds_once(kind, shape, group_size, dtype, implementation):
    w = weight_in(kind, shape, group_size)
    actual = jax.jit(lambda w: jk.dequantize(w, dtype, implementation=implementation))(w)
    np.testing.assert_array_equal(actual, oracle.dense(w).astype(F32).astype(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "group_size", "dtype"),
    [
        ((2, 170, 131), 5, F32),
        ((256, 520), 128, BF16),
        ((300, 264), 48, F16),
        ((131, 388), 32, F32),
    ],
)
def test_quantize_gives_the_bits_of_the_reference(format, shape, group_size, dtype, implementation):
    rng = np.random.default_rng(0)
    weight = (rng.standard_t(3, shape) + rng.normal(size=shape[-1])) * 10 ** rng.uniform(
        -2, 1, shape[-1]
    )
    weight[..., 3], weight[..., 4] = 0, rng.integers(-12, 19, shape[-2]) / 4  # Ties.
    weight[..., -1, -1], weight[..., 0, -2] = np.nan, -np.inf

    def leaves(chosen):
        options = {"format": format, "group_size": group_size if format == "int4" else None}
        run = jax.jit(lambda x: jk.quantize(x, **options, implementation=chosen))
        return [np.asarray(x, float) for x in jax.tree.leaves(run(weight.astype(dtype)))]

    with jax.default_device(jax.devices("cpu")[0]):
        expected = leaves("xla")
    for pair in zip(leaves(implementation), expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_the_reference_rounds_though_xla_drops_a_pair_of_casts():
    @jax.jit
    def round_trip(weight):
        w = jk.quantize(weight, format="fp8", implementation="xla")
        return jk.dequantize(w, implementation="xla")

    assert round_trip(F32([[448, 17.5, 0.3 * 2**-9]])).tolist() == [[448, 18, 0]]

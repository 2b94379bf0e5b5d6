"""The importers of published checkpoints, against values worked by hand and the formulas."""

import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import quantized_oracle as oracle
from jaxkern import QuantizedWeight as W
from quantized_oracle import E2M1

pytestmark = pytest.mark.host

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
HALF = np.full((1, 8), 0.5, F16)


def filled(shape, word):
    return np.full(shape, word, np.uint32).view(np.int32)


def words(codes, axis=-1, order=range(8)):
    """Nibble `i` of a word is entry `order[i]` of its eight."""
    codes = np.moveaxis(codes, axis, -1).astype(np.uint32)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 8)])
    packed = sum(codes[..., entry::8] << 4 * i for i, entry in enumerate(order))
    return np.moveaxis(packed, -1, axis).view(np.int32)


def draw(K, N, groups, dtype=F16):
    """For two layers: the codes, zero points and scales, and the weight that they stand for."""
    rng, G = np.random.default_rng(0), groups.max() + 2
    q, z = rng.integers(0, 16, (2, K, N)), rng.integers(0, 16, (2, G, N))
    scales = (rng.normal(size=(2, G, N)) * 10 ** rng.uniform(-7, 0, N)).astype(dtype)
    layers = np.arange(2)[:, None]
    return q, z, scales, scales.astype(float)[layers, groups] * (q - z[layers, groups])


def test_zero_points_by_hand():
    awq = W.from_awq(filled((8, 1), 0xFFFFFFFF), filled((1, 1), 0), HALF)
    tensors = filled((1, 8), 0x88888888), filled((1, 1), 0x77777777), HALF
    wraps = W.from_gptq(tensors[0], filled((1, 1), 0xFFFFFFFF), HALF)
    symmetric = W.from_compressed_tensors(filled((8, 1), 0x11111111), HALF.T, dtype=F16)
    weights = awq, W.from_gptq(*tensors), W.from_gptq(*tensors, version=2), wraps, symmetric
    for w, value in zip(weights, (7.5, 0, 0.5, 4, -3.5), strict=True):
        assert jk.dequantize(w, F32).tolist() == [[value] * 8] * 8
    assert (awq.dtype, awq.format, awq.scales.dtype, symmetric.dtype) == (BF16, "int4", F16, F16)


def test_activation_order_by_hand():
    scales, g_idx = np.repeat(F16([[1], [10]]), 8, 1), [1, 0, 0, 1, 0, 1, 1, 0]
    w = W.from_gptq(filled((1, 8), 0x76543210), filled((2, 1), 0), scales, g_idx, version=2)
    assert jk.dequantize(w)[:, 0].tolist() == [0, 1, 2, 30, 4, 50, 60, 7]
    assert (w.order.tolist(), w.group_size) == ([1, 2, 4, 7, 0, 3, 5, 6], 4)


def shuffled(groups):
    return np.random.default_rng(1).permuted(np.stack([groups, groups]), axis=1)


@pytest.mark.parametrize(
    ("g_idx", "group_size", "is_ordered"),
    [
        (np.arange(40) // 16, 16, False),
        (shuffled(np.arange(40) // 16), 16, True),
        (np.repeat([2, 0, 3], [16, 8, 16]), 8, True),
        (np.random.default_rng(0).integers(0, 3, (2, 40)), 1, True),
        (np.ones(40, int), 40, False),
    ],
    ids=["sorted", "shuffled", "unequal", "arbitrary", "one"],
)
def test_any_g_idx_loses_nothing(g_idx, group_size, is_ordered):
    q, z, scales, expected = draw(40, 16, g_idx)
    for w in [
        W.from_gptq(words(q, 1), words((z - 1) % 16), scales, g_idx),
        W.from_compressed_tensors(words(q.mT), scales.mT, words(z.mT, 1), g_idx),
    ]:
        np.testing.assert_array_equal(oracle.dense(w), expected)
        assert (w.group_size, w.order is not None) == (group_size, is_ordered)


@pytest.mark.parametrize(
    ("size", "given", "dtype"), [(20, None, F32), (32, 32, BF16), (40, -1, F16)]
)
def test_groups_in_sequence_under_jit(size, given, dtype):
    q, z, scales, expected = draw(40, 16, np.arange(40) // size, dtype)
    z, scales, order = z[:, :-1], scales[:, :-1], (0, 2, 4, 6, 1, 3, 5, 7)
    for method, tensors, options in [
        (W.from_gptq, (words(q, 1), words(z), scales), {"version": 2}),
        (W.from_awq, (words(q, order=order), words(z, order=order), scales), {}),
        (W.from_compressed_tensors, (words(q.mT), scales.mT, words(z.mT, 1)), {}),
    ]:
        w = jax.jit(lambda *xs, f=method, o=options: f(*xs, group_size=given, **o))(*tensors)
        np.testing.assert_array_equal(oracle.dense(w), expected)
        assert (w.group_size, w.scales.dtype) == (size, dtype)


def test_compressed_tensors_of_odd_sizes_and_without_an_order():
    q, z, scales, expected = draw(13, 5, np.zeros(13, int))
    tensors = words(q.mT), scales.mT[..., :1], words(z.mT[..., :1], 1), np.full(13, -1)
    w = W.from_compressed_tensors(*tensors, weight_shape=np.array([5, 13]))
    np.testing.assert_array_equal(oracle.dense(w), expected)


def test_mxfp4():
    rng = np.random.default_rng(0)
    q, scales = rng.integers(0, 16, (2, 5, 3, 32), np.uint8), rng.integers(9, 250, (2, 5, 3), "u1")
    w = W.from_mxfp4(q[..., ::2] | q[..., 1::2] << 4, scales)
    expected = E2M1[q] * 2.0 ** (scales[..., None].astype(int) - 127)
    np.testing.assert_array_equal(jk.dequantize(w, F32), expected.reshape(2, 5, 96).mT)


@pytest.mark.parametrize("dtype", [F32, jnp.float8_e8m0fnu])
def test_fp8_blocks(dtype):
    rng = np.random.default_rng(0)
    weight = rng.integers(0, 256, (2, 130, 300), np.uint8).view(FP8)
    scales = (2 ** rng.uniform(-20, 20, (2, 2, 3))).astype(dtype)
    expected = (
        weight.astype(F32) * np.kron(scales.astype(F32), np.ones((128, 128), F32))[:, :130, :300]
    )
    actual = jk.dequantize(W.from_fp8_blocks(weight, scales), F32)
    np.testing.assert_array_equal(actual, expected.mT)


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


GOOD = {
    "gptq": {"qweight": zeros(2, 8), "qzeros": zeros(2, 1), "scales": zeros(2, 8, dtype=F16)},
    "awq": {"qweight": zeros(16, 1), "qzeros": zeros(2, 1), "scales": zeros(2, 8, dtype=F16)},
    "compressed_tensors": {"weight_packed": zeros(8, 2), "weight_scale": zeros(8, 2, dtype=F16)},
    "mxfp4": {"blocks": zeros(8, 2, 16, dtype="u1"), "scales": zeros(8, 2, dtype="u1")},
    "fp8_blocks": {"weight": zeros(8, 130, dtype=FP8), "weight_scale_inv": zeros(1, 2, dtype=F32)},
}
CT = "compressed_tensors"


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (
            "gptq",
            {"qweight": zeros(2, 8, dtype=F32)},
            TypeError,
            "int32 or uint32, but got float32",
        ),
        ("gptq", {"qweight": zeros(16)}, ValueError, "the axes [..., K / 8, N]"),
        ("gptq", {"qzeros": zeros(2, 2)}, ValueError, "[..., G, N / 8] = (2, 1), but got (2, 2)"),
        ("gptq", {"scales": zeros(2, 8)}, TypeError, "scales must be bfloat16 or"),
        ("gptq", {"scales": zeros(1, 2, 8, dtype=F16)}, ValueError, "scales must be [..., G, N]"),
        ("gptq", {"g_idx": np.arange(16) // 6}, ValueError, "in [0, 2), the groups of the scales"),
        ("gptq", {"g_idx": np.full(16, -1)}, ValueError, "but holds -1"),
        ("gptq", {"g_idx": np.full(16, 2**32)}, ValueError, "but holds 4294967296"),
        ("gptq", {"g_idx": zeros(8)}, ValueError, "g_idx must be [..., K] = (16,)"),
        ("gptq", {"g_idx": zeros(16, dtype=F32)}, TypeError, "g_idx must hold integers"),
        ("gptq", {"version": 3}, ValueError, "version must be 1 or 2"),
        ("gptq", {"group_size": 4}, ValueError, "16 rows do not make 2 groups of 4"),
        ("gptq", {"group_size": -1}, ValueError, "16 rows do not make 2 groups of 16"),
        ("gptq", {"group_size": "8", "g_idx": np.arange(16) // 8}, TypeError, "group_size must"),
        ("gptq", {"dtype": np.int8}, TypeError, "dtype must be bfloat16"),
        ("awq", {"qweight": zeros(2, 8)}, ValueError, "scales must be [..., G, N] = (2, 64)"),
        ("awq", {"qweight": zeros(15, 1)}, ValueError, "15 rows do not make 2 equal groups"),
        (CT, {"weight_scale": zeros(2, 8, dtype=F16)}, ValueError, "must be [..., N, G]"),
        (CT, {"weight_zero_point": zeros(8, 2)}, ValueError, "[..., N / 8, G] = (1, 2)"),
        (CT, {"weight_g_idx": np.arange(16) % 3 - 1}, ValueError, "weight_g_idx must lie in"),
        (CT, {"weight_shape": (8, 8)}, ValueError, "Only weights of 4 bits"),
        ("mxfp4", {"blocks": zeros(8, 2, 8, dtype="u1")}, ValueError, "[..., N, K / 32, 16]"),
        ("mxfp4", {"scales": zeros(8, 2, dtype=F32)}, TypeError, "scales must be uint8"),
        ("mxfp4", {"scales": zeros(2, 8, dtype="u1")}, ValueError, "= (8, 2), but got (2, 8)"),
        ("fp8_blocks", {"weight": zeros(8, 130, dtype=jnp.float8_e5m2)}, TypeError, "e4m3fn, but"),
        ("fp8_blocks", {"weight_scale_inv": zeros(8, 1, dtype=F32)}, ValueError, "block sizes"),
    ],
)
def test_bad_tensors(name, changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        getattr(W, f"from_{name}")(**GOOD[name] | changes)


@pytest.mark.parametrize("name", GOOD)
def test_the_docstrings_example_runs(name):
    (code,) = re.findall(r"```python\n(.*?) *```", getattr(W, f"from_{name}").__doc__, re.DOTALL)
    exec(textwrap.dedent(code), {"jnp": jnp, "jk": jk})


def test_a_traced_g_idx_is_refused():
    with pytest.raises(TypeError, match="g_idx decides the weight's layout"):
        jax.eval_shape(W.from_gptq, **GOOD["gptq"], g_idx=zeros(16))

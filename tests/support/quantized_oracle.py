"""Quantized weights for the tests, and what they stand for in float64 NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from gemm_oracle import ACTIVATIONS
from rounding import EXACT_ROUNDING, Exact, assert_accurate

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
# The formats other than int8. "ordered" is int4 with an order of the rows.
KINDS = ("int4", "ordered", "mxfp4", "fp8")


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def random_weight(shape, group_size=128, dtype=np.float32, seed=1):
    """Every int8 value, and scales of either sign that differ by up to eight times."""
    rng = np.random.default_rng(seed)
    *leading, rows, columns = shape
    groups = (*leading, -(-rows // group_size), columns)
    scales = rng.choice([-1, 1], groups) * 8 ** rng.random(groups) / 256 / math.sqrt(max(rows, 1))
    values = rng.integers(-128, 128, shape, np.int8)
    return jk.QuantizedWeight(values, scales.astype(np.float32), group_size=group_size, dtype=dtype)


def _place(row):
    """The run, the word and the shift of a row's 4 bits."""
    return row // 32, row % 8 // 2, 4 * (row % 32 // 8 + 4 * (row % 2))


def packed(codes):
    *leading, rows, columns = codes.shape
    words = np.zeros((*leading, -(-rows // 32), columns, 4), np.uint32)
    for row in range(rows):
        run, word, shift = _place(row)
        words[..., run, :, word] |= codes[..., row, :].astype(np.uint32) << shift
    return words


def codes_of(weight):
    values = np.asarray(weight.values)
    if values.dtype != np.uint32:
        return values.astype(float)
    codes = np.zeros(weight.shape, int)
    for row in range(weight.shape[-2]):
        run, word, shift = _place(row)
        codes[..., row, :] = values[..., run, :, word] >> shift & 15
    return codes


def weight_in(kind, shape, group_size=32, seed=1):
    """Every finite code of one of `KINDS`. A format that fixes its group size keeps that."""
    if kind == "int8":
        return random_weight(shape, group_size, seed=seed)
    rng, (*leading, rows, columns) = np.random.default_rng(seed), shape
    group_size = {"mxfp4": 32, "fp8": 128}.get(kind, group_size)
    groups = (*leading, -(-rows // group_size), columns)
    scales = 4 ** rng.random(groups) / 16 / math.sqrt(max(rows, 1))
    fields = {"values": packed(rng.integers(0, 16, shape)), "format": kind}
    if kind == "fp8":
        bits = rng.integers(0, 127, shape, np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7
        fields |= {
            "values": bits.view(jnp.float8_e4m3fn),
            "scales": np.float32(scales[..., ::128] / 16),
        }
    elif kind == "mxfp4":
        fields["scales"] = (np.log2(scales) + 129).astype(np.uint8)
    else:
        fields |= {"format": "int4", "zero_points": rng.integers(0, 16, groups, np.uint8)}
        fields["scales"] = scales.astype(np.float32 if kind == "int4" else np.float16)
    if kind == "ordered":
        fields["order"] = rng.random((*leading, rows)).argsort().astype(np.int32)
    return jk.QuantizedWeight(**fields, group_size=group_size, dtype=np.float32, rows=rows)


def scales_of(weight):
    """One for each column."""
    width = 128 if weight.format == "fp8" else 1
    return np.asarray(weight.scales, float)[..., np.arange(weight.shape[-1]) // width]


def scales_grad(weight, terms):
    """From each element times its gradient, in the stored order of the rows."""
    rows, columns = (np.arange(size) for size in weight.shape[-2:])
    sums = np.add.reduceat(terms, rows[:: weight.group_size], -2)
    if weight.format == "fp8":
        sums = np.add.reduceat(sums, columns[::128], -1)
    return sums / weight.scales


def dense(weight):
    if not isinstance(weight, jk.QuantizedWeight):
        return np.asarray(weight, float)
    groups = np.arange(weight.shape[-2]) // weight.group_size
    codes, scales = codes_of(weight), scales_of(weight)[..., groups, :]
    if weight.format == "mxfp4":
        return E2M1[codes] * 2 ** (scales - 127)
    if weight.format == "int4":
        codes = codes - np.asarray(weight.zero_points)[..., groups, :]
    stored = codes * scales
    if weight.order is not None:
        np.put_along_axis(stored, np.asarray(weight.order)[..., None], stored.copy(), -2)
    return stored


def quantized(weight, group_size):
    """The values and the scales. Each float32 division is a float64 one, rounded."""
    weight = np.asarray(weight, float)
    starts = np.arange(0, weight.shape[-2], group_size)
    scales = (np.maximum.reduceat(abs(weight), starts, axis=-2) / 127).astype(np.float32)
    divisors = np.where(scales == 0, 1, scales)[..., np.arange(weight.shape[-2]) // group_size, :]
    return np.rint((weight / divisors).astype(np.float32)).astype(np.int8), scales


def linear(x, weight, bias=None, activation="identity"):
    x, weight = np.asarray(x, float), dense(weight)
    bias = 0 if bias is None else np.asarray(bias, float)
    before, terms = x @ weight + bias, np.sqrt(x**2 @ weight**2 + bias**2)
    if activation == "relu2":
        # Its slope amplifies the sum's error. No other activation's is much above 1.
        terms *= np.maximum(2 * before, 1)
    return Exact(ACTIVATIONS[activation](before), terms, math.log2(2 + len(weight)))


_OPTIONS = ("activation", "precision", "implementation")
_reference = jax.jit(jk.inference.linear, static_argnames=_OPTIONS, compiler_options=EXACT_ROUNDING)


def assert_linear(actual, x, weight, bias=None, activation="identity"):
    with jax.default_device(jax.devices("cpu")[0]):
        arguments = jax.device_get((x, weight, bias))
        reference = _reference(*arguments, activation=activation, implementation="xla")
    assert_accurate("out", actual, reference, linear(x, weight, bias, activation), x.dtype)

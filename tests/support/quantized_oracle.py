"""Weights for the int8 tests, and what they stand for in float64 NumPy."""

import math

import jax
import numpy as np

import jaxkern as jk
from gemm_oracle import ACTIVATIONS
from rounding import EXACT_ROUNDING, Exact, assert_accurate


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


def dense(weight):
    if not isinstance(weight, jk.QuantizedWeight):
        return np.asarray(weight, float)
    groups = np.arange(weight.shape[-2]) // weight.group_size
    return np.asarray(weight.values, float) * np.asarray(weight.scales, float)[..., groups, :]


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

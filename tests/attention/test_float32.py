"""float32, which has only portable kernels, in TF32 and at the highest precision."""

import jax
import numpy as np
import pytest

import tf32
from attention_options import EVERY_OPTION, OPTIONS, broadcast_shape, with_options
from attention_trial import EDGES, both_passes, check, exact, inputs, run_on_cpu
from rounding import assert_accurate, assert_accurate_in_tf32

gpu = pytest.mark.gpu
HEAD_SIZES = (64, 128, 256)
PRECISIONS = {"tf32": None, "highest": "highest"}
each_precision = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
each_kernel = pytest.mark.parametrize("D", HEAD_SIZES, ids="D{}".format)


def floats(*sizes, **named):
    return inputs(*sizes, dtype=np.float32, **named)


@gpu
@each_precision
@each_kernel
def test_plain(implementation, D, precision):
    check(floats(270, 333, D=D), implementation, precision=precision)


@gpu
@pytest.mark.parametrize(
    ("name", "D", "precision"),
    [
        pytest.param(name, D, PRECISIONS[precision], id=f"{name}-D{D}-{precision}")
        for i, name in enumerate(OPTIONS)
        for precision, D in [(list(PRECISIONS)[i % 2], HEAD_SIZES[i % 3])]
    ],
)
def test_option_alone(implementation, name, D, precision):
    arrays, options = with_options(floats(200, 235, 4, 2, D), [name])
    check(arrays, implementation, precision=precision, **options)


@gpu
@each_precision
@pytest.mark.parametrize(("D", "E"), [(64, 64), (5, 100), (256, 136)])
def test_all_options_together(implementation, D, E, precision):
    arrays, options = with_options(floats(270, 333, 4, 2, D, E), EVERY_OPTION)
    check(arrays, implementation, precision=precision, **options | {"reproducible": D != 64})


@gpu
@each_kernel
def test_nan_past_lengths_around_tile_edges(implementation, D):
    lengths = np.array([0, 1, *EDGES, 200], np.int32)
    arrays = floats(200, H=1, D=D, batch=lengths.shape)
    arrays |= {"query_seq_lengths": np.roll(lengths, 7), "key_value_seq_lengths": lengths}
    past = np.arange(200) >= lengths[:, None]
    arrays["key"][past] = arrays["value"][past] = np.nan
    arrays["query"][np.roll(past, 7, 0)] = arrays["out_grad"][np.roll(past, 7, 0)] = np.nan
    check(arrays, implementation, precision="highest")


@gpu
@pytest.mark.parametrize("axes", ["B11S", "1HT1"])
def test_broadcast_bias_in_a_narrower_dtype(implementation, axes):
    arrays, _ = with_options(floats(200, 203), [])
    bias = np.random.default_rng(0).standard_normal(broadcast_shape(axes, arrays))
    check(arrays | {"bias": bias.astype(np.float16)}, implementation, precision="highest")


@gpu
@each_precision
def test_values_beyond_the_range_of_float16(implementation, precision):
    arrays = floats(130, 150)
    arrays["query"] *= 2.0**40
    arrays["key"] /= 2.0**40
    check(arrays, implementation, precision=precision)


def test_default_matmul_precision_gives_float32_accuracy(implementation):
    arrays = floats(130, 150)
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(lambda x: both_passes(x, implementation=implementation))(arrays)
    reference, oracle = run_on_cpu(arrays), exact(arrays)
    for name, result in jax.device_get(actual).items():
        assert_accurate(name, result, reference[name], oracle[name], np.float32)


@pytest.mark.host
def test_tf32_bound_is_between_float32_and_bfloat16():
    arrays = floats(70, 90)
    with tf32.products():
        rounded = run_on_cpu(arrays)
    reference, oracle = run_on_cpu(arrays), exact(arrays)
    coarse = run_on_cpu({name: x.astype("bfloat16").astype(x.dtype) for name, x in arrays.items()})
    for name in ("out", "query_grad", "key_grad", "value_grad"):
        with pytest.raises(AssertionError, match="typical error"):
            assert_accurate(name, rounded[name], reference[name], oracle[name], np.float32)
        with pytest.raises(AssertionError, match="typical error"):
            assert_accurate_in_tf32(name, coarse[name], rounded[name], oracle[name])

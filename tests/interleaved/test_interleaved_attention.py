"""Fused attention over interleaved projections, against the oracle of the unpacked arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from attention_layouts import cross_attention, self_attention
from attention_options import EVERY_OPTION, NARROW, with_options
from attention_trial import check, inputs

gpu = pytest.mark.gpu
both_paths = pytest.mark.usefixtures("kernel_path")
each_function = pytest.mark.parametrize(
    "function", [self_attention, cross_attention], ids=["self", "cross"]
)


def inputs_for(function, T, S, **sizes):
    return inputs(T, T if function is self_attention else S, H=3, **sizes)


@both_paths
@each_function
def test_mxnet_shapes_in_float16(implementation, function):
    check(inputs_for(function, 7, 7, D=5, dtype=jnp.float16), implementation, function=function)


@each_function
@pytest.mark.parametrize("precision", [pytest.param(None, marks=gpu), "highest"])
def test_mxnet_shapes_in_float32(implementation, function, precision):
    arrays = inputs_for(function, 7, 7, D=5, dtype=np.float32)
    check(arrays, implementation, function=function, precision=precision)


@gpu
@both_paths
@pytest.mark.parametrize(
    ("function", "D", "dtype"),
    [
        (self_attention, 64, "bf16"),
        (cross_attention, 72, "f16"),
        (self_attention, 128, "f16"),
        (cross_attention, 256, "bf16"),
    ],
)
def test_several_tiles(implementation, function, D, dtype):
    arrays = inputs_for(function, 270, 333, D=D, dtype=NARROW[dtype])
    check(arrays, implementation, function=function, is_causal=D == 128)


@both_paths
@each_function
@pytest.mark.parametrize("batch", [pytest.param((4,), marks=gpu), (3, 2)], ids=str)
def test_all_options_together(implementation, function, batch):
    arrays, options = with_options(inputs_for(function, 150, 171, batch=batch), EVERY_OPTION)
    check(arrays, implementation, function=function, **options)


@gpu
@each_function
def test_all_options_in_float32(implementation, function):
    arrays = inputs_for(function, 150, 171, dtype=np.float32)
    arrays, options = with_options(arrays, EVERY_OPTION)
    check(arrays, implementation, function=function, precision="highest", **options)


@both_paths
@each_function
@pytest.mark.parametrize("shape", [(2, 1, 20, 1), (3, 1, 20)], ids=str)
def test_bias_along_queries_or_keys_alone(implementation, function, shape):
    arrays, _ = with_options(inputs_for(function, 20, 20), [])
    arrays["bias"] = np.random.default_rng(0).standard_normal(shape, np.float32)
    check(arrays, implementation, function=function)


@pytest.mark.parametrize(("T", "S", "B"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_empty_arrays(T, S, B):
    def total(q, kv):
        out = jk.interleaved.cross_attention(q, kv, heads=2, implementation="cuda")
        assert out.shape == q.shape
        return out.sum()

    arrays = np.ones((T, B, 16), np.float32), np.ones((S, B, 32), np.float32)
    value, grads = jax.value_and_grad(total, (0, 1))(*arrays)
    assert value == 0
    assert not any(x.any() for x in grads)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"heads": 5}, ValueError, r"multiple of \d+ for heads=5.*\(7, 2, \d+\)"),
        ({"mask": np.ones((7, 2, 1, 1), bool)}, ValueError, r"mask must.*\(2, 3, 7, 7\)"),
        ({"bias": np.ones((6, 7, 7), np.float32)}, ValueError, r"bias must.*\(2, 3, 7, 7\)"),
        ({"query_seq_lengths": np.ones(7, int)}, ValueError, r"the shape \(2,\)"),
        ({"local_window_size": -1}, ValueError, "none negative"),
        ({"dropout_rate": 1.0}, ValueError, r"\[0, 1\)"),
        ({"dropout_rate": 0.5}, ValueError, "needs a key"),
        ({"causal": True}, TypeError, "attention has no option 'causal'.*is_causal"),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_refused_while_tracing(changes, error, message):
    q, kv, qkv = (np.zeros((7, 2, 24 * parts), np.float16) for parts in (1, 2, 3))
    options = {"heads": 3} | changes
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jk.interleaved.self_attention(qkv, **options))
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jk.interleaved.cross_attention(q, kv, **options))

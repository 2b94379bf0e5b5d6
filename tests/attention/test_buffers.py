"""The adapter around attention's custom calls, with plain JAX in the kernels' place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import attention_stand_in
import jaxkern as jk
from attention_layouts import cross_attention, self_attention
from attention_options import EVERY_OPTION, broadcast_shape, with_options
from attention_trial import both_passes, check, inputs, run_on_cpu
from jaxkern._mechanism import dispatch
from rounding import assert_same

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setattr(dispatch, "use_kernel", lambda call, *_: call.implementation == "cuda")
    run_kernel = dispatch.run_kernel

    def with_stand_in(call, *operands):
        def launch(target, attributes, buffers, shapes):
            return attention_stand_in.launch(call.options, buffers, shapes)

        monkeypatch.setattr(dispatch, "_launch", launch)
        return run_kernel(call, *operands)

    monkeypatch.setattr(dispatch, "run_kernel", with_stand_in)


@pytest.mark.parametrize(
    ("axes", "T", "S", "dtype"),
    [
        ("BHTS", 9, 16, jnp.bfloat16),
        ("1HTS", 9, 11, jnp.float16),
        ("11TS", 9, 1, jnp.bfloat16),
        ("B11S", 130, 67, jnp.bfloat16),
        ("1HT1", 130, 67, np.float32),
        ("1111", 1, 5, jnp.bfloat16),
    ],
)
def test_bias_is_padded_and_its_partial_sums_finished(axes, T, S, dtype):
    arrays, _ = with_options(inputs(T, S, 3, D=8, batch=(4,)), ["alibi"])
    bias = np.random.default_rng(0).standard_normal(broadcast_shape(axes, arrays))
    check(arrays | {"bias": bias.astype(dtype)}, "cuda")


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (jk.dot_product_attention, {"S": 13, "K": 1, "E": 11}),
        (self_attention, {}),
        (cross_attention, {"S": 13}),
    ],
    ids=["plain", "self", "cross"],
)
def test_all_options_with_odd_head_sizes_and_two_batch_axes(function, sizes):
    arrays = inputs(10, D=5, batch=(3, 2), dtype=np.float32, **sizes)
    arrays, options = with_options(arrays, EVERY_OPTION)
    check(arrays, "cuda", function=function, precision="highest", **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_each_device_adapts_its_own_shard(kind):
    arrays, options = with_options(inputs(10, H=4, D=5, dtype=np.float32), EVERY_OPTION)
    arrays["segment_ids"] = np.random.default_rng(0).choice([3, 2**32 + 3], (2, 10))
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    split = ("query", "key", "value", "out_grad", "residual_grad")
    shardings = {x: NamedSharding(mesh, P("x", None, "y") if x in split else P()) for x in arrays}
    with jax.enable_x64():
        expected = run_on_cpu(arrays, **options)
        program = jax.jit(functools.partial(both_passes, implementation="cuda", **options))
        with jax.set_mesh(mesh):
            actual = program(jax.device_put(arrays, shardings))
    assert_same(actual, expected, np.float32)

"""Sizes and failures that only a GPU can show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_trial import assert_results, both_passes, check, exact, inputs, run, run_on_cpu
from rounding import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_path")]


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "heads"])
def test_more_than_65535(implementation, axis):
    # A period that is no power of two shows an index that wrapped.
    period, count = 7, 65_541
    small = inputs(2, H=period, D=8, batch=(1,)) if axis else inputs(2, H=1, D=8, batch=(period,))

    def repeat(arrays):
        return {name: x.take(np.arange(count) % period, axis) for name, x in arrays.items()}

    expected = repeat(check(small, implementation))
    assert_same(run(repeat(small), implementation=implementation), expected, jnp.bfloat16)


@pytest.mark.large
def test_more_than_2_to_the_31_elements(implementation):
    # One array serves as all four inputs, which keeps the whole test near 30 GB.
    batch, entries = 8200, (0, 8191, 8192, 8199)
    common = inputs(256, H=8, D=128, batch=(1,))["query"]
    own = inputs(1, H=1, D=128, batch=(batch,), seed=1)["query"]
    assert entries[2] * common.size == 2**31
    options = {"is_causal": True, "scale": 0.01}
    names = ("query", "key", "value", "out_grad")

    @jax.jit
    def sample(common, own):
        x = jax.lax.optimization_barrier(common + own)
        results = both_passes(dict.fromkeys(names, x), implementation=implementation, **options)
        return jax.tree.map(lambda x: jnp.stack([x[i] for i in entries]), (x, results))

    x, actual = jax.device_get(sample(common, own))
    arrays = dict.fromkeys(names, x)
    assert_results(actual, run_on_cpu(arrays, **options), exact(arrays, **options), x.dtype)


def test_128k_tokens_in_linear_memory(implementation):
    length, rows = 128 * 1024, 16
    arrays = inputs(length, H=1, batch=(1,))
    program = jax.jit(lambda x: both_passes(x, is_causal=True, implementation=implementation))
    compiled = program.lower(arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 * arrays["query"].nbytes
    actual = jax.device_get(compiled(arrays))
    assert all(np.isfinite(x.astype(np.float32)).all() for x in actual.values())

    # The last queries alone settle the last rows of every result, since no others see those keys.
    last = np.s_[:, -rows:]
    tail = arrays | {name: arrays[name][last] for name in ("query", "out_grad")}
    options = {"is_causal": True, "query_offset": length - rows}
    oracle = exact(tail, **options)
    assert_results(
        {name: x[last] for name, x in actual.items()},
        {name: x[last] for name, x in run_on_cpu(tail, **options).items()},
        {name: oracle[name].take(last) for name in actual},
        jnp.bfloat16,
    )


def test_handler_error_is_an_exception_that_names_the_call(implementation):
    query = jnp.asarray(inputs()["query"])
    results = [
        jax.ShapeDtypeStruct(query.shape, query.dtype),
        jax.ShapeDtypeStruct(query.shape[:-1], jnp.float32),
        jax.ShapeDtypeStruct((1,), jnp.uint8),
    ]
    attributes = {
        "operands": "query,key,value",
        "results": "out,residual,workspace",
        "is_causal": False,
        "scale": np.float64(1),
        "query_offset": np.int64(0),
    }
    call = jax.ffi.ffi_call("jaxkern_attention_forward", results)
    # JAX turns XLA's errors into either type, depending on how it dispatched the program.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as raised:
        jax.block_until_ready(call(query, query, query, **attributes))
    assert "jaxkern_attention_forward" in str(raised.value)
    assert "workspace" in str(raised.value)
    check(inputs(), implementation)

"""No kernel depends on old memory, changes its inputs, or varies its bits."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dirty_memory import compile_over_dirt
from kernel_paths import IN_GRAPHS, WITHOUT_GRAPHS, on_path
from registry import CALLS
from rounding import assert_same

pytestmark = pytest.mark.gpu

# In every floating type these are 0, NaN, and a huge number, which a maximum does not drop.
DIRT = (0x00, 0xFF, 0x7B)
REPEATS, THREADS = 1000, 4
# From each family, the calls in which the most threads and blocks work together.
REPEATED = (
    "attention_192",
    "attention_three_consumers_many_tiles",
    "attention_split_keys_128",
    "attention_reproducible_128",
    "attention_reproducible_options",
    "attention_512",
    "attention_tf32_64",
    "interleaved_self_scores",
    "interleaved_self_values",
    "merge_264",
    "norm_many_batches",
    "norm_cluster",
    "norm_pieces",
    "softmax_largest_cluster",
    "softmax_causal",
    "strided_softmax_pieces",
    "loss_pieces",
    "activation_two_passes_of_sums",
    "gated_packed",
    "rope_halves",
    "residual_add_bias",
    "append_16_bytes",
    "decode_128_paged",
    "decode_one_long_sequence",
    "cached_attention_vectors",
    "quantize_vectors",
    "dequantize_vectors",
    "int8_1_token",
    "int8_64_tokens",
    "ragged_several_waves",
    "moe_pair",
    "moe_many_chunks",
    "log_probs",
    "chain_plain_16",
    "chain_int4",
)
EAGER = ("attention_reproducible_64", "norm_cluster", "decode_64", "int8_1_token")


def assert_same_bits(actual, expected, context):
    leaves, _ = jax.tree.flatten_with_path(actual)
    for (name, a), e in zip(leaves, jax.tree.leaves(expected), strict=True):
        bits = f"u{e.dtype.itemsize}"
        message = f"{jax.tree_util.keystr(name)} of {context}"
        np.testing.assert_array_equal(a.view(bits), e.view(bits), message)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_the_dirt_reaches_a_result_that_no_kernel_writes(implementation, dtype):
    def unwritten(x):
        results = [jax.typeof(x), jax.ShapeDtypeStruct((70_001,), dtype)]
        call = jax.ffi.ffi_call("jaxkern_bias_activation_forward", results, input_output_aliases={})
        return call(x, operands="x", results="out", activation=np.int64(0))[1]

    run = compile_over_dirt(unwritten, (jnp.ones((2, 8)),), WITHOUT_GRAPHS)
    for byte in DIRT:
        assert set(run(byte).view(np.uint8)) == {byte}


def test_one_program_without_graphs_reaches_both_paths(implementation, monkeypatch):
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("only Hopper has two paths")
    monkeypatch.setenv("JAXKERN_PORTABLE", "0")
    problem = CALLS["attention_split_keys_64"].draw()
    options = IN_GRAPHS | WITHOUT_GRAPHS
    program = jax.jit(lambda x: problem.forward(x, implementation)[0], compiler_options=options)
    arrays, results = jax.device_put(problem.arrays), []
    for path in ("default", "portable") * 4:
        with on_path(path):
            results.append(jax.device_get(program(arrays))[0].tobytes())
    # The paths sum in different orders.
    assert results[0] != results[1]
    assert results == results[:2] * 4


@pytest.mark.parametrize("name", CALLS)
def test_old_memory_has_no_effect_and_inputs_stay(implementation, name):
    def check(step):
        arguments = jax.device_put(step.arguments)
        run = compile_over_dirt(step.function, arguments, WITHOUT_GRAPHS)
        for path in CALLS[name].paths:
            with on_path(path):
                first, *others = map(run, DIRT)
            for byte, results in zip(DIRT[1:], others, strict=True):
                if step.is_repeatable:
                    assert_same_bits(results, first, f"{step.name}, {path} path, over {byte:#x}")
                else:
                    _, cotangents = step.arguments
                    assert_same(results, first, jax.tree.leaves(cotangents)[0].dtype)
        assert_same_bits(jax.device_get(arguments), step.arguments, f"{step.name}'s arguments")
        return first

    CALLS[name].for_each_pass(implementation, check)


@jax.jit
def count_if_different(count, results, first):
    def bits(x):
        return x if x.dtype == bool else x.view(f"u{x.dtype.itemsize}")

    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(first), strict=True)
    return count + functools.reduce(operator.or_, (jnp.any(bits(a) != bits(b)) for a, b in pairs))


def count_deviations(programs, arguments, first):
    """Each program has a thread, and they share the repeats. The device compares, unwaited for."""

    def repeat(program):
        count = np.int32(0)
        for _ in range(REPEATS // len(programs)):
            results = jax.tree.leaves(program(*arguments))
            count = count_if_different(count, results, first)
        return int(count)

    with ThreadPoolExecutor(len(programs)) as pool:
        return sum(pool.map(repeat, programs))


@pytest.mark.parametrize(("name", "path"), [(x, path) for x in REPEATED for path in CALLS[x].paths])
def test_a_thousand_repeats_give_the_same_bits(implementation, name, path):
    def check(step):
        if not step.is_repeatable:
            return None
        arguments = jax.device_put(step.arguments)
        lowered = jax.jit(step.function).lower(*arguments)
        launches, graph = lowered.compile(WITHOUT_GRAPHS), lowered.compile(IN_GRAPHS)
        first = launches(*arguments)
        ways = {
            "launch by launch": [launches],
            "in a graph": [graph],
            "from threads": [launches, graph] * (THREADS // 2),
        }
        for way, programs in ways.items():
            deviations = count_deviations(programs, arguments, jax.tree.leaves(first))
            assert deviations == 0, f"{step.name}, {way}"
        return first

    with on_path(path):
        CALLS[name].for_each_pass(implementation, check)


@pytest.mark.parametrize("name", EAGER)
def test_a_thousand_eager_calls_from_threads_give_the_same_bits(implementation, name):
    def check(step):
        arguments = jax.device_put(step.arguments)
        first = step.function(*arguments)
        assert count_deviations([step.function] * THREADS, arguments, jax.tree.leaves(first)) == 0
        return first

    CALLS[name].for_each_pass(implementation, check)

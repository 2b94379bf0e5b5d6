"""Copies of a small problem, side by side, past the sizes at which an index or a grid overflows.

The other tests past 2**31 elements are in their families' files.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernel_paths import on_path
from registry.families import (
    attention,
    gemm,
    interleaved,
    kv_cache,
    loss,
    pointwise,
    quantization,
    rowwise,
)
from registry.kernel_call import BF16, F32
from rounding import assert_same

pytestmark = pytest.mark.gpu

# A tenth lies past the limit, so a sum that stopped there would show.
ENTRIES, ELEMENTS = 72_000, 2**31 * 11 // 10


def both_passes(problem, arrays, implementation):
    # The results serve as their own cotangents, which saves memory.
    results, vjp = problem.forward(arrays, implementation)
    return jax.tree.leaves((results, vjp and vjp(results)))


def repeated(x, copies, axis):
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spread = jnp.broadcast_to(
        x.reshape(*before, 1, -1, *after), (*before, copies, x.shape[axis], *after)
    )
    return spread.reshape(*before, -1, *after)


def extremes(result, one, copies):
    """Each element's least and greatest value among the copies, or a shared gradient's mean."""
    if result.shape == one.shape:
        return [result / copies]
    axis = np.flatnonzero(np.array(result.shape) != one.shape)[0]
    apart = result.reshape(*one.shape[:axis], copies, *one.shape[axis:])
    return [apart.min(axis), apart.max(axis)]


def grown_program(problem, names, axis, copies, expected, implementation):
    def program(arrays):
        grow = functools.partial(repeated, copies=copies, axis=axis)
        arrays = arrays | {name: jax.tree.map(grow, arrays[name]) for name in names.split()}
        results = both_passes(problem, arrays, implementation)
        return [extremes(x, one, copies) for x, one in zip(results, expected, strict=True)]

    return jax.jit(program)


def check(problem, names, axis, copies, implementation):
    """Repeats the named arrays along the axis. Each copy must give the results of one alone."""
    expected = jax.device_get(
        jax.jit(lambda x: both_passes(problem, x, implementation))(problem.arrays)
    )
    program = grown_program(problem, names, axis, copies, expected, implementation)
    for found, one in zip(jax.device_get(program(problem.arrays)), expected, strict=True):
        assert_same(found, [one] * len(found), BF16)


def cases(table):
    rows = [
        pytest.param(*entry, path, id=f"{name}-{path}")
        for name, entry in table.items()
        for path in ["default", *["portable"] * (name in TWO_PATHS)]
    ]
    return pytest.mark.parametrize(("draw", "names", "axis", "path"), rows)


def entry(names, draw, *arguments, axis=0, **options):
    """The function that draws a problem, the arrays to repeat, and the axis."""
    return functools.partial(draw, *arguments, **options), names, axis


def prompt(capacity, D):
    """Its copies share their pages, and are gathered into dense keys of the whole capacity."""
    return kv_cache.decode([17, capacity, 29], T=17, H=2, D=D, page_size=16, capacity=capacity)


def interleaved_attention(S, D):
    return interleaved.interleaved("self_attention", S, S, D, BF16, is_causal=True)


def masked_attention(T, S):
    return attention.attention(T, S, 8, "mask", B=3, H=1, bias=("BHTS", BF16))


MERGED, PROMPT = "out_a residual_a out_b residual_b", "query lengths page_table"
MASKED = "query key value mask bias"
TWO_PATHS = ("masked_attention", "interleaved_attention", "mapped_product")
# No period is a power of two, so an index that wraps lands on other numbers.
MANY_ENTRIES = {
    "masked_attention": entry(MASKED, masked_attention, 3, 5),
    "interleaved_attention": entry("qkv", interleaved_attention, 3, 8, axis=1),
    "softmax": entry("x", rowwise.softmax, "softmax", (7, 1031), BF16),
    "strided_softmax": entry("x", lambda: rowwise.softmax("softmax", (7, 5, 3), BF16, axis=1)),
    "scores": entry("scores", rowwise.scores, (1, 7, 3, 33), BF16, is_causal=True, axis=1),
    "loss": entry("logits labels", loss.loss, (7, 1031), BF16),
    "activation": entry("x", pointwise.activation, (7, 2051), BF16),
    "cached_attention": entry(
        "qkv key_cache value_cache past_lengths",
        kv_cache.cached,
        [0, 38, 17],
        8,
        BF16,
        rotary_dim=4,
    ),
    "prompt": entry(PROMPT, prompt, 33, 8),
    "quantize": entry("weight", quantization.quantize, (3, 9, 8), F32, 4),
    "dequantize": entry("weight", quantization.dequantize, (3, 9, 8), BF16, 4),
    "mapped_product": entry("x weight", gemm.mapped_matmul, 3, 2, 9, 8),
}


@cases(MANY_ENTRIES)
def test_more_than_65535_entries(implementation, draw, names, axis, path):
    problem = draw()
    period = jax.tree.leaves(problem.arrays[names.split()[0]])[0].shape[axis]
    with on_path(path):
        check(problem, names, axis, ENTRIES // period, implementation)


MANY_ELEMENTS = {
    "masked_attention": entry(MASKED, masked_attention, 261, 520),
    "interleaved_attention": entry("qkv", interleaved_attention, 67, 64, axis=1),
    "merge": entry(MERGED, attention.merge, 136, BF16),
    "norm_with_weights": entry("x residual", rowwise.norm, "add_layer_norm", (7, 4099), BF16),
    "activation": entry("x", pointwise.activation, (7, 4099), BF16),
    "gated": entry("gate up", pointwise.gated, (7, 4099), BF16),
    "gated_packed": entry("gate", pointwise.packed, (7, 4104), BF16),
    "rope": entry("x positions", pointwise.rope, (7, 5, 3, 72), BF16),
    "rope_qkv": entry("qkv positions", pointwise.rope_qkv, (7, 5), (7, 1, 72), BF16),
    "residual": entry("hidden residual attention", pointwise.residual, (7, 4099), BF16, "parallel"),
    "mix": entry(
        "residual mlp_output residual_weight", pointwise.mix, (7, 4099), BF16, (True, False)
    ),
    "mapped_product": entry("x weight", gemm.mapped_matmul, 3, 131, 128, 136),
}


@pytest.mark.large
@cases(MANY_ELEMENTS)
def test_more_than_2_to_the_31_elements(implementation, draw, names, axis, path):
    problem = draw()
    largest = max(x.size for x in jax.tree.leaves([problem.arrays[x] for x in names.split()]))
    with on_path(path):
        check(problem, names, axis, ELEMENTS // largest, implementation)


@pytest.mark.large
def test_more_than_2_to_the_31_gathered_elements(implementation):
    problem = prompt(1040, 128)
    # The pool holds about what one copy gathers.
    check(problem, PROMPT, 0, ELEMENTS // problem.arrays["key_cache"].size, implementation)

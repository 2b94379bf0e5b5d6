"""Copies of a small problem, side by side, past the sizes at which an index or a grid overflows.

The other tests past 2**31 elements are in `test_large_pools.py` and their families' files.
"""

import functools

import jax
import numpy as np
import pytest

import jaxkern as jk
from kernel_paths import on_path
from large_trial import ELEMENTS, ENTRIES, both_passes, repeated
from registry.families import (
    attention,
    gemm,
    interleaved,
    kv_cache,
    loss,
    moe,
    pointwise,
    quantization,
    rowwise,
    sampling,
)
from registry.kernel_call import BF16, F32, Problem, normal
from rounding import assert_same

pytestmark = pytest.mark.gpu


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


def mlp(D, W, form, **options):
    # In fp8, a weight's gradient rounds runs of 128 tokens, which must not straddle copies.
    gated = form != "ungated"
    return gemm.fused_mlp(384, D, W, BF16, form, activation="silu", gated=gated, **options)


def experts(D, W, choices, form, **options):
    """Each expert gets whole runs of 128 tokens."""
    problem = moe.experts(384, D, W, 3, choices, BF16, form=form, **options)
    problem.arrays["experts"][:] = (np.arange(384)[:, None] + np.arange(choices)) % 3
    return problem


def quantized_experts(kind):
    problem = gemm.quantized_ragged(kind, [5, 0, 2], 2080, 2064, BF16)
    problem.arrays["group_sizes"][1] = 3  # The spare rows, which would shift the next copy.
    return problem


def quantized_product(kind, M, K, N):
    problem = gemm.matmul(M, K, N, 128, BF16, kind)
    del problem.arrays["bias"]  # Its columns lie on another axis than the weight's.
    return problem


def chained_product(K, N):
    def step(x, weight, implementation):
        with jk.default_implementation(implementation):
            return jk.linear(jk.rms_norm(x), weight)

    arrays = {"x": normal((3, K), BF16), "weight": normal((K, N), BF16, seed=1)}
    return Problem(jk.inference.chain(step), arrays, {})


def log_probs(D, V, **options):
    problem = loss.head(jk.linear_log_probs, 131, D, V, BF16, temperature=D**0.5, **options)
    problem.arrays["labels"] %= V
    return problem


ROUTED, STACKED = "x experts weights", "lhs rhs bias group_sizes"
MERGED, PROMPT = "out_a residual_a out_b residual_b", "query lengths page_table"
MASKED = "query key value mask bias"
TWO_PATHS = {"masked_attention", "interleaved_attention", "mapped_product", "block_mask", "sample"}
TWO_PATHS |= {"mlp", "ragged_dot", "moe_mlp", "log_probs", "int4_weight", "mxfp4_experts"}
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
    "moe_mlp": entry(ROUTED, experts, 72, 136, 2, "pair"),
    "log_probs": entry("x labels", log_probs, 72, 1001),
    "sample": entry("logits keys top_k", sampling.sample, 7, 1031, BF16),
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
    "short_attention": entry("query key value", attention.attention, 125, 33, 64, B=3),
    "wide_heads": entry("query key value", attention.attention, 125, 33, 512, B=3),
    "block_mask": entry("query key value", attention.by_rule, 381, 150, 128),
    "mlp": entry("x", mlp, 4104, 72, "pair"),
    "mlp_fp8": entry("x", mlp, 4104, 72, "pair", fp8=True),
    "ragged_dot": entry(STACKED, gemm.ragged, [130, 0, 3], 1032, 2056, BF16),
    "ragged_dot_fp8": entry(STACKED, gemm.ragged, [130, 0, 3], 1032, 2056, BF16, fp8=True),
    "moe_mlp": entry(ROUTED, experts, 4104, 72, 1, "pair"),
    "moe_mlp_fp8": entry(ROUTED, experts, 4104, 72, 1, "pair", fp8=True),
    "log_probs": entry("x labels", log_probs, 4104, 264),
    "sample": entry("logits keys top_k", sampling.sample, 7, 50_257, BF16),
    "int4_weight": entry("weight", quantized_product, "int4", 3, 4224, 384, axis=1),
    "fp8_weight": entry("weight", quantized_product, "fp8", 100, 4224, 384, axis=1),
    "mxfp4_experts": entry(STACKED, quantized_experts, "mxfp4"),
    "chained_product": entry("weight", chained_product, 4104, 384, axis=1),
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


# What passes the limit is no argument: a hidden layer, or the logits. Each token has about 4,100.
MANY_HIDDEN = {
    "mlp": entry("x", mlp, 72, 4104, "ungated"),
    "mlp_packed": entry("x", mlp, 72, 2056, "packed"),
    "mlp_fp8": entry("x", mlp, 72, 4104, "ungated", fp8=True),
    "moe_mlp": entry(ROUTED, experts, 72, 2056, 2, "ungated"),
    "moe_mlp_fp8": entry(ROUTED, experts, 72, 2056, 2, "ungated", fp8=True),
    "log_probs": entry("x labels", log_probs, 72, 4099, chunk_size=2**20),
}


@pytest.mark.large
@cases(MANY_HIDDEN)
def test_more_than_2_to_the_31_hidden_elements(implementation, draw, names, axis, path):
    problem = draw()
    with on_path(path):
        check(problem, names, axis, ELEMENTS // 4100 // len(problem.arrays["x"]), implementation)

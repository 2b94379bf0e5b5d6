"""The suites: every contender agrees with its oracle, and the work is counted right."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import beside
import jaxkern as jk
import lowering
import measure
from harness import pytorch, trial
from harness.case import array
from harness.results import BASELINES, COPY, FORWARD, OURS, PASSES, PEERS, PLAIN, TRAINING
from jaxkern._ops.common import arguments as argument_checks
from peers import experts
from peers.libraries import PEER_CALLS, flash_attention_2
from suites import (
    attention,
    attention_options,
    block_masks,
    gemm,
    interleaved,
    kv_cache,
    pointwise,
    quantization,
    rowwise,
    sampling,
    weight_formats,
)

pytestmark = pytest.mark.usefixtures("quick_compiles", "shared_programs")


def on_the_reference(case):
    reference = functools.partial(case.contenders[OURS], implementation="xla")
    return dataclasses.replace(case, contenders=case.contenders | {OURS: reference})


@pytest.mark.parametrize(
    ("case", "arrays"),
    [
        (rowwise.layer_norm((8, 33)), "output x scale bias"),
        (rowwise.rms_norm((8, 33)), "output x scale"),
        (rowwise.add_rms_norm((8, 33)), "output total x scale"),
        (rowwise.softmax((8, 33)), "output x"),
        (rowwise.inner_softmax((2, 9, 5)), "output x"),
        (rowwise.causal_softmax((2, 2, 9, 9)), "output scores"),
        (rowwise.cross_entropy((8, 33)), "loss logits"),
        (rowwise.linear_cross_entropy(16, 8, 33), "loss x weight"),
    ],
    ids=lambda value: getattr(value, "group", ""),
)
def test_both_sides_of_a_row_case_agree_with_its_oracle(fake_clock, case, arrays):
    (row,) = trial.measure([on_the_reference(case)], [OURS, "XLA"])
    for name in (OURS, "XLA"):
        assert [row["outcomes"][p][name].get("reason") for p in PASSES] == [None, None]
        assert list(row["outcomes"][TRAINING][name]["errors"]) == arrays.split()


@pytest.fixture
def stand_ins(monkeypatch):
    """The reference in place of our attention kernels, and XLA in place of cuDNN."""
    reference = functools.partial(jk.dot_product_attention, implementation="xla")
    monkeypatch.setattr(attention, "OUR_CALL", reference)
    monkeypatch.setitem(PEER_CALLS, "cuDNN", PEER_CALLS["XLA"])


def assert_forward_agrees(case):
    """Each JAX contender against the oracle. The harness adds gradients the same way for all."""
    random = np.random.default_rng(0)
    inputs = [
        case.given.get(name, random.normal(size=like.shape).astype(like.dtype))
        for name, like in case.inputs.items()
    ]
    wide = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in inputs]
    expected = jax.tree.leaves(jax.jit(case.oracle)(*wide))
    for name, function in case.contenders.items():
        if isinstance(function, pytorch.Contender):
            continue
        actual = jax.tree.leaves(jax.jit(function)(*inputs))
        assert [(x.shape, x.dtype) for x in actual] == [
            (x.shape, x.dtype) for x in case.outputs.values()
        ]
        if name != PLAIN:
            for values, exact in zip(actual, expected, strict=True):
                np.testing.assert_allclose(
                    np.float32(values), exact, rtol=0.02, atol=0.03, err_msg=name
                )


SMALL = (2, 16, 2, 8)


CASES_WITH_OPTIONS = {
    "highest": lambda: attention_options.float32(SMALL, "highest"),
    "varlen": lambda: attention_options.varlen(SMALL),
    "padding mask": lambda: attention_options.padding_mask(SMALL),
    "shared bias": lambda: attention_options.learned_bias("", SMALL, shared=True),
    "full bias": lambda: attention_options.learned_bias("", SMALL, shared=False),
    "sliding window": lambda: attention_options.sliding_window(SMALL, key_heads=1, visible_keys=4),
    "causal mask": lambda: attention_options.causal_mask(16, 2, 8),
    "packed mask": lambda: attention_options.packed_mask((5, 11), 2, 8),
    "segments": lambda: attention_options.segments((5, 11), 2, 8),
    "block mask": lambda: block_masks.by_rule("", lambda b, h, i, j: j <= i, 16, {}),
    "traced window": lambda: attention_options.traced_window(SMALL, 4),
    "softcap": lambda: attention_options.single_options(SMALL)[0],
    "ALiBi": lambda: attention_options.single_options(SMALL)[1],
    "dropout": lambda: attention_options.single_options(SMALL)[3],
    "selfatt_qk": lambda: on_the_reference(interleaved.selfatt_qk(SMALL)),
    "selfatt_valatt": lambda: on_the_reference(interleaved.selfatt_valatt(SMALL)),
    "self_attention": lambda: on_the_reference(interleaved.self_attention(SMALL)),
    "merge_attention": lambda: on_the_reference(interleaved.merge_attention(SMALL)),
}


@pytest.mark.host
@pytest.mark.parametrize("name", CASES_WITH_OPTIONS)
def test_every_side_of_an_attention_case_computes_the_same(stand_ins, name):
    assert_forward_agrees(CASES_WITH_OPTIONS[name]())


@pytest.mark.parametrize(("index", "arrays"), [(1, ""), (2, "sinks")], ids=["ALiBi", "sinks"])
def test_only_learned_options_get_gradients_and_the_plain_kernel_is_only_timed(
    stand_ins, fake_clock, index, arrays
):
    case = attention_options.single_options(SMALL)[index]
    (row,) = trial.measure([case], [OURS, *PEERS, *BASELINES])
    training = row["outcomes"][TRAINING]
    assert list(training[OURS]["errors"]) == ["output", "query", "key", "value", *arrays.split()]
    assert training[PLAIN].keys() == {"temporary_bytes", "ms", "kernels"}


@pytest.mark.host
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_2_gets_the_same_layout_and_cotangent(torch, stand_ins, fake_clock, causal):
    usual = attention.case("", "", (2, 16, 3, 8), causal=causal)
    case = attention.forced_portable(usual, flash_attention_2(is_causal=causal))
    (row,) = trial.measure([case], PEERS)
    forward, training = (row["outcomes"][name]["FA2"] for name in PASSES)
    assert list(forward["errors"]) == ["output"]
    assert list(training["errors"]) == ["output", "query", "key", "value"]


@pytest.mark.host
@pytest.mark.parametrize("index", [0, 1], ids=["prefix", "neighbourhood"])
def test_flex_attention_follows_the_same_rule(torch, stand_ins, fake_clock, monkeypatch, index):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    # It has no backward pass on the CPU.
    case = dataclasses.replace(block_masks.rules(side=16)[index], passes=(FORWARD,))
    (row,) = trial.measure([case], PEERS)
    assert list(row["outcomes"][FORWARD]["FlexAttention"]["errors"]) == ["output"]


@pytest.mark.host
def test_the_mask_whose_building_is_timed_has_every_pair(stand_ins, fake_clock):
    (row,) = trial.measure(block_masks.building((1, 1024, 1, 8)), [OURS, PLAIN])
    outcomes = row["outcomes"][FORWARD]
    assert outcomes[OURS]["errors"] == {"pairs": 0}
    assert "ms" in outcomes[PLAIN]


@pytest.fixture
def inference_stand_ins(stand_ins, monkeypatch):
    """Lets the reference run where a case asks for the kernels."""
    monkeypatch.setattr(argument_checks, "implementation", lambda asked: None)
    monkeypatch.setattr(experts, "tokamax", lambda: {"XLA": jax.lax.ragged_dot})
    monkeypatch.setattr(kv_cache, "flash_attention_3", lambda head_size: None)


FEW_HEADS = kv_cache.Heads(4, 2, 16)


INFERENCE_CASES = {
    "bias_activation": lambda: pointwise.bias_activation((8, 33)),
    "float32 GELU": lambda: pointwise.bias_activation((8, 33), "gelu", "float32"),
    "gated_activation": lambda: pointwise.gated_activation((8, 33)),
    "packed GEGLU": lambda: pointwise.packed_geglu((8, 33)),
    "rope": lambda: pointwise.rope(SMALL, 8),
    "interleaved rope": lambda: pointwise.rope(SMALL, 4, interleaved=True),
    "rope_qkv": lambda: pointwise.rope_qkv((2, 5), 4, 2, 8),
    "rope with axes": lambda: pointwise.rope_with_axes(SMALL, (1, 3)),
    "rope from a start": lambda: pointwise.rope_from(SMALL, 2),
    "Gemma's norm": lambda: pointwise.gemma_norm((8, 33)),
    "adaLN": lambda: pointwise.adaptive_norm((2, 8, 33)),
    "residual_add_bias": lambda: pointwise.residual_add_bias((8, 33)),
    "moe_residual_mix": lambda: pointwise.moe_residual_mix((8, 33)),
    "decode": lambda: kv_cache.decode("", [32, 5], 32, FEW_HEADS),
    "3 tokens": lambda: kv_cache.decode("", [32, 5], 32, kv_cache.Heads(4, 2, 16, "float32"), 3),
    "paged decode": lambda: kv_cache.paged(kv_cache.decode("", [32, 5], 32, FEW_HEADS)),
    "mixed batch": lambda: kv_cache.mixed_batch(8, 2, 32, FEW_HEADS),
    "fp8 cache": lambda: kv_cache.in_fp8(kv_cache.decode("", [32, 5], 32, FEW_HEADS)),
    "latent cache": lambda: kv_cache.latent(2, 2, 8),
    "top-p": lambda: sampling.top_p(3, 50),
    "prefill": lambda: kv_cache.prefill(16, FEW_HEADS),
    "paged prefill": lambda: kv_cache.prefill(16, FEW_HEADS, page_size=4),
    "quantized_matmul": lambda: quantization.matmul(3, (256, 33)),
    "int4": lambda: weight_formats.matmul("int4", 3, (256, 33)),
    "mxfp4 experts": lambda: weight_formats.experts("mxfp4", 6, (3, 64, 8)),
    "ragged_dot": lambda: gemm.ragged_dot("", 40, 16, 24, 3),
    "moe_mlp": lambda: gemm.moe_mlp("", 24, 16, 24, 4, 2),
    "mlp": lambda: gemm.mlp(24, 16, 24),
    "fp8 mlp": lambda: gemm.in_fp8(gemm.mlp(24, 16, 24)),
    "quantize": lambda: quantization.quantize((256, 33)),
    "dequantize": lambda: quantization.dequantize((256, 33)),
}


@pytest.mark.host
@pytest.mark.parametrize("name", INFERENCE_CASES)
def test_every_side_of_an_inference_case_agrees_with_its_oracle(
    inference_stand_ins, fake_clock, name
):
    case = INFERENCE_CASES[name]()
    (row,) = trial.measure([case], [OURS, *PEERS, *BASELINES])
    for pass_name in case.passes:
        reasons = {side: each.get("reason") for side, each in row["outcomes"][pass_name].items()}
        assert reasons == dict.fromkeys(case.contenders)
        assert row["outcomes"][pass_name][OURS]["errors"].keys() >= case.outputs.keys()


@pytest.mark.host
@pytest.mark.parametrize(
    "suite", [*pointwise.SUITES, *kv_cache.SUITES, *quantization.SUITES, "weight-formats"]
)
def test_every_full_size_inference_case_reaches_a_kernel(extension, suite):
    for case in measure.SUITES[suite]():
        if case.group != COPY:
            text = lowering.lower(case.contenders[OURS], *case.inputs.values())
            assert lowering.custom_calls(text), case.label


def test_decoding_counts_the_live_bytes_of_both_caches():
    gibibytes = [case.work[FORWARD] / 2**30 for case in kv_cache.llama_shapes()]
    assert gibibytes == [1 / 8, 1 / 4, 1, 1 / 4]


def test_interleaved_bytes_include_the_whole_packed_gradient():
    n, w = 2 * math.prod(SMALL), 2 * 2 * 2 * 16 * 16
    assert interleaved.selfatt_qk(SMALL).work == {FORWARD: 2 * n + w, TRAINING: 7 * n + 2 * w}
    assert interleaved.selfatt_valatt(SMALL).work == {FORWARD: 2 * n + w, TRAINING: 7 * n + 3 * w}


def test_row_arrays_outgrow_the_cache_and_bytes_are_the_fewest():
    cases = {f"{case.group}, {case.label}": case for case in rowwise.model_shapes()}
    assert len(cases) == 25
    for case in (*cases.values(), *rowwise.widths()):
        assert 2 * next(iter(case.inputs.values())).size >= 128 * 2**20
    assert cases["softmax, 512"].work == {FORWARD: 2 * 2**28, TRAINING: 5 * 2**28}
    assert cases["cross_entropy, 32,000"].work[FORWARD] == 2 * 8192 * 32000


def test_small_norms_start_at_a_mebibyte():
    arrays = [case.inputs["x"] for case in rowwise.small_norms()]
    assert {2 * x.size / 2**20 for x in arrays} == {1, 4, 32}


def test_the_dense_grid_has_20_shapes_of_16k_tokens():
    cases = attention.dense()
    assert len({(case.group, case.label) for case in cases}) == 20
    assert {math.prod(case.inputs["query"].shape[:2]) for case in cases} == {16384}
    assert cases[0].work == {FORWARD: 2**37, TRAINING: 3.5 * 2**37}
    assert cases[3].work[FORWARD] == 2**36


@pytest.mark.parametrize(
    "cases", [*measure.SUITES.values(), beside.cases], ids=[*measure.SUITES, "beside"]
)
def test_given_arrays_are_those_that_a_case_declares(cases):
    built = cases()
    assert built
    for case in built:
        assert {*case.no_gradient, *case.given} <= case.inputs.keys()
        for name, values in case.given.items():
            assert array(values.shape, values.dtype) == case.inputs[name], case.label

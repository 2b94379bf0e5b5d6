"""The benchmark's checks, bookkeeping and report. A fake clock stands in for CUPTI."""

import dataclasses
import functools
import itertools
import json
import math
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import lowering
import measure
import merge
import report
import train_step
from harness import recording, results, tables, timing, trial
from harness.results import BASELINES, COPY, FORWARD, OURS, PASSES, PEERS, PLAIN, TRAINING
from jaxkern._ops.common import arguments as argument_checks
from peers.libraries import PEER_CALLS
from suites import (
    attention,
    attention_options,
    interleaved,
    kv_cache,
    pointwise,
    quantization,
    rowwise,
)

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"

ours = functools.partial(jk.dot_product_attention, is_causal=True, implementation="xla")
plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def small_case(contenders, **options):
    case = attention.case("size 16", "33", (2, 33, 4, 16), key_heads=2, causal=True, **options)
    return dataclasses.replace(case, contenders=contenders)


def on_the_reference(case):
    reference = functools.partial(case.contenders[OURS], implementation="xla")
    return dataclasses.replace(case, contenders=case.contenders | {OURS: reference})


def timed_row(label, ours, peer, family="f"):
    outcomes = {pass_name: {OURS: ours, "XLA": peer} for pass_name in PASSES}
    shape = {"family": family, "group": "g", "label": label}
    return shape | {"work": dict.fromkeys(PASSES, 6e9), "unit": "TB/s", "outcomes": outcomes}


def outcomes_of(contenders, **options):
    (row,) = trial.measure([small_case(contenders, **options)], list(contenders))
    return row["outcomes"]


@pytest.fixture
def fake_clock(monkeypatch):
    kernels = [timing.Kernel("prepare", 0.25), timing.Kernel("main", 1.0)]
    monkeypatch.setattr(timing, "trace_kernels", lambda program, arguments: kernels)


def test_wrong_values_are_marked_and_all_that_runs_is_timed(fake_clock):
    def refuses(query, key, value):
        raise NotImplementedError("odd length\nand a long trace")

    outcomes = outcomes_of(
        {
            "right": ours,
            "refuses": refuses,
            "not causal": jax.nn.dot_product_attention,
            "nan": lambda q, k, v: plain(q, k, v) * jnp.nan,
            "no key gradient": lambda q, k, v: plain(q, jax.lax.stop_gradient(k), v),
        }
    )
    right = {
        p: [name for name in outcomes[p] if "failure" not in outcomes[p][name]] for p in PASSES
    }
    assert right == {FORWARD: ["right", "no key gradient"], TRAINING: ["right"]}
    training = outcomes[TRAINING]
    assert [name for name in training if "ms" not in training[name]] == ["refuses"]
    assert training["right"]["ms"] == 1.25
    assert list(training["right"]["errors"]) == ["output", "query", "key", "value"]
    assert training["refuses"] == {
        "failure": "refused",
        "reason": "NotImplementedError: odd length",
    }
    assert training["no key gradient"]["failure"] == "wrong"
    assert training["no key gradient"]["reason"] == "relative error of 1.0e+00 in key"


def test_an_operation_without_a_derivative_is_checked_and_timed_forward(fake_clock, quick_compiles):
    def negate(x):
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    contenders = {OURS: negate, "XLA": jnp.abs}
    case = dataclasses.replace(rowwise.copy((2, 8)), group="g", contenders=contenders)
    (row,) = trial.measure([dataclasses.replace(case, passes=(FORWARD,), unit="ms")], contenders)
    assert list(row["outcomes"]) == [FORWARD]
    assert "| 1.250 | XLA | 1.250† | 1.00x |" in tables.times([row])
    assert "| output | 0.00e+00 | wrong |" in tables.accuracy([row])


def test_a_broken_oracle_costs_only_its_own_shape(fake_clock):
    good = rowwise.copy((2, 8))
    broken = dataclasses.replace(good, oracle=lambda x: 1 / 0)
    first, second = trial.measure([broken, good], [COPY])
    assert "ZeroDivisionError" in first["outcomes"][FORWARD][COPY]["reason"]
    assert second["outcomes"][FORWARD][COPY]["ms"] == 1.25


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
def test_both_sides_of_a_row_case_agree_with_its_oracle(fake_clock, quick_compiles, case, arrays):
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
    """Every contender against the oracle. The harness adds gradients the same way for all."""
    random = np.random.default_rng(0)
    inputs = [
        case.given.get(name, random.normal(size=like.shape).astype(like.dtype))
        for name, like in case.inputs.items()
    ]
    wide = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in inputs]
    expected = jax.tree.leaves(jax.jit(case.oracle)(*wide))
    for name, function in case.contenders.items():
        actual = jax.tree.leaves(jax.jit(function)(*inputs))
        assert [(x.shape, x.dtype) for x in actual] == [
            (x.shape, x.dtype) for x in case.outputs.values()
        ]
        if name != PLAIN:
            for array, exact in zip(actual, expected, strict=True):
                np.testing.assert_allclose(
                    np.float32(array), exact, rtol=0.02, atol=0.03, err_msg=name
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
def test_every_side_of_an_attention_case_computes_the_same(stand_ins, quick_compiles, name):
    assert_forward_agrees(CASES_WITH_OPTIONS[name]())


@pytest.mark.parametrize(("index", "arrays"), [(1, ""), (2, "sinks")], ids=["ALiBi", "sinks"])
def test_only_learned_options_get_gradients_and_the_plain_kernel_is_only_timed(
    stand_ins, fake_clock, quick_compiles, index, arrays
):
    case = attention_options.single_options(SMALL)[index]
    (row,) = trial.measure([case], [OURS, *PEERS, *BASELINES])
    training = row["outcomes"][TRAINING]
    assert list(training[OURS]["errors"]) == ["output", "query", "key", "value", *arrays.split()]
    assert training[PLAIN].keys() == {"temporary_bytes", "ms", "kernels"}


@pytest.fixture
def inference_stand_ins(stand_ins, monkeypatch):
    """Lets the reference run where a case asks for the kernels."""
    monkeypatch.setattr(argument_checks, "implementation", lambda asked: None)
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
    "residual_add_bias": lambda: pointwise.residual_add_bias((8, 33)),
    "moe_residual_mix": lambda: pointwise.moe_residual_mix((8, 33)),
    "decode": lambda: kv_cache.decode("", [32, 5], 32, FEW_HEADS),
    "3 tokens": lambda: kv_cache.decode("", [32, 5], 32, kv_cache.Heads(4, 2, 16, "float32"), 3),
    "paged decode": lambda: kv_cache.paged(kv_cache.decode("", [32, 5], 32, FEW_HEADS)),
    "prefill": lambda: kv_cache.prefill(16, FEW_HEADS),
    "paged prefill": lambda: kv_cache.prefill(16, FEW_HEADS, page_size=4),
    "quantized_matmul": lambda: quantization.matmul(3, (256, 33)),
    "quantize": lambda: quantization.quantize((256, 33)),
    "dequantize": lambda: quantization.dequantize((256, 33)),
}


@pytest.mark.host
@pytest.mark.parametrize("name", INFERENCE_CASES)
def test_every_side_of_an_inference_case_agrees_with_its_oracle(
    inference_stand_ins, fake_clock, quick_compiles, name
):
    case = INFERENCE_CASES[name]()
    (row,) = trial.measure([case], [OURS, *PEERS, *BASELINES])
    for pass_name in case.passes:
        reasons = {side: each.get("reason") for side, each in row["outcomes"][pass_name].items()}
        assert reasons == dict.fromkeys(case.contenders)
        assert row["outcomes"][pass_name][OURS]["errors"].keys() >= case.outputs.keys()


@pytest.mark.host
@pytest.mark.parametrize("suite", [*pointwise.SUITES, *kv_cache.SUITES, *quantization.SUITES])
def test_every_full_size_inference_case_reaches_a_kernel(extension, suite):
    for case in measure.SUITES[suite]():
        if case.group != COPY:
            text = lowering.lower(case.contenders[OURS], *case.inputs.values())
            assert lowering.custom_calls(text), case.label


def test_decoding_counts_the_live_bytes_of_both_caches():
    gibibytes = [case.work[FORWARD] / 2**30 for case in kv_cache.llama_shapes()]
    assert gibibytes == [1 / 8, 1 / 4, 1, 1 / 4]


def test_each_shape_is_compared_with_its_own_fastest_rival():
    measured = [timed_row(label, {"ms": 2}, {"ms": 16}) for label in "abc"]
    others = [{"cuDNN": {"ms": 1}}, {"cuDNN": {"failure": "refused"}}, {"XLA": {}}]
    for row, other in zip(measured, others, strict=True):
        row["outcomes"] = {FORWARD: row["outcomes"][FORWARD] | other}
    assert tables.fastest(measured).splitlines()[2:] == [
        "| g, a | 3.00 | cuDNN | 6.00 | 0.50x |",
        "| g, b | 3.00 | XLA | 0.38 | 8.00x |",
        "| g, c | 3.00 | - | - | - |",
        "| Geometric mean of 2 |  |  |  | 2.00x |",
    ]


def test_interleaved_bytes_include_the_whole_packed_gradient():
    n, w = 2 * math.prod(SMALL), 2 * 2 * 2 * 16 * 16
    assert interleaved.selfatt_qk(SMALL).work == {FORWARD: 2 * n + w, TRAINING: 7 * n + 2 * w}
    assert interleaved.selfatt_valatt(SMALL).work == {FORWARD: 2 * n + w, TRAINING: 7 * n + 3 * w}


def test_a_case_has_its_own_environment_and_executables(monkeypatch, quick_compiles):
    monkeypatch.delenv("JAXKERN_PORTABLE", raising=False)
    traced, ran = [], {}

    def negate(x):
        traced.append(os.environ.get("JAXKERN_PORTABLE"))
        return -x

    def trace_kernels(program, arguments):
        executable = program.runtime_executable()
        ran.setdefault(executable, set()).add(os.environ.get("JAXKERN_PORTABLE"))
        return [timing.Kernel("main", 1.0)]

    monkeypatch.setattr(timing, "trace_kernels", trace_kernels)
    usual = dataclasses.replace(rowwise.copy((2, 8)), contenders={OURS: negate, "cuDNN": negate})
    list(trial.measure([attention.forced_portable(usual), usual], [OURS]))
    assert traced == ["1", "1", None, None]
    assert list(ran.values()) == [{"1"}, {"1"}, {None}, {None}]


def test_without_the_oracle_finite_values_are_timed(fake_clock, quick_compiles):
    contenders = {"other values": jnp.square, "nan": lambda x: x * jnp.nan}
    case = dataclasses.replace(rowwise.copy((2, 8)), contenders=contenders, oracle=lambda x: 1 / 0)
    (row,) = trial.measure([case], list(contenders), with_oracle=False)
    assert row["outcomes"][TRAINING]["other values"].keys() == {"temporary_bytes", "ms", "kernels"}
    assert row["outcomes"][TRAINING]["nan"]["failure"] == "wrong"


def test_times_give_a_line_to_each_peer_and_bandwidth_a_share_of_the_copy():
    both, alone, copy = (
        timed_row(label, {"ms": 4}, {"ms": 12}) | {"unit": "ms"} for label in "abc"
    )
    both["outcomes"] = {p: both["outcomes"][p] | {"cuDNN": {"failure": "refused"}} for p in PASSES}
    alone |= {"work": None, "outcomes": {p: {OURS: {"ms": 0.125}} for p in PASSES}}
    copy |= {"group": COPY, "outcomes": {p: {COPY: {"ms": 2}} for p in PASSES}}
    assert tables.times([copy, both, alone]).splitlines()[2:] == [
        "| g, a | 4.000 / 4.000 | cuDNN | refused / refused | - / - | - |",
        "| g, a | 4.000 / 4.000 | XLA | 12.00 / 12.00 | 3.00x / 3.00x | - |",
        "| g, b | 0.125 / 0.125 | - | - | - | - |",
    ]
    shares = tables.bandwidth([copy, both, alone]).splitlines()[2:]
    assert shares == ["| g, a | 50% / 50% | - / - | 17% / 17% |"]


def merged(folder, **changes):
    kept = {"gpu": "card", "versions": {"jax": "1", "peer": "2"}, "suites": {"a": [1], "b": [2]}}
    (folder / "kept.json").write_text(json.dumps(kept))
    (folder / "new.json").write_text(json.dumps(kept | changes))
    merge.main([str(folder / "new.json"), "--into", str(folder / "kept.json")])
    return json.loads((folder / "kept.json").read_text())


def test_merging_replaces_only_the_suites_of_the_run(tmp_path):
    run = merged(tmp_path, versions={"jax": "1"}, suites={"b": [3], "c": [4]})
    assert run["suites"] == {"a": [1], "b": [3], "c": [4]}
    assert run["versions"] == {"jax": "1", "peer": "2"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": "other"}, "GPU is other"),
        ({"versions": {"jax": "3"}}, "jax is 3"),
        ({"unchecked": True}, "--no-oracle"),
    ],
)
def test_merging_refuses_another_machine_and_unchecked_values(tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        merged(tmp_path, **changes)


def test_the_report_leaves_an_empty_block_until_its_suite_is_measured(tmp_path, capsys):
    page, text = tmp_path / "page.md", "<!-- times new-suite -->\n<!-- end -->\n"
    page.write_text(text)
    report.main(["--results", str(tmp_path), "--page", str(page)])
    assert page.read_text() == text
    assert "new-suite is not measured" in capsys.readouterr().err


def test_row_arrays_outgrow_the_cache_and_bytes_are_the_fewest():
    cases = {f"{case.group}, {case.label}": case for case in rowwise.model_shapes()}
    assert len(cases) == 25
    for case in (*cases.values(), *rowwise.widths()):
        assert 2 * next(iter(case.inputs.values())).size >= 128 * 2**20
    assert cases["softmax, 512"].work == {FORWARD: 2 * 2**28, TRAINING: 5 * 2**28}
    assert cases["cross_entropy, 32,000"].work[FORWARD] == 2 * 8192 * 32000


def test_a_case_without_an_oracle_must_be_finite_and_is_not_timed():
    contenders = {"right": plain, "nan": lambda q, k, v: plain(q, k, v) * jnp.nan}
    outcomes = outcomes_of(contenders, timed=False)[TRAINING]
    assert list(outcomes["right"]) == ["temporary_bytes"]
    assert outcomes["nan"]["failure"] == "wrong"


def test_contenders_take_turns_and_the_median_counts(monkeypatch):
    order = []
    times = {"a": iter([9, 1, 2, 30, 4, 3, 8]), "b": itertools.repeat(5)}

    def trace_kernels(name, arguments):
        order.append(name)
        return [timing.Kernel(name, next(times[name]))]

    monkeypatch.setattr(timing, "trace_kernels", trace_kernels)
    runs = timing.median_runs({"a": ("a", []), "b": ("b", [])})
    assert runs == {"a": [("a", 4)], "b": [("b", 5)]}
    assert "".join(order) == "abbaabbaabbaab"


def test_speedup_covers_the_shapes_that_both_ran():
    measured = [
        timed_row("a", {"ms": 1}, {"ms": 8}),
        timed_row("b", {"ms": 2}, {"ms": 1}),
        timed_row("c", {"ms": 1}, {"failure": "refused"}),
    ]
    assert results.rate(measured[1], FORWARD, OURS) == 3
    assert results.speedup(measured, [FORWARD], "XLA") == (2, pytest.approx(2), 0.5, "g, b")


def test_a_wrong_peer_counts_against_us_and_our_wrong_time_does_not_count():
    wrong = {"ms": 1, "failure": "wrong"}
    measured = [timed_row("a", {"ms": 2}, wrong), timed_row("b", wrong, {"ms": 9})]
    assert "| XLA† | forward | 1 of 2 | 0.50x | 0.50x (g, a) |" in tables.summary(measured)
    assert "| g, a | 3.00 / 3.00 | 6.00† / 6.00† |" in tables.speed(measured)
    assert tables.speed(measured).splitlines()[-1].startswith("† Timed although")


def test_a_family_is_summarized_over_its_shapes_and_both_passes():
    measured = [timed_row("a", {"ms": 1}, {"ms": 16}), timed_row("b", {"ms": 1}, {"ms": 3}, "h")]
    measured[0]["outcomes"][TRAINING] = {OURS: {"ms": 2}, "XLA": {"ms": 2}}
    table = tables.families(measured)
    assert "| XLA | f | 2 of 2 | 4.00x | 1.00x (g, a, forward and backward) |" in table
    assert "| XLA | h | 2 of 2 | 3.00x |" in table


def test_the_dense_grid_has_20_shapes_of_16k_tokens():
    cases = attention.dense()
    assert len({(case.group, case.label) for case in cases}) == 20
    assert {math.prod(case.inputs["query"].shape[:2]) for case in cases} == {16384}
    assert cases[0].work == {FORWARD: 2**37, TRAINING: 3.5 * 2**37}
    assert cases[3].work[FORWARD] == 2**36


def test_measurements_fill_every_block_of_the_page(
    fake_clock, quick_compiles, monkeypatch, tmp_path
):
    case = small_case({OURS: ours, "XLA": plain})
    run = {"gpu": "Test card", "versions": {"jax": "1"}, "suites": {}}
    monkeypatch.setattr(recording, "describe_machine", lambda: run)
    suites = dict.fromkeys([*measure.SUITES, train_step.SUITE], lambda: [case])
    sweep = [rowwise.copy((16, 32)), *(on_the_reference(rowwise.softmax((8, w))) for w in (32, 64))]
    monkeypatch.setattr(measure, "SUITES", suites | {"rows-widths": lambda: sweep})
    # Compiling is slow, so the one case that stands in for most suites is measured once.
    distinct = [case, *sweep]
    measured = dict(
        zip(map(id, distinct), trial.measure(distinct, [OURS, "XLA", COPY]), strict=True)
    )
    monkeypatch.setattr(trial, "measure", lambda cases, *_, **__: [measured[id(c)] for c in cases])
    measure.main(["--output", str(tmp_path / "run.json")])

    page = Path(shutil.copy(PAGE, tmp_path))
    arguments = ["--results", str(tmp_path), "--page", str(page)]
    report.main(arguments)
    text, chart = page.read_text("utf-8"), (tmp_path / "attention-dense.svg").read_bytes()
    assert "Test card; jax 1." in text
    assert "| XLA | forward | 1 of 1 | 1.00x | 1.00x (size 16, 33 causal) |" in text
    assert "| softmax | forward | 2 of 2 | 71% | 50% (32) |" in text
    assert (tmp_path / "rows-widths.svg").exists()
    assert "-->\n<!-- end -->" not in text

    report.main(arguments)
    assert page.read_text("utf-8") == text
    assert (tmp_path / "attention-dense.svg").read_bytes() == chart


def test_our_own_failure_is_recorded_and_fails_the_run(fake_clock, monkeypatch, tmp_path):
    case = small_case({OURS: jax.nn.dot_product_attention, "XLA": plain})
    monkeypatch.setattr(
        recording, "describe_machine", lambda: {"gpu": "", "versions": {}, "suites": {}}
    )
    monkeypatch.setattr(measure, "SUITES", {"suite": lambda: [case]})
    with pytest.raises(SystemExit, match="jaxkern failed on size 16, 33 causal"):
        measure.main(["--output", str(tmp_path / "run.json")])
    (row,) = json.loads((tmp_path / "run.json").read_text())["suites"]["suite"]
    assert row["outcomes"][FORWARD][OURS]["failure"] == "wrong"


def test_the_report_names_a_suite_that_was_not_measured(tmp_path):
    page = shutil.copy(PAGE, tmp_path)
    with pytest.raises(SystemExit, match="holds attention-dense"):
        report.main(["--results", str(tmp_path), "--page", str(page)])

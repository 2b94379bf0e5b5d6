"""benchmarks/train_step.py, on a model small enough for a test and lowered at its full size."""

import collections
import json
import re

import jax
import jax.numpy as jnp
import pytest

import lowering
import merge
import moe_step
import report
import train_step
from harness import tables, timing, trial
from harness.results import OURS, TRAINING
from models import llama_loss
from models.llama_loss import OUR_OPS, Shape

SMALL = Shape(
    layers=2,
    width=128,
    heads=4,
    key_heads=2,
    head_size=32,
    inner=192,
    vocabulary=100,
    batch=2,
    length=64,
)


@pytest.fixture
def run(monkeypatch, tmp_path, fake_machine, quick_compiles):
    monkeypatch.setattr(timing, "REPEATS", 1)
    monkeypatch.setattr(train_step, "Shape", lambda: SMALL)
    monkeypatch.setattr(train_step, "STEPS_IN_A_ROW", 1)
    return lambda *options: train_step.main([*options, "--output", str(tmp_path / "run.json")])


def saved_rows(folder):
    return json.loads((folder / "run.json").read_text())["suites"][train_step.SUITE]


def test_both_contenders_match_the_oracle_and_reach_a_page(
    run, tmp_path, implementation, monkeypatch
):
    if not implementation:
        monkeypatch.setitem(train_step.CONTENDERS, "cuDNN", llama_loss.plain_ops("xla"))
    # Real CUPTI would stay attached for the rest of the suite.
    launches = [timing.Kernel(*each) for each in [("norm", 1.0), ("gemm", 1.5), ("norm", 2.0)]]
    monkeypatch.setattr(timing, "trace_kernels", lambda program, arguments: launches)

    def without_warming_up(function, shapes, compile_program=trial.compile_program, **options):
        # The one-layer program only fills the autotuner's cache, and is never run.
        if len(shapes[0].layers) == SMALL.layers:
            return compile_program(function, shapes, **options)

    monkeypatch.setattr(trial, "compile_program", without_warming_up)
    run("--recompute", "activation", "--kernels")
    for row in saved_rows(tmp_path):
        ours, plain = (row["outcomes"][TRAINING][name] for name in (OURS, "cuDNN"))
        assert (ours.get("reason"), plain.get("reason")) == (None, None)
        of_layers = {*llama_loss.Layer._fields, "query", "key", "value"} - {"qkv", "router"}
        assert ours["errors"].keys() == {"loss", "embedding", "final_norm", *of_layers}
        for name in ours["errors"].keys() - {"loss"}:
            assert 0 < ours["errors"][name] < 2 * plain["errors"][name], name
        assert min(ours["ms"], ours["temporary_bytes"], ours["compile_seconds"]) > 0
        assert ours["kernels"] == [["2 x norm", 3.0], ["1 x gemm", 1.5]]

    (folder := tmp_path / "measured").mkdir()
    kept, page = folder / "kept.json", tmp_path / "page.md"
    kept.write_text(json.dumps({"gpu": "Test card", "versions": {}, "suites": {}}))
    kinds = ("steps", "fastest", "memory", "accuracy")
    page.write_text("".join(f"<!-- {kind} train-step -->\n<!-- end -->\n" for kind in kinds))
    merge.main([str(tmp_path / "run.json"), "--into", str(kept)])
    report.main(["--results", str(folder), "--page", str(page)])
    for layout in train_step.LAYOUTS:
        title = f"| 2 x 64 tokens, {layout} qkv, activation recomputed |"
        assert page.read_text().count(title) == len(kinds) + 1


@pytest.mark.host
def test_a_lost_gradient_fails_the_run_and_a_refusal_is_recorded(run, tmp_path, monkeypatch):
    def attention(query, key, value):
        return OUR_OPS.attention(query, jax.lax.stop_gradient(key), value)

    monkeypatch.setitem(train_step.CONTENDERS, OURS, OUR_OPS._replace(attention=attention))
    monkeypatch.setattr(train_step, "Shape", lambda: SMALL._replace(layers=1))
    with pytest.raises(SystemExit, match="jaxkern failed on 2 x 64 tokens, joint qkv, nothing"):
        run("--recompute", "nothing", "--qkv", "joint")
    outcomes = saved_rows(tmp_path)[0]["outcomes"][TRAINING]
    assert "1.0e+00 in key" in outcomes[OURS]["reason"]
    assert outcomes["cuDNN"]["failure"] == "refused"


def test_every_ratio_is_to_the_peer_of_the_first_row():
    def row(label, ours, plain):
        errors = {"loss": 2e-5, "key": 3e-2, "up": 1e-2}
        outcomes = {
            name: {"ms": ms, "temporary_bytes": gib * 2**30, "compile_seconds": 7, "errors": errors}
            for name, (ms, gib) in {OURS: ours, "cuDNN": plain}.items()
        }
        return {"group": "g", "label": label, "unit": "ms", "outcomes": {TRAINING: outcomes}}

    table = tables.steps([row("a", (20, 6), (40, 8)), row("b", (25, 2), (50, 4))])
    assert table.splitlines()[-2:] == [
        "| g, b | jaxkern | 25.00 | 1.60x | 2.0 | 0.25x | 7.0 | 2.0e-05 | 3.0e-02 |",
        "| g, b | cuDNN | 50.00 | 0.80x | 4.0 | 0.50x | 7.0 | 2.0e-05 | 3.0e-02 |",
    ]


@pytest.mark.host
@pytest.mark.parametrize("recomputed", llama_loss.RECOMPUTED)
def test_the_full_size_step_reaches_the_kernels_and_rearranges_no_activation(extension, recomputed):
    shape = Shape()
    weights = jax.eval_shape(lambda: llama_loss.random_weights(shape))
    assert sum(x.size for x in jax.tree.leaves(weights)) == 1_235_814_400
    tokens = jax.ShapeDtypeStruct((shape.batch, shape.length + 1), jnp.int32)
    text = lowering.lower(train_step.step(OUR_OPS, shape, recomputed), weights, tokens)

    calls = {"norm": 33, "rope_qkv": 16, "attention": 16}
    expected = {f"jaxkern_{x}_{y}": calls[x] for x in calls for y in ("forward", "backward")}
    expected["jaxkern_gemm_activation"] = 32 if recomputed == "MLP" else 16
    expected |= dict.fromkeys(("jaxkern_gemm_activation_grad", "jaxkern_gemm"), 16)
    # The first chunk, and the loop over the others.
    expected |= dict.fromkeys(("jaxkern_gemm_logits", "jaxkern_logits_grad"), 2)
    assert collections.Counter(lowering.custom_calls(text)) == expected
    # A chunk of logits fits the buffer of the embedding's gradient, and so adds no temporary.
    assert set(re.findall(r"tensor<(\d+)x128256xbf16>", text)) == {"2048"}
    # These are weights' gradients, whose transposes XLA folds into the GEMMs.
    moved = re.findall(r"stablehlo\.(?:transpose|concatenate|slice) .*-> tensor<(\w+)xbf16>", text)
    assert set(moved) == {"2048x2048", "2048x3072"}


@pytest.mark.host
def test_the_step_with_experts_compares_the_contenders_losses(monkeypatch):
    monkeypatch.setattr(timing, "REPEATS", 1)
    peers = {"XLA": jax.lax.ragged_dot, "cuDNN": lambda *xs: 9 * jax.lax.ragged_dot(*xs)}
    row = moe_step.measure(SMALL._replace(layers=1, experts=4, choices=2, length=8), peers)
    outcomes = row["outcomes"][TRAINING]
    assert [x.get("failure") for x in outcomes.values()] == [None, None, "wrong"]
    assert all(x["ms"] > 0 for x in outcomes.values())

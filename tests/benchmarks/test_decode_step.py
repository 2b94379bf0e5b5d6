"""benchmarks/decode_step.py, on a model small enough for a test."""

import json

import pytest

import decode_step
from harness import timing
from harness.results import FORWARD, OURS

SMALL = decode_step.Shape(
    layers=2, heads=4, key_heads=2, head_size=32, inner=256, vocabulary=100, context=48
)


@pytest.fixture
def run(monkeypatch, tmp_path, fake_machine, quick_compiles):
    monkeypatch.setattr(timing, "REPEATS", 1)
    monkeypatch.setattr(decode_step, "Shape", lambda: SMALL)
    monkeypatch.setattr(decode_step, "STEPS", 1)
    arguments = ["--batches", "3", "--output", str(tmp_path / "run.json")]
    return lambda *options: decode_step.main([*arguments, *options])


def test_all_kinds_of_weights_agree_with_plain_jax_and_are_timed(run, tmp_path, implementation):
    run()
    rows = json.loads((tmp_path / "run.json").read_text())["suites"][decode_step.SUITE]
    assert [row["group"].split()[0] for row in rows] == ["bfloat16", "int8", "int4", "int4"]
    for row in rows:
        ours, plain, cudnn = (row["outcomes"][FORWARD][name] for name in (OURS, "XLA", "cuDNN"))
        assert ours["ms"] > 0
        assert ours["errors"]["logits"] < 2 * plain["errors"]["logits"]
        assert cudnn.get("failure") == (None if implementation else "refused")


@pytest.mark.host
def test_a_step_that_misses_some_keys_fails_the_run(run, monkeypatch):
    def short_sighted(model, caches, tokens, lengths, step=decode_step.our_step):
        return step(model, caches, tokens, lengths - 1)

    monkeypatch.setattr(decode_step, "our_step", short_sighted)
    with pytest.raises(SystemExit, match="jaxkern failed on bfloat16 weights, batch 3; int8"):
        run("--peers")

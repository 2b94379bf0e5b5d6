"""examples/train.py, on a model small enough for a test."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import train

TINY = train.Config(
    layers=1, heads=2, head_size=32, context=32, batch=8, steps=30, learning_rate=5e-3
)


@pytest.fixture(autouse=True)
def tiny_default(monkeypatch):
    monkeypatch.setitem(train.PRESETS, "small", TINY)


def test_it_learns_and_the_curve_follows_plain_jax(implementation, capsys):
    text = train.read_text(None, TINY.context)
    _, ours = train.train(text, TINY, "jaxkern", seed=0)
    said = "CUDA kernels" if implementation == "cuda" else "plain-JAX reference"
    assert capsys.readouterr().out.count(said) == 3
    _, plain = train.train(text, TINY, "jax", seed=0)
    assert "jaxkern" not in capsys.readouterr().out
    assert ours[-5:].mean() < ours[0] - 2
    np.testing.assert_allclose(ours, plain, rtol=float(jax.numpy.finfo("bfloat16").eps))


def test_the_model_cannot_see_the_future():
    model = train.GPT(TINY, train.OPS["jaxkern"], nnx.Rngs(0))
    tokens = np.tile(np.arange(TINY.context), (2, 1))
    tokens[1, 20] = 99
    first, second = np.asarray(nnx.jit(train.GPT.__call__)(model, tokens))
    np.testing.assert_array_equal(first[:20], second[:20])
    assert (first[21] != second[21]).any()


def test_a_run_on_the_shortest_file_plots_compares_and_samples(tmp_path, capsys):
    file, plot = tmp_path / "text.txt", tmp_path / "loss.png"
    file.write_text("é" * 16 + "\n", encoding="utf-8", newline="\n")
    train.main([str(file), "--steps", "2", "--ops", "both", "--plot", str(plot)])
    output = capsys.readouterr().out
    assert "33 bytes" in output
    assert re.search(r"loss \d\.\d+, [\d,]+ tokens/s", output)
    assert re.search(r"Loss gap +0\.0\d+ on average", output)
    assert re.search(r"Sample -+\n.{20}", output, re.DOTALL)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_kernels_are_named_only_when_the_program_calls_them(extension):
    model = train.GPT(TINY, train.OPS["jaxkern"], nnx.Rngs(0))
    tokens = np.zeros((1, TINY.context), np.int32)
    traced = jax.jit(lambda: model.ops.cross_entropy(model(tokens), tokens)).trace()
    cuda, cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "cpu"))
    for part, kernel in train.KERNELS.items():
        assert f"CUDA kernels ({kernel}_forward)" in train.describe(part, "jaxkern", cuda)
        assert "reference" in train.describe(part, "jaxkern", cpu)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "is empty"), (b"x" * 32, "too short: 32 bytes")],
)
def test_an_unusable_file_gets_one_line(tmp_path, content, cause):
    file = tmp_path / "text.txt"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^error: .*text\.txt.*{cause}.*\Z"):
        train.main([str(file)])


@pytest.mark.parametrize(
    "option", [("--steps", "1"), ("--seed", "-1"), ("--plot", "loss.txt"), ("--plot", "no/a.png")]
)
def test_a_bad_option_is_refused_before_training(option):
    with pytest.raises(SystemExit, match=f"^error: {option[0]} must"):
        train.main(option)

"""examples/train.py, on a model small enough for a test."""

import codecs
import dataclasses
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

import lowering
import train
from training import cluster
from training.model import route

TINY = train.Config(
    layers=1, heads=2, head_size=32, context=32, batch=8, steps=30, learning_rate=5e-3
)
SPARSE = dataclasses.replace(TINY, experts=4, top_k=2)
dense_and_sparse = pytest.mark.parametrize("config", [TINY, SPARSE], ids=["dense", "experts"])


@pytest.fixture(autouse=True)
def tiny_default(monkeypatch):
    monkeypatch.setitem(train.PRESETS, "small", TINY)


def cpus(count):
    return Mesh(jax.devices("cpu")[:count], (cluster.DATA,))


@pytest.fixture
def mesh(implementation, monkeypatch):
    """Keeps the example off a GPU that the kernels do not support."""
    if implementation:
        return Mesh(jax.devices()[:1], (cluster.DATA,))
    monkeypatch.setattr(cluster, "join", lambda options: cpus(1))
    return cpus(1)


DESCENT = optax.sgd(1.0)
WINDOWS = np.random.default_rng(0).integers(256, size=(TINY.batch, TINY.context + 1))


def descend(model, mesh):
    """One step's loss and gradients. With plain descent, since Adam would hide a wrong scale."""
    before = jax.tree.map(np.array, nnx.state(model))
    optimizer = nnx.Optimizer(model, DESCENT, wrt=nnx.Param)
    cluster.replicate((model, optimizer), mesh)
    tokens = cluster.split_batch(WINDOWS, np.arange(TINY.batch), mesh)
    assert tokens.addressable_data(0).shape[0] == TINY.batch // mesh.size
    loss = train.train_step(model, optimizer, tokens, mesh)
    return loss, jax.tree.leaves(jax.tree.map(np.subtract, before, nnx.state(model)))


@dense_and_sparse
def test_it_learns_and_the_curve_follows_plain_jax(config, implementation, mesh, capsys):
    text = train.read_text(None, TINY.context)
    _, ours = train.train(text, config, "jaxkern", seed=0, mesh=mesh)
    said = "CUDA kernels" if implementation == "cuda" else "plain-JAX reference"
    assert capsys.readouterr().out.count(said) == 4
    _, plain = train.train(text, config, "jax", seed=0, mesh=mesh)
    assert "jaxkern" not in capsys.readouterr().out
    assert ours[-5:].mean() < ours[0] - 2
    np.testing.assert_allclose(ours, plain, rtol=float(jax.numpy.finfo("bfloat16").eps))


@pytest.mark.host
@dense_and_sparse
def test_fp8_rounds_the_blocks_and_learns(config, capsys):
    flags = ["--fp8", *(["--experts", "4"] if config.experts else [])]
    rounded = train.configure(train.parse_arguments(flags), 1)
    assert rounded == dataclasses.replace(config, fp8=True)
    text = train.read_text(None, TINY.context)
    model, ours = train.train(text, rounded, "jaxkern", seed=0, mesh=cpus(1))
    assert "fp8 kernels need Hopper" in capsys.readouterr().out
    # Two projections and the MLP, but not the head.
    assert (
        str(jax.make_jaxpr(lambda: model(WINDOWS[:, :-1]))()).count("jaxkern_differentiable") == 3
    )
    assert ours[-5:].mean() < ours[0] - 2


@dense_and_sparse
def test_loss_and_gradients_are_those_of_plain_jax(config, mesh):
    ours, plain = train.OPS["jaxkern"], train.OPS["jax"]
    if config.experts:
        # A rounding before the router could change a token's experts, so those layers are alike.
        plain = ours._replace(moe_mlp=plain.moe_mlp, cross_entropy=plain.cross_entropy)
    loss, gradients = descend(train.GPT(config, ours, nnx.Rngs(0)), mesh)
    expected_loss, expected = descend(train.GPT(config, plain, nnx.Rngs(0)), mesh)
    np.testing.assert_allclose(loss, expected_loss, rtol=2**-10)
    for gradient, plain_gradient in zip(gradients, expected, strict=True):
        assert np.linalg.norm(gradient - plain_gradient) < 2**-6 * np.linalg.norm(plain_gradient)


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_balancing_loss_is_one_for_an_even_load_and_grows_with_the_skew(top_k):
    favorites = np.float32([30] * top_k + [0] * (4 - top_k))
    even = np.stack([np.roll(favorites, shift) for shift in range(4)])
    skewed = np.tile(favorites, (4, 1))
    balancing_loss = jax.jit(lambda logits: route(logits, top_k)[2].balancing_loss())
    np.testing.assert_allclose(balancing_loss(even), 1, rtol=1e-6)
    np.testing.assert_allclose(balancing_loss(skewed), 4 / top_k, rtol=1e-6)


def test_steps_even_a_skewed_load_and_report_only_the_cross_entropy(mesh):
    model = train.GPT(SPARSE, train.OPS["jaxkern"], nnx.Rngs(0))
    # A feature that all tokens share draws them to the first two experts.
    model.embed.embedding[:, 0] = 8.0
    model.blocks[0].mlp.router.kernel[0, :2] = 1.0

    shares = nnx.jit(lambda model: model(WINDOWS[:, :-1])[1][0].share)
    assert shares(model)[:2].sum() > 0.95
    losses = set()
    for _ in range(40):
        # With logits of 0, only the balancing loss reaches the router.
        model.unembed.kernel[...] *= 0
        losses.add(float(descend(model, mesh)[0]))
    np.testing.assert_allclose(shares(model), 0.25, atol=0.05)
    assert len(losses) == 1, "the reported loss depends on the load"


@dense_and_sparse
def test_the_model_cannot_see_the_future(config):
    model = train.GPT(config, train.OPS["jaxkern"], nnx.Rngs(0))
    tokens = np.tile(np.arange(TINY.context), (2, 1))
    tokens[1, 20] = 99
    first, second = np.asarray(nnx.jit(train.GPT.__call__)(model, tokens)[0])
    np.testing.assert_array_equal(first[:20], second[:20])
    assert (first[21] != second[21]).any()


def test_a_run_on_the_shortest_file_plots_compares_and_samples(mesh, tmp_path, capsys):
    file, plot = tmp_path / "text.txt", tmp_path / "loss.png"
    file.write_text("é" * 16 + "\n", encoding="utf-8", newline="\n")
    train.main([str(file), "--steps", "2", "--ops", "both", "--plot", str(plot)])
    output = capsys.readouterr().out
    assert "33 bytes" in output
    assert re.search(r"loss \d\.\d+, [\d,]+ tokens/s", output)
    assert re.search(r"Loss gap +0\.0\d+ on average", output)
    assert re.search(r"Sample -+\n.{20}", output, re.DOTALL)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_byte_order_mark_is_no_part_of_the_text(tmp_path):
    text = "Un café noir.\r\n".encode() * 3
    (tmp_path / "text.txt").write_bytes(codecs.BOM_UTF8 + text)
    assert train.read_text(tmp_path / "text.txt", TINY.context).tolist() == list(text)


@pytest.mark.host
def test_a_run_finishes_under_an_ascii_locale(tmp_path):
    (tmp_path / "text.txt").write_text("é" * 40, encoding="utf-8")
    script = (
        f"import train; from train import Config; train.PRESETS['small'] = {TINY}; train.main()"
    )
    environment = os.environ | {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONIOENCODING": "",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(train.__file__), *sys.path]),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    command = [sys.executable, "-c", script, "text.txt", "--steps", "2"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert re.search(r"Sample -+\n.*\?.*\n-+\n", run.stdout.decode("ascii"), re.DOTALL)


@pytest.mark.host
@dense_and_sparse
def test_eight_devices_take_the_step_of_one(config):
    def step(mesh):
        return descend(train.GPT(config, train.OPS["jaxkern"], nnx.Rngs(0)), mesh)

    (loss, gradients), (expected_loss, expected) = step(cpus(8)), step(cpus(1))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-4)
    for gradient, whole in zip(gradients, expected, strict=True):
        assert np.linalg.norm(gradient - whole) < 2**-7 * np.linalg.norm(whole)


@pytest.mark.host
@dense_and_sparse
def test_each_device_gives_its_own_rows_to_the_kernels(config, extension):
    model = train.GPT(config, train.OPS["jaxkern"], nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, train.adamw(TINY), wrt=nnx.Param)
    structure, state = nnx.split((model, optimizer))

    def step(state, tokens):
        modules = nnx.merge(structure, state)
        return train.train_step(*modules, tokens, cpus(4)), nnx.state(modules)

    text = lowering.lower(step, state, np.zeros((TINY.batch, TINY.context + 1), np.int32))
    assert lowering.parse(text, "jaxkern_attention_backward")[1]["query"] == "2x32x2x32xbf16"
    assert all("CUDA kernels" in train.describe(part, "jaxkern", text) for part in train.KERNELS)
    assert set(re.findall(r"stablehlo\.(all_\w+|collective_\w+)", text)) == {"all_reduce"}
    assert set(re.findall(r"all_reduce.*\n.*tensor<(\w+)>", text)) == {"f32"}


def test_a_preset_batch_grows_to_fit_the_devices_and_a_given_one_must_fit():
    preset, given = train.parse_arguments([]), train.parse_arguments(["--batch", "6"])
    assert [train.configure(preset, devices).batch for devices in (1, 3, 8, 16)] == [8, 9, 8, 16]
    assert train.configure(given, 3).batch == 6
    with pytest.raises(SystemExit, match="--batch must be a multiple of the 4 devices, got 6"):
        train.configure(given, 4)


@pytest.mark.parametrize(
    ("options", "experts", "top_k"),
    [("", None, 2), ("--experts 1", 1, 1), ("--experts 8", 8, 2), ("--experts 3 --top-k 3", 3, 3)],
)
def test_the_flags_choose_the_experts(options, experts, top_k):
    config = train.configure(train.parse_arguments(options.split()), 1)
    assert (config.experts, config.top_k) == (experts, top_k)


def test_the_spread_is_that_of_plain_jax_on_further_seeds(mesh, tmp_path, capsys):
    file = tmp_path / "losses.json"
    outputs = ["--losses", str(file), "--plot", str(tmp_path / "loss.svg")]
    train.main(["--spread", "3", "--seed", "4", *outputs])
    losses = json.loads(file.read_text())
    assert list(losses) == ["jaxkern", "jax", "jax, seed 5", "jax, seed 6"]
    ours, *plain = (np.mean(curve[-3:]) for curve in losses.values())
    printed = re.search(r"^28-30 (.*)", capsys.readouterr().out, re.MULTILINE)[1].split()
    expected = [ours, plain[0], abs(ours - plain[0]), max(plain) - min(plain)]
    np.testing.assert_allclose(np.float64(printed), expected, atol=1e-4)


def test_the_spread_beside_fp8_is_that_of_the_same_ops_in_bfloat16():
    options = train.parse_arguments(["--fp8", "--spread", "2", "--seed", "4"])
    runs = train.runs(train.configure(options, 1), options)
    assert {name: (config.fp8, *rest) for name, (config, *rest) in runs.items()} == {
        "fp8": (True, "jaxkern", 4),
        "bfloat16": (False, "jaxkern", 4),
        "bfloat16, seed 5": (False, "jaxkern", 5),
    }


@pytest.mark.parametrize("late_loss", [3.2, 2.8, np.nan])
def test_a_curve_that_leaves_the_spread_fails_the_run(late_loss, tmp_path, capsys):
    options = train.parse_arguments(["--spread", "2", "--plot", str(tmp_path / "loss.svg")])
    plain = np.full(300, 3.0)
    ours = np.where(np.arange(300) < 270, 2.95, late_loss)
    with pytest.raises(SystemExit, match="exceeds plain JAX's spread over 2 seeds"):
        train.report({"jaxkern": ours, "jax": plain, "jax, seed 1": plain + 0.1}, options)
    assert re.findall(r"(\d+-\d+) .*outside", capsys.readouterr().out) == ["271-300"]


def test_kernels_are_named_only_when_the_program_calls_them(extension):
    model = train.GPT(TINY, train.OPS["jaxkern"], nnx.Rngs(0))
    tokens = np.zeros((1, TINY.context), np.int32)
    traced = jax.jit(lambda: model.ops.cross_entropy(model(tokens)[0], tokens)).trace()
    cuda, cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "cpu"))
    for part, kernel in (train.KERNELS | {"MLP": "jaxkern_bias_activation"}).items():
        assert f"CUDA kernels ({kernel}_forward)" in train.describe(part, "jaxkern", cuda)
        assert "reference" in train.describe(part, "jaxkern", cpu)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b"x" * 32, "too short: 32 bytes"),
        ("café ".encode("latin-1") * 9, "is not UTF-8"),
        (("text " * 9).encode("utf-16"), "is not UTF-8"),
    ],
)
def test_an_unusable_file_gets_one_line(tmp_path, content, cause):
    file = tmp_path / "text.txt"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^error: .*text\.txt.*{cause}.*\Z"):
        train.main([str(file)])


@pytest.mark.parametrize(
    "options",
    [
        "--steps 1",
        "--seed -1",
        f"--seed {2**64}",
        "--plot loss.txt",
        "--plot no/a.png",
        "--plot folder.png",
        "--losses no/a.json",
        "--losses .",
        "--batch 0",
        "--experts 0",
        "--experts -1 --top-k 1",
        "--top-k 1",
        "--top-k 0 --experts 4",
        "--top-k 5 --experts 4",
        "--fp8 --ops jax",
        "--spread 1",
        "--spread 2 --ops jax",
        "--processes 2",
        "--coordinator 127.0.0.1:1 --processes 2",
        "--coordinator 127.0.0.1 --processes 2 --process-id 0",
        "--coordinator 127.0.0.1:65536 --processes 2 --process-id 0",
        "--processes 0 --coordinator 127.0.0.1:1 --process-id 0",
        "--process-id 2 --coordinator 127.0.0.1:1 --processes 2",
    ],
)
def test_a_bad_option_is_refused_before_training(options, monkeypatch, tmp_path):
    (tmp_path / "folder.png").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "join", lambda options: pytest.fail("the options were accepted"))
    with pytest.raises(SystemExit, match=f"^error: {options.split()[0]} must"):
        train.main(options.split())

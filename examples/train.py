"""Trains a byte-level GPT in bfloat16 with jaxkern's layers and loss, and samples it.

Each batch is split over all devices.

python examples/train.py                      # Python's own documentation, about a minute
python examples/train.py book.txt --preset large
python examples/train.py --experts 4          # a mixture of experts, two for each token
python examples/train.py --fp8                # the projections and MLPs in fp8
python examples/train.py --ops both           # jaxkern, then plain JAX, on the same batches
python examples/train.py --spread 5           # the same, beside plain JAX's spread over 5 seeds
python examples/train.py --fp8 --spread 5     # fp8 beside the spread of jaxkern in bfloat16
python examples/train.py --coordinator first-host:8476 --processes 2 --process-id 0
"""

import argparse
import dataclasses
import functools
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from tqdm import trange

import terminal
from training import cluster, curves
from training.cluster import DATA
from training.command_line import PRESETS, configure, parse_arguments
from training.model import FP8_OPS, GPT, OPS, Config

SAMPLE_BYTES = 400
TEMPERATURE = 0.7
BALANCING_WEIGHT = 0.01  # Of each router's balancing loss, as in the Switch Transformer.
# How the names of each part's kernels begin in a lowered program.
KERNELS = {
    "Attention": "jaxkern_attention",
    "Norms": "jaxkern_norm",
    "MLP": "jaxkern_(?:bias_activation|fp8|gemm|moe)",
    "Loss": "jaxkern_cross_entropy",
}


@nnx.jit(donate_argnums=(0, 1), static_argnums=3)
def train_step(model: GPT, optimizer: nnx.Optimizer, tokens: jax.Array, mesh: Mesh) -> jax.Array:
    """Returns the cross entropy, without the balancing losses that the step also descends."""
    structure, weights = nnx.split(model)
    whole, split = PartitionSpec(), PartitionSpec(DATA)

    @jax.shard_map(mesh=mesh, in_specs=(whole, split), out_specs=whole)
    def objective(weights: nnx.State, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The devices' gradients are summed at this cast: in float32, where later is in bfloat16.
        model = nnx.merge(structure, jax.lax.pcast(weights, DATA, to="varying"))
        logits, loads = model(tokens[:, :-1])
        loss = model.ops.cross_entropy(logits, tokens[:, 1:]).mean()
        # Balancing the whole batch, not each device's part, gives the same step on any mesh.
        loss, loads = jax.lax.pmean((loss, loads), DATA)
        return loss + BALANCING_WEIGHT * sum(load.balancing_loss() for load in loads), loss

    gradients, loss = jax.grad(objective, has_aux=True)(weights, tokens)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def sample(model: GPT, window: jax.Array, key: jax.Array) -> jax.Array:
    """Continues a full window of text. The window slides, so one compilation serves every byte."""

    def append(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, _ = model(window[None])
        token = jax.random.categorical(key, logits[0, -1].astype(jnp.float32) / TEMPERATURE)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(append, window, jax.random.split(key, SAMPLE_BYTES))[1]


def describe(part: str, ops: str, program: str, fp8: bool = False) -> str:
    """Says what runs, going by the lowered program and not by what was asked for."""
    if kernels := sorted(set(re.findall(rf"custom_call @({KERNELS[part]}\w*)", program))):
        return f"jaxkern's CUDA kernels ({', '.join(kernels)})"
    if fp8 and part == "MLP":
        return "jaxkern's plain-JAX reference (the fp8 kernels need Hopper)"
    if ops == "jaxkern":
        return "jaxkern's plain-JAX reference (`python -P -m jaxkern` says why)"
    return "plain JAX"


@functools.cache  # With the same object, runs that differ only in their seed share one program.
def adamw(config: Config) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, config.steps // 10, config.steps, config.learning_rate / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def train(
    text: np.ndarray, config: Config, ops: str, seed: int, mesh: Mesh
) -> tuple[GPT, np.ndarray]:
    """Returns the model and each step's loss. The seed fixes the weights and the batches."""
    fp8 = config.fp8 and ops == "jaxkern"
    model = GPT(config, FP8_OPS if fp8 else OPS[ops], nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, adamw(config), wrt=nnx.Param)
    cluster.replicate((model, optimizer), mesh)
    windows = np.lib.stride_tricks.sliding_window_view(text, config.context + 1)
    random = np.random.default_rng(seed)
    starts = random.integers(len(windows), size=(config.steps, config.batch))

    def batch(index: int) -> jax.Array:
        return cluster.split_batch(windows, starts[index], mesh)

    lowered = train_step.lower(model, optimizer, batch(0), mesh)
    parameters = sum(array.size for array in jax.tree.leaves(nnx.state(model, nnx.Param)))
    print(f"\nModel      {parameters / 1e6:.1f}M parameters, context of {config.context:,} bytes")
    if config.experts:
        print(f"Experts    {config.experts} in each layer, {config.top_k} for each token")
    if fp8:
        print("fp8        the MLPs and attention's projections")
    program = lowered.as_text()
    for part in KERNELS:
        print(f"{part:<10} {describe(part, ops, program, fp8)}", flush=True)
    step = lowered.compile()

    # The first step loads the program, which would distort the rate.
    losses = [step(model, optimizer, batch(0)).block_until_ready()]
    started = time.perf_counter()

    def progress(steps_done: int) -> str:
        loss = float(losses[steps_done])
        rate = steps_done * config.batch * config.context / (time.perf_counter() - started)
        return f"loss {loss:.3f}, {rate:,.0f} tokens/s"

    with trange(
        1, config.steps, initial=1, total=config.steps, desc="Training", unit="step"
    ) as bar:
        for index in bar:
            losses.append(step(model, optimizer, batch(index)))
            # Waiting for the step before this one keeps the device busy meanwhile.
            bar.set_postfix_str(progress(index - 1), refresh=False)
    print(f"Finished   {progress(config.steps - 1)}")
    cluster.keep_one_copy(model)
    return model, np.array(jax.device_get(losses))


def read_text(path: Path | None, context: int) -> np.ndarray:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path else "\n".join(topics.values())
    except UnicodeError as error:
        sys.exit(f"error: {path} is not UTF-8: {error}")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    data = text.encode()
    if not data:
        sys.exit(f"error: {path} is empty")
    if len(data) <= context:
        sys.exit(f"error: {path} is too short: {len(data)} bytes, and a window takes {context + 1}")
    return np.frombuffer(data, np.uint8).astype(np.int32)


def printable(tokens: jax.Array) -> str:
    """A young model emits any byte, and control characters would garble a terminal."""
    text = np.asarray(tokens, np.uint8).tobytes().decode(errors="replace")
    return "".join(c for c in text if c.isprintable() or c in "\n\t")


def report(losses: dict[str, np.ndarray], options: argparse.Namespace) -> None:
    curves.plot(losses, options.plot)
    print(f"\nLoss plot  {options.plot}")
    if options.losses:
        curves.save(losses, options.losses)
    ours, *others = losses.values()
    if options.ops == "both":
        gap = np.abs(ours - others[0])
        print(f"Loss gap   {gap.mean():.4f} on average, {gap.max():.4f} at most")
    if options.spread:
        names = ("fp8", "bfloat16") if options.fp8 else ("jaxkern", "plain JAX")
        parts = curves.parts(ours, others)
        print(f"\n{curves.spread_table(parts, *names)}")
        if not all(part.is_within_spread for part in parts):
            sys.exit(f"error: the gap exceeds {names[1]}'s spread over {options.spread} seeds")


def runs(config: Config, options: argparse.Namespace) -> dict[str, tuple[Config, str, int]]:
    """The config, ops and seed of each curve."""
    chosen = {ops: (config, ops) for ops in (OPS if options.ops == "both" else [options.ops])}
    if options.fp8 and options.spread:
        unrounded = dataclasses.replace(config, fp8=False)
        chosen = {"fp8": (config, "jaxkern"), "bfloat16": (unrounded, "jaxkern")}
    *_, last = chosen
    seeds = range(options.seed + 1, options.seed + (options.spread or 1))
    further = {f"{last}, seed {seed}": (*chosen[last], seed) for seed in seeds}
    return {name: (*run, options.seed) for name, run in chosen.items()} | further


def main(argv: Sequence[str] | None = None) -> None:
    terminal.replace_what_cannot_be_encoded()
    options = parse_arguments(argv, __doc__)
    text = read_text(options.file, PRESETS[options.preset].context)
    print(f"Text       {options.file or 'the topics of pydoc'}, {len(text):,} bytes")
    mesh = cluster.join(options)
    shared = ("preset", "ops", "spread", "experts", "top-k", "fp8", "batch", "steps", "seed")
    flags = {f"--{x}": str(getattr(options, x.replace("-", "_"))).encode() for x in shared}
    cluster.require_agreement({"text": text.tobytes()} | flags)
    config = configure(options, mesh.size)
    print(f"Devices    {mesh.size} x {mesh.devices[0].device_kind}, {len(mesh.local_devices)} here")
    print(f"Batch      {config.batch} windows, {config.batch // mesh.size} a device")

    (first, run), *others = runs(config, options).items()
    losses = {}
    model, losses[first] = train(text, *run, mesh)
    losses |= {name: train(text, *run, mesh)[1] for name, run in others}
    if jax.process_index() != 0:
        return

    report(losses, options)
    tokens = sample(model, jnp.asarray(text[: config.context]), jax.random.key(options.seed))
    print(f"\n{' Sample ':-^72}\n{printable(tokens)}\n{'':-^72}")


if __name__ == "__main__":
    main()

"""Trains a byte-level GPT in bfloat16 with jaxkern's attention, norms and loss, and samples it.

Each batch is split over all devices.

python examples/train.py                      # Python's own documentation, about a minute
python examples/train.py book.txt --preset large
python examples/train.py --ops both           # jaxkern, then plain JAX, on the same batches
python examples/train.py --spread 5           # the same, beside plain JAX's spread over 5 seeds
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

from training import cluster, curves
from training.cluster import DATA
from training.model import GPT, OPS, Config

SAMPLE_BYTES = 400
TEMPERATURE = 0.7
# How the names of each part's kernels begin in a lowered program.
KERNELS = {
    "Attention": "jaxkern_attention",
    "Norms": "jaxkern_norm",
    "Loss": "jaxkern_cross_entropy",
}
PRESETS = {
    "small": Config(
        layers=2, heads=4, head_size=32, context=64, batch=12, steps=400, learning_rate=5e-3
    ),
    # Plain JAX keeps every layer's attention scores, which is what limits the context.
    "large": Config(
        layers=8, heads=8, head_size=128, context=1024, batch=16, steps=600, learning_rate=6e-4
    ),
}


@nnx.jit(donate_argnums=(0, 1), static_argnums=3)
def train_step(model: GPT, optimizer: nnx.Optimizer, tokens: jax.Array, mesh: Mesh) -> jax.Array:
    structure, weights = nnx.split(model)
    whole, split = PartitionSpec(), PartitionSpec(DATA)

    @jax.shard_map(mesh=mesh, in_specs=(whole, split), out_specs=whole)
    def next_byte_loss(weights: nnx.State, tokens: jax.Array) -> jax.Array:
        # The devices' gradients are summed at this cast: in float32, where later is in bfloat16.
        model = nnx.merge(structure, jax.lax.pcast(weights, DATA, to="varying"))
        losses = model.ops.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        return jax.lax.pmean(losses.mean(), DATA)

    loss, gradients = jax.value_and_grad(next_byte_loss)(weights, tokens)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def sample(model: GPT, window: jax.Array, key: jax.Array) -> jax.Array:
    """Continues a full window of text. The window slides, so one compilation serves every byte."""

    def append(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(window[None])[0, -1].astype(jnp.float32)
        token = jax.random.categorical(key, logits / TEMPERATURE)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(append, window, jax.random.split(key, SAMPLE_BYTES))[1]


def describe(part: str, ops: str, program: str) -> str:
    """Says what runs, going by the lowered program and not by what was asked for."""
    if kernels := sorted(set(re.findall(rf"custom_call @({KERNELS[part]}\w*)", program))):
        return f"jaxkern's CUDA kernels ({', '.join(kernels)})"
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
    model = GPT(config, OPS[ops], nnx.Rngs(seed))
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
    program = lowered.as_text()
    for part in KERNELS:
        print(f"{part:<10} {describe(part, ops, program)}", flush=True)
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
        data = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if not data:
        sys.exit(f"error: {path} is empty")
    if len(data) <= context:
        sys.exit(f"error: {path} is too short: {len(data)} bytes, and a window takes {context + 1}")
    return np.frombuffer(data, np.uint8).astype(np.int32)


def printable(tokens: jax.Array) -> str:
    """A young model emits any byte, and control characters would garble a terminal."""
    text = np.asarray(tokens, np.uint8).tobytes().decode(errors="replace")
    return "".join(c for c in text if c.isprintable() or c in "\n\t")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="the text to learn")
    parser.add_argument("--preset", choices=PRESETS, default="small", help="large loads an H100")
    parser.add_argument(
        "--ops", choices=[*OPS, "both"], help="whose attention, norms and loss; default: jaxkern"
    )
    parser.add_argument(
        "--spread", type=int, metavar="SEEDS", help="compare with plain JAX on this many seeds"
    )
    parser.add_argument("--batch", type=int, help="windows a step, over all devices")
    parser.add_argument("--steps", type=int, help="in place of the preset's number")
    parser.add_argument("--seed", type=int, default=0, help="of weights, batches and the sample")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="default: %(default)s")
    parser.add_argument("--losses", type=Path, help="a JSON file for each step's loss")
    cluster.add_arguments(parser)
    options = parser.parse_args(argv)
    cluster.check_arguments(options)
    if options.spread is not None and options.spread < 2:
        sys.exit(f"error: --spread must be at least 2 seeds, got {options.spread}")
    if options.spread and options.ops in OPS:
        sys.exit(f"error: --spread must run both kinds of ops, so leave out --ops {options.ops}")
    options.ops = options.ops or ("both" if options.spread else "jaxkern")
    if options.batch is not None and options.batch < 1:
        sys.exit(f"error: --batch must be at least 1, got {options.batch}")
    if options.losses and (options.losses.is_dir() or not options.losses.parent.is_dir()):
        sys.exit(f"error: --losses must be a file in a folder that exists: {options.losses}")
    if options.steps is not None and options.steps < 2:
        sys.exit(f"error: --steps must be at least 2, got {options.steps}")
    if options.seed < 0:
        sys.exit(f"error: --seed must not be negative, got {options.seed}")
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        sys.exit(
            f"error: --plot must be a .png, .svg or .pdf in a folder that exists: {options.plot}"
        )
    return options


def configure(options: argparse.Namespace, devices: int) -> Config:
    config = PRESETS[options.preset]
    if options.batch and options.batch % devices:
        sys.exit(f"error: --batch must be a multiple of the {devices} devices, got {options.batch}")
    batch = options.batch or config.batch + -config.batch % devices
    return dataclasses.replace(config, steps=options.steps or config.steps, batch=batch)


def report(losses: dict[str, np.ndarray], options: argparse.Namespace) -> None:
    curves.plot(losses, options.plot)
    print(f"\nLoss plot  {options.plot}")
    if options.losses:
        curves.save(losses, options.losses)
    if options.ops == "both":
        gap = np.abs(losses["jaxkern"] - losses["jax"])
        print(f"Loss gap   {gap.mean():.4f} on average, {gap.max():.4f} at most")
    if options.spread:
        ours, *plain = losses.values()
        parts = curves.parts(ours, plain)
        print(f"\n{curves.spread_table(parts)}")
        if not all(part.is_within_spread for part in parts):
            sys.exit(f"error: the gap exceeds plain JAX's spread over {options.spread} seeds")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    text = read_text(options.file, PRESETS[options.preset].context)
    print(f"Text       {options.file or 'the topics of pydoc'}, {len(text):,} bytes")
    mesh = cluster.join(options)
    shared = ("preset", "ops", "spread", "batch", "steps", "seed")
    cluster.require_agreement(
        {"text": text.tobytes()} | {f"--{x}": str(getattr(options, x)).encode() for x in shared}
    )
    config = configure(options, mesh.size)
    print(f"Devices    {mesh.size} x {mesh.devices[0].device_kind}, {len(mesh.local_devices)} here")
    print(f"Batch      {config.batch} windows, {config.batch // mesh.size} a device")

    first, *others = list(OPS) if options.ops == "both" else [options.ops]
    losses = {}
    model, losses[first] = train(text, config, first, options.seed, mesh)
    for name in others:
        losses[name] = train(text, config, name, options.seed, mesh)[1]
    for seed in range(options.seed + 1, options.seed + (options.spread or 1)):
        losses[f"jax, seed {seed}"] = train(text, config, "jax", seed, mesh)[1]
    if jax.process_index() != 0:
        return

    report(losses, options)
    tokens = sample(model, jnp.asarray(text[: config.context]), jax.random.key(options.seed))
    print(f"\n{' Sample ':-^72}\n{printable(tokens)}\n{'':-^72}")


if __name__ == "__main__":
    main()

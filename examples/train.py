"""Trains a byte-level GPT in bfloat16 with jaxkern's attention, norms and loss, and samples it.

python examples/train.py                      # Python's own documentation, about a minute
python examples/train.py book.txt --preset large
python examples/train.py --ops both           # jaxkern, then plain JAX, on the same batches
"""

import argparse
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import jaxkern as jk

VOCABULARY = 256
SAMPLE_BYTES = 400
TEMPERATURE = 0.7


class Ops(NamedTuple):
    """The functions that jaxkern replaces."""

    attention: Callable[..., jax.Array]
    rms_norm: Callable[..., jax.Array]
    add_rms_norm: Callable[..., tuple[jax.Array, jax.Array]]
    cross_entropy: Callable[..., jax.Array]


def plain_rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.square(wide).mean(-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + 1e-6) * scale).astype(x.dtype)


def plain_add_rms_norm(
    x: jax.Array, residual: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    return plain_rms_norm(total, scale), total


def plain_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


OPS = {
    "jaxkern": Ops(jk.dot_product_attention, jk.rms_norm, jk.add_rms_norm, jk.cross_entropy),
    "jax": Ops(
        jax.nn.dot_product_attention, plain_rms_norm, plain_add_rms_norm, plain_cross_entropy
    ),
}
# How the names of each part's kernels begin in a lowered program.
KERNELS = {
    "Attention": "jaxkern_attention",
    "Norms": "jaxkern_norm",
    "Loss": "jaxkern_cross_entropy",
}


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    head_size: int
    context: int
    batch: int
    steps: int
    learning_rate: float

    @property
    def width(self) -> int:
        return self.heads * self.head_size


PRESETS = {
    "small": Config(
        layers=2, heads=4, head_size=32, context=64, batch=12, steps=400, learning_rate=5e-3
    ),
    # Plain JAX keeps every layer's attention scores, which is what limits the context.
    "large": Config(
        layers=8, heads=8, head_size=128, context=1024, batch=16, steps=600, learning_rate=6e-4
    ),
}


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, length, heads, head size]`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: Config, ops: Ops, rngs: nnx.Rngs) -> None:
        width = config.width
        self.qkv_shape = (-1, config.context, 3, config.heads, config.head_size)
        self.ops = ops
        self.attention_scale = nnx.Param(jnp.ones(width))
        self.qkv = linear(width, 3 * width, rngs)
        self.mix_heads = linear(width, width, rngs)
        self.mlp_scale = nnx.Param(jnp.ones(width))
        self.up = linear(width, 4 * width, rngs)
        self.down = linear(4 * width, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.ops.rms_norm(x, self.attention_scale[...])
        query, key, value = jnp.unstack(self.qkv(normed).reshape(self.qkv_shape), axis=2)
        attended = self.ops.attention(rotate(query), rotate(key), value, is_causal=True)
        mixed = self.mix_heads(attended.reshape(x.shape))
        normed, x = self.ops.add_rms_norm(mixed, x, self.mlp_scale[...])
        return x + self.down(jax.nn.gelu(self.up(normed)))


class GPT(nnx.Module):
    def __init__(self, config: Config, ops: Ops, rngs: nnx.Rngs) -> None:
        self.ops = ops
        self.embed = nnx.Embed(
            VOCABULARY,
            config.width,
            dtype=jnp.bfloat16,
            embedding_init=nnx.initializers.normal(1.0),
            rngs=rngs,
        )
        self.blocks = nnx.Sequential(*(Block(config, ops, rngs) for _ in range(config.layers)))
        self.scale = nnx.Param(jnp.ones(config.width))
        self.unembed = linear(config.width, VOCABULARY, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        # One row a token: on CPUs, some versions of XLA multiply two axes much faster than three.
        x = self.blocks(self.embed(tokens.ravel()))
        logits = self.unembed(self.ops.rms_norm(x, self.scale[...]))
        return logits.reshape(*tokens.shape, VOCABULARY)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: GPT, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def next_byte_loss(model: GPT) -> jax.Array:
        return model.ops.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(next_byte_loss)(model)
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


def train(text: np.ndarray, config: Config, ops: str, seed: int) -> tuple[GPT, np.ndarray]:
    """Returns the model and each step's loss. The seed fixes the weights and the batches."""
    model = GPT(config, OPS[ops], nnx.Rngs(seed))
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, config.steps // 10, config.steps, config.learning_rate / 10
    )
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    optimizer = nnx.Optimizer(model, adamw, wrt=nnx.Param)
    windows = np.lib.stride_tricks.sliding_window_view(text, config.context + 1)
    random = np.random.default_rng(seed)
    starts = random.integers(len(windows), size=(config.steps, config.batch))

    lowered = train_step.lower(model, optimizer, windows[starts[0]])
    parameters = sum(array.size for array in jax.tree.leaves(nnx.state(model, nnx.Param)))
    print(f"\nModel      {parameters / 1e6:.1f}M parameters, context of {config.context:,} bytes")
    program = lowered.as_text()
    for part in KERNELS:
        print(f"{part:<10} {describe(part, ops, program)}", flush=True)
    step = lowered.compile()

    # The first step loads the program, which would distort the rate.
    losses = [step(model, optimizer, windows[starts[0]]).block_until_ready()]
    started = time.perf_counter()

    def progress(steps_done: int) -> str:
        loss = float(losses[steps_done])
        rate = steps_done * config.batch * config.context / (time.perf_counter() - started)
        return f"loss {loss:.3f}, {rate:,.0f} tokens/s"

    with trange(
        1, config.steps, initial=1, total=config.steps, desc="Training", unit="step"
    ) as bar:
        for index in bar:
            losses.append(step(model, optimizer, windows[starts[index]]))
            # Waiting for the step before this one keeps the device busy meanwhile.
            bar.set_postfix_str(progress(index - 1), refresh=False)
    print(f"Finished   {progress(config.steps - 1)}")
    return model, np.array(jax.device_get(losses))


def plot_losses(curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(np.arange(len(losses)) + 1, losses, label=name, linewidth=1, alpha=0.8)
    axes.set(xlabel="Step", ylabel="Loss, in nats a byte", title="Training loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Attention, norms and loss", frameon=False)
    figure.savefig(path, dpi=150)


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
        "--ops", choices=[*OPS, "both"], default="jaxkern", help="whose attention, norms and loss"
    )
    parser.add_argument("--steps", type=int, help="in place of the preset's number")
    parser.add_argument("--seed", type=int, default=0, help="of weights, batches and the sample")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps is not None and options.steps < 2:
        sys.exit(f"error: --steps must be at least 2, got {options.steps}")
    if options.seed < 0:
        sys.exit(f"error: --seed must not be negative, got {options.seed}")
    if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
        sys.exit(
            f"error: --plot must be a .png, .svg or .pdf in a folder that exists: {options.plot}"
        )
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    config = PRESETS[options.preset]
    config = dataclasses.replace(config, steps=options.steps or config.steps)
    text = read_text(options.file, config.context)
    print(f"Text       {options.file or 'the topics of pydoc'}, {len(text):,} bytes")
    print(f"Device     {jax.devices()[0].device_kind}")

    names = list(OPS) if options.ops == "both" else [options.ops]
    runs = {name: train(text, config, name, options.seed) for name in names}
    curves = {name: losses for name, (_, losses) in runs.items()}
    plot_losses(curves, options.plot)
    print(f"\nLoss plot  {options.plot}")
    if options.ops == "both":
        gap = np.abs(curves["jaxkern"] - curves["jax"])
        print(f"Loss gap   {gap.mean():.4f} on average, {gap.max():.4f} at most")

    model, _ = runs[names[0]]
    tokens = sample(model, text[: config.context], jax.random.key(options.seed))
    print(f"\n{' Sample ':-^72}\n{printable(tokens)}\n{'':-^72}")


if __name__ == "__main__":
    main()

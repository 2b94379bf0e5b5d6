"""Times a whole decode step of a Llama-3-8B shape on a GPU, beside plain JAX in bfloat16.

The model is that of `examples/generate.py`, with random weights. It takes about 55 GB.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import jaxkern as jk
from harness import recording, tables, timing, trial
from harness.case import Function
from harness.results import FORWARD, OURS, Outcome, Row
from models import plain_llama
from models.llama_loss import random_normal
from models.plain_llama import KeysAndValues
from peers import rope
from serving.cache import Cache
from serving.model import Config, Layer, Linear, Model, Norm, forward, logits

SUITE = "decode-step"
ORACLE = "oracle"
WITH_FP8_CACHE = "int4 weights, fp8 cache"
# In a row, so that the host prepares one step while the GPU runs another, as in a generation.
STEPS = 10
PEERS = {
    "cuDNN": functools.partial(plain_llama.step, attention="cudnn"),
    "XLA": functools.partial(plain_llama.step, attention="xla"),
}


class Shape(NamedTuple):
    layers: int = 32
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    inner: int = 14336
    vocabulary: int = 128256
    context: int = 4096


def random_int4_model(shape: Shape) -> Model:
    keys = map(jax.random.key, itertools.count())
    width = shape.heads * shape.head_size
    norm = Norm(jnp.ones(width, jnp.float32))

    def linear(inputs: int, outputs: int) -> Linear:
        weight = random_normal(next(keys), (inputs, outputs), inputs**-0.5)
        return Linear(jk.quantize(weight, format="int4"))

    def layer() -> Layer:
        return Layer(
            attention_norm=norm,
            qkv=linear(width, width + 2 * shape.key_heads * shape.head_size),
            attention_out=linear(width, width),
            mlp_norm=norm,
            mlp_in=linear(width, 2 * shape.inner),
            mlp_out=linear(shape.inner, width),
        )

    sizes = shape.heads, shape.key_heads, shape.head_size, shape.context
    return Model(
        Config(*sizes, norm="rms", epsilon=1e-5, activation="silu", gated=True),
        embedding=random_normal(next(keys), (shape.vocabulary, width), 1.0),
        layers=[layer() for _ in range(shape.layers)],
        final_norm=norm,
        head=linear(width, shape.vocabulary),
        rope_frequencies=rope.frequencies(5e5, shape.head_size),
    )


@jax.jit
def as_int8(weight: jk.QuantizedWeight) -> jk.QuantizedWeight:
    scales = weight.scales.astype(jnp.float32)
    codes = jk.dequantize(weight, jnp.float32).reshape(len(scales), -1, scales.shape[1])
    values = jnp.rint(codes / scales[:, None]).astype(jnp.int8).reshape(weight.shape)
    return jk.QuantizedWeight(values, scales, group_size=weight.group_size, dtype=weight.dtype)


def converted(model: Model, convert: Function) -> Model:
    """The same function up to rounding, so that one oracle serves all."""

    def is_quantized(leaf: Any) -> bool:
        return isinstance(leaf, jk.QuantizedWeight)

    return jax.tree.map(lambda x: convert(x) if is_quantized(x) else x, model, is_leaf=is_quantized)


def our_step(
    model: Model, caches: list[KeysAndValues], tokens: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, list[KeysAndValues]]:
    hidden, cache = forward(model, Cache(caches, lengths), tokens[:, None], jnp.ones_like(lengths))
    return logits(model, hidden[:, 0]), cache.layers


def oracle_step(*arguments: Any) -> tuple[jax.Array, list[KeysAndValues]]:
    with jax.default_matmul_precision("highest"):
        return plain_llama.step(*arguments, dtype=jnp.float32)


@dataclasses.dataclass
class _Batch:
    """Every step fills the last slot anew, so all contenders can pass one cache around."""

    caches: dict[bool, list[KeysAndValues]]
    """By whether they are in fp8. Both hold the same numbers."""
    tokens: jax.Array
    lengths: jax.Array

    @classmethod
    def random(cls, shape: Shape, size: int) -> "_Batch":
        keys = map(jax.random.key, itertools.count(10**6))
        cache = (size, shape.context, shape.key_heads, shape.head_size)
        # Attention averages the values, and small ones would hide its errors.
        deviations = 1.0, math.sqrt(shape.context) / 4
        narrow = [
            tuple(random_normal(next(keys), cache, d).astype(jnp.float8_e4m3fn) for d in deviations)
            for _ in range(shape.layers)
        ]
        return cls(
            {True: narrow, False: jax.tree.map(lambda x: x.astype(jnp.bfloat16), narrow)},
            tokens=jnp.arange(size) % shape.vocabulary,
            lengths=jnp.full(size, shape.context - 1, jnp.int32),
        )

    def arguments(self, name: str) -> tuple[Any, ...]:
        return self.caches[name == WITH_FP8_CACHE], self.tokens, self.lengths

    def run(self, name: str, step: Function, model: Model, steps: int = 1) -> jax.Array:
        for _ in range(steps):
            scores, self.caches[name == WITH_FP8_CACHE] = step(model, *self.arguments(name))
        return scores.block_until_ready()


def _check(
    batch: _Batch, name: str, program: trial.Program, model: Model, expected: np.ndarray
) -> Outcome:
    try:
        actual = np.float32(batch.run(name, program.result(), model))
    except Exception as error:  # Each library refuses a shape with a type of its own.
        return trial.refusal(error)
    memory: Outcome = {"temporary_bytes": program.result().memory_analysis().temp_size_in_bytes}
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    # The layers' roundings add up like a random walk.
    epsilons = trial.WRONG_ABOVE_EPSILONS * math.sqrt(len(model.layers))
    if not error <= epsilons * float(jnp.finfo(jnp.bfloat16).eps):
        return memory | {"failure": "wrong", "reason": f"relative error of {error:.1e} in logits"}
    return memory | {"errors": {"logits": error}}


def _start_compiling(
    pool: ThreadPoolExecutor, batch: _Batch, models: dict[str, Model]
) -> dict[str, trial.Program]:
    def start(name: str, step: Function, model: Model, **options: Any) -> trial.Program:
        arguments = (model, *batch.arguments(name))
        return pool.submit(trial.compile_program, step, arguments, donated=(1,), **options)

    programs = {
        name: start(name, PEERS.get(name, our_step), model) for name, model in models.items()
    }
    return programs | {
        ORACLE: start(ORACLE, oracle_step, models["bfloat16 weights"], xla_gpu_autotune_level=0)
    }


def _measure_batch(
    batch: _Batch, models: dict[str, Model], programs: dict[str, trial.Program]
) -> list[Row]:
    """One row for each of our models."""
    peers = [name for name in models if name in PEERS]
    expected = np.asarray(batch.run(ORACLE, programs[ORACLE].result(), models["bfloat16 weights"]))
    outcomes = {
        name: _check(batch, name, programs[name], models[name], expected) for name in models
    }
    ran = [name for name in models if outcomes[name].get("failure") != "refused"]
    calls = {name: (programs[name].result(), models[name]) for name in ran}
    times = timing.median_wall_ms(ran, lambda name: batch.run(name, *calls[name], STEPS))
    for name, ms in times.items():
        outcomes[name]["ms"] = ms / STEPS

    return [
        {
            "family": "",
            "group": weights,
            "label": f"batch {len(batch.tokens)}",
            "work": None,
            "unit": "ms",
            "outcomes": {FORWARD: {OURS: outcomes[weights]} | {p: outcomes[p] for p in peers}},
        }
        for weights in models
        if weights not in PEERS
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS), help="plain JAX's attention"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for merge.py")
    options = parser.parse_args(argv)
    run, shape = recording.describe_machine(), Shape()
    print(tables.machine(run), flush=True)
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)

    int4 = random_int4_model(shape)
    dense = converted(int4, jk.dequantize)
    models = {"bfloat16 weights": dense, "int8 weights": converted(int4, as_int8)}
    models |= {"int4 weights": int4, WITH_FP8_CACHE: int4} | dict.fromkeys(options.peers, dense)
    batches = [_Batch.random(shape, size) for size in options.batches]
    # XLA's autotuner uses the GPU, so it must have it alone.
    jax.block_until_ready((models, [batch.caches for batch in batches]))
    with ThreadPoolExecutor() as pool:
        compiled = [_start_compiling(pool, batch, models) for batch in batches]

    rows = run["suites"][SUITE] = []
    for batch, programs in zip(batches, compiled, strict=True):
        for row in _measure_batch(batch, models, programs):
            rows.append(row)
            recording.print_row(row, with_kernels=False)
        recording.save(run, options.output)
    print(f"\n{tables.fastest(rows)}")
    recording.exit_if_ours_failed(run)


if __name__ == "__main__":
    main()

"""The attention family: its contenders, and its shapes without options."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

import jaxkern as jk
from harness.case import Case, Function, K
from harness.results import FORWARD, OURS, TRAINING
from peers import attention as plain
from peers.libraries import PEER_CALLS, flash_attention_2, flash_attention_3

Shape = tuple[int, int, int, int]

# XLA holds about four float32 arrays of scores, and an H100 gives JAX 60 GiB.
XLA_MAX_SCORES = 2**31
FUSED_PEERS_MAX_HEAD_SIZE = 256

OUR_CALL = functools.partial(jk.dot_product_attention, implementation="cuda")


def _contenders(head_size: int, scores: int) -> dict[str, Function]:
    contenders: dict[str, Function] = {OURS: OUR_CALL}
    if head_size <= FUSED_PEERS_MAX_HEAD_SIZE:
        contenders["cuDNN"] = PEER_CALLS["cuDNN"]
        if flash := flash_attention_3(head_size):
            contenders["FA3"] = flash.flash_mha
    if scores <= XLA_MAX_SCORES:
        contenders["XLA"] = PEER_CALLS["XLA"]
    return contenders


def case(
    group: str,
    label: str,
    shape: Shape,
    *,
    causal: bool,
    keys: int | None = None,
    key_heads: int | None = None,
    dtype: str = "bfloat16",
    timed: bool = True,
) -> Case:
    """Attention of a `[batch, length, heads, head size]` query; by default over keys like it."""
    batch, length, heads, size = shape
    keys = keys or length
    query = jax.ShapeDtypeStruct(shape, dtype)
    key = jax.ShapeDtypeStruct((batch, keys, key_heads or heads, size), dtype)
    scores = batch * heads * length * keys
    operations = (2 if causal else 4) * scores * size
    return Case(
        group=group,
        label=f"{label} {'causal' if causal else 'full'}",
        inputs={"query": query, "key": key, "value": key},
        outputs={"output": query},
        contenders={
            name: functools.partial(function, is_causal=causal)
            for name, function in _contenders(size, scores).items()
        },
        oracle=functools.partial(plain.attention, is_causal=causal) if timed else None,
        work={FORWARD: operations, TRAINING: 3.5 * operations},
        unit="TFLOP/s",
    )


def dense() -> list[Case]:
    """16,384 tokens a batch at a width of 2,048, and Llama 3's GQA."""
    grid = [
        case(f"head size {size}", f"{n}k", (16 // n, n * K, 2048 // size, size), causal=causal)
        for size in (64, 128, 256)
        for causal in (False, True)
        for n in (1, 4, 16)
    ]
    gqa = [
        case("grouped", "8k", (2, 8 * K, 32, 128), key_heads=8, causal=causal)
        for causal in (False, True)
    ]
    return grid + gqa


def off_grid() -> list[Case]:
    """Shapes that fit no tile, or that leave part of the GPU without work."""
    return [
        case("head size 64", "777", (21, 777, 32, 64), causal=False),
        case("head size 128", "3,000", (5, 3000, 16, 128), causal=True),
        case("head size 128", "12,345", (1, 12345, 16, 128), causal=True),
        *(case(f"head size {d}", "4k", (4, 4 * K, 16, d), causal=True) for d in (80, 96, 192)),
        case("float16", "4k", (4, 4 * K, 16, 128), dtype="float16", causal=True),
        case("one key head, batch 1", "4k", (1, 4 * K, 16, 128), key_heads=1, causal=True),
        case("4 heads, batch 1", "4k", (1, 4 * K, 4, 128), causal=True),
        case("2 heads, batch 1", "16k", (1, 16 * K, 2, 128), causal=True),
        case("8 heads of 64, batch 1", "1k", (1, K, 8, 64), causal=False),
        case("128 queries", "32k", (4, 128, 16, 128), keys=32 * K, causal=False),
        case("256 queries, 4 heads of 64", "64k", (1, 256, 4, 64), keys=64 * K, causal=False),
        case("16 queries, grouped", "8k", (4, 16, 32, 128), keys=8 * K, key_heads=8, causal=False),
        case("77 keys, head size 64", "4k", (16, 4 * K, 8, 64), keys=77, causal=False),
    ]


def short() -> list[Case]:
    """Sequences of at most two tiles, as in vision and text encoders."""
    shapes = (512, 64, 8, 32), (256, 64, 12, 64), (128, 128, 12, 64), (48, 256, 16, 72)
    return [
        case(f"head size {shape[3]}", str(shape[1]), shape, causal=causal)
        for shape in shapes
        for causal in (False, True)
    ]


def wide() -> list[Case]:
    """Gemma 4's global layers, and other heads that are too wide for cuDNN and FA3."""
    return [
        case("head size 512, grouped", "4k", (1, 4 * K, 16, 512), key_heads=2, causal=True),
        case("head size 512, grouped", "16k", (1, 16 * K, 8, 512), key_heads=1, causal=True),
        case("head size 512", "1k", (8, K, 8, 512), causal=False),
        case("head size 320", "4k", (2, 4 * K, 8, 320), causal=True),
    ]


def accuracy() -> list[Case]:
    return [
        case(f"{dtype}, head size {size}", "2k", (2, 2 * K, 8, size), dtype=dtype, causal=True)
        for dtype in ("bfloat16", "float16")
        for size in (64, 128, 256)
    ]


def activations() -> list[Case]:
    """Inputs as trained models have them. A peer that is far off still shows its error."""
    shape, rng = (2, K, 8, 64), np.random.default_rng(0)
    query, key, value = rng.standard_normal((3, *shape))
    shared = rng.standard_normal((3, shape[0], 1, *shape[2:]))
    outliers = shared * (np.arange(shape[-1]) % 23 == 5)
    kinds = {
        "offset keys and values": (query, key + 30 * shared[1], value + 3 * shared[2]),
        "outlier channels": (
            query + 4 * outliers[0],
            key + 100 * outliers[1],
            value + 10 * outliers[2],
        ),
        "peaked rows": (key, key, key),
    }
    cases = [case(kind, "1k", shape, causal=True) for kind in kinds]
    return [
        dataclasses.replace(
            each,
            given={name: x.astype("bfloat16") for name, x in zip(each.inputs, arrays, strict=True)},
            peer_tolerance=np.inf,
        )
        for each, arrays in zip(cases, kinds.values(), strict=True)
    ]


def memory() -> list[Case]:
    return [
        case("head size 128", f"{n}k", (1, n * K, 16, 128), causal=True, timed=False)
        for n in (32, 128)
    ]


def forced_portable(case: Case, peers: dict[str, Any]) -> Case:
    return dataclasses.replace(
        case,
        group=f"portable, {case.group}",
        contenders={name: case.contenders[name] for name in (OURS, "cuDNN")} | peers,
        unit="ms",
        environment={"JAXKERN_PORTABLE": "1"},
    )


def portable() -> list[Case]:
    """The dense grid up to head size 128."""
    return [
        forced_portable(
            case(f"head size {d}", f"{n}k", (16 // n, n * K, 2048 // d, d), causal=causal),
            flash_attention_2(is_causal=causal),
        )
        for d in (64, 128)
        for causal in (False, True)
        for n in (1, 4, 16)
    ]


SUITES = {
    "attention-dense": dense,
    "attention-off-grid": off_grid,
    "attention-short": short,
    "attention-wide": wide,
    "attention-accuracy": accuracy,
    "attention-activations": activations,
    "attention-memory": memory,
    "attention-portable": portable,
}

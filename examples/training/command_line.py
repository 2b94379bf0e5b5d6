"""The flags of `train.py`, and the model and batch that they choose."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from training import cluster
from training.model import OPS, Config

PRESETS = {
    "small": Config(
        layers=2, heads=4, head_size=32, context=64, batch=12, steps=400, learning_rate=5e-3
    ),
    # Plain JAX keeps every layer's attention scores, which is what limits the context.
    "large": Config(
        layers=8, heads=8, head_size=128, context=1024, batch=16, steps=600, learning_rate=6e-4
    ),
}


def settle_experts(options: argparse.Namespace) -> None:
    experts, top_k = options.experts, options.top_k
    if experts is not None and experts < 1:
        sys.exit(f"error: --experts must be at least 1, got {experts}")
    if top_k is None:
        options.top_k = min(Config.top_k, experts or Config.top_k)
    elif experts is None:
        sys.exit("error: --top-k must come with --experts")
    elif not 1 <= top_k <= experts:
        sys.exit(f"error: --top-k must be from 1 to --experts, which is {experts}, got {top_k}")


def parse_arguments(
    argv: Sequence[str] | None, description: str | None = None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="the UTF-8 text to learn")
    parser.add_argument("--preset", choices=PRESETS, default="small", help="large loads an H100")
    parser.add_argument(
        "--ops", choices=[*OPS, "both"], help="whose layers and loss; default: jaxkern"
    )
    parser.add_argument(
        "--spread",
        type=int,
        metavar="SEEDS",
        help="compare with plain JAX, or fp8 with bfloat16, on this many seeds",
    )
    parser.add_argument(
        "--experts", type=int, metavar="N", help="make each MLP a mixture of N; default: dense"
    )
    parser.add_argument(
        "--top-k", type=int, metavar="K", help="experts for each token; default: 2, or 1 of 1"
    )
    parser.add_argument(
        "--fp8", action="store_true", help="round the blocks' GEMMs to fp8 in jaxkern's run"
    )
    parser.add_argument("--batch", type=int, help="windows a step, over all devices")
    parser.add_argument("--steps", type=int, help="in place of the preset's number")
    parser.add_argument("--seed", type=int, default=0, help="of weights, batches and the sample")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="default: %(default)s")
    parser.add_argument("--losses", type=Path, help="a JSON file for each step's loss")
    cluster.add_arguments(parser)
    options = parser.parse_args(argv)
    cluster.check_arguments(options)
    settle_experts(options)
    if options.spread is not None and options.spread < 2:
        sys.exit(f"error: --spread must be at least 2 seeds, got {options.spread}")
    if options.spread and options.ops in OPS:
        sys.exit(f"error: --spread must run both kinds of ops, so leave out --ops {options.ops}")
    if options.fp8 and options.ops == "jax":
        sys.exit("error: --fp8 must run jaxkern's ops, so leave out --ops jax")
    options.ops = options.ops or ("both" if options.spread else "jaxkern")
    if options.batch is not None and options.batch < 1:
        sys.exit(f"error: --batch must be at least 1, got {options.batch}")
    if options.steps is not None and options.steps < 2:
        sys.exit(f"error: --steps must be at least 2, got {options.steps}")
    if not 0 <= options.seed < 2**31:
        sys.exit(f"error: --seed must be from 0 to {2**31 - 1}, got {options.seed}")
    if options.plot.suffix not in (".png", ".svg", ".pdf"):
        sys.exit(f"error: --plot must be a .png, .svg or .pdf, got {options.plot}")
    for flag, path in (("--plot", options.plot), ("--losses", options.losses)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            sys.exit(f"error: {flag} must be a file in a folder that exists: {path}")
    return options


def configure(options: argparse.Namespace, devices: int) -> Config:
    config = PRESETS[options.preset]
    if options.batch and options.batch % devices:
        sys.exit(f"error: --batch must be a multiple of the {devices} devices, got {options.batch}")
    batch = options.batch or config.batch + -config.batch % devices
    steps = options.steps or config.steps
    return dataclasses.replace(
        config,
        steps=steps,
        batch=batch,
        experts=options.experts,
        top_k=options.top_k,
        fp8=options.fp8,
    )

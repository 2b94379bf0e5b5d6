"""Times training steps whose layers multiply in fp8, beside plain JAX with cuDNN in bfloat16.

The head and attention stay in bfloat16. It needs a Hopper GPU of 80 GB.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harness import recording, tables
from harness.results import OURS
from models import llama_loss
from moe_step import compare

SUITE = "fp8-step"
SHAPES = {
    "Llama-3.2-1B": llama_loss.Shape(),
    "4 layers of Llama-3-8B": llama_loss.Shape(4, 4096, 32, 8, 128, 14336, batch=2),
}
CONTENDERS = {OURS: llama_loss.FP8_OPS, "cuDNN": llama_loss.plain_ops("cudnn")}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a JSON file for merge.py")
    options = parser.parse_args(argv)
    run = recording.describe_machine()
    rows = run["suites"][SUITE] = [compare(x, CONTENDERS, label) for label, x in SHAPES.items()]
    print(f"{tables.times(rows)}\n\n{tables.memory(rows)}")
    recording.save(run, options.output)
    recording.exit_if_ours_failed(run)


if __name__ == "__main__":
    main()

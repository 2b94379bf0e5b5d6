"""What the command lines of `generate.py` and `perplexity.py` share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from serving import InputError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ["int8", "fp8", "int4", "mxfp4"]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=MODEL, help="a folder or a name on the hub; default: %(default)s"
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the checkpoint's own, or float32 on a CPU",
    )


@contextlib.contextmanager
def errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")

"""Serves GPT-2 and Llama-family checkpoints with jaxkern. `generate.py` is its command line."""

import contextlib
import os
from collections.abc import Iterator

# Or importing transformers says that no model can run without PyTorch.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


class InputError(Exception):
    """A checkpoint or a prompt that cannot be served. The message is meant for the user."""


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Around a library call that answers a bad file with errors of any type."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{culprit}: {' '.join(str(error).split())}") from None

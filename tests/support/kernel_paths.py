"""Runs one compiled program on Hopper's kernels or on the portable ones."""

import contextlib
import os

import pytest

# Compiler options under which each kernel is launched by itself, and so reads JAXKERN_PORTABLE.
WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


def for_kernels(*cases):
    """Parameters that differ only in which kernel they reach, and so run only on a GPU."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.gpu) for row in rows]


@contextlib.contextmanager
def on_path(path):
    """Wait for the results inside this: a kernel is chosen when it is launched."""
    before = os.environ.get("JAXKERN_PORTABLE", "0")
    os.environ["JAXKERN_PORTABLE"] = "1" if path == "portable" else before
    try:
        yield
    finally:
        os.environ["JAXKERN_PORTABLE"] = before

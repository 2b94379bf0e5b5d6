"""Runs one compiled program on Hopper's kernels or on the portable ones."""

import contextlib
import os

# Compiler options under which each kernel is launched by itself, and so reads JAXKERN_PORTABLE.
WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


@contextlib.contextmanager
def on_path(path):
    """Wait for the results inside this: a kernel is chosen when it is launched."""
    before = os.environ.get("JAXKERN_PORTABLE", "0")
    os.environ["JAXKERN_PORTABLE"] = "1" if path == "portable" else before
    try:
        yield
    finally:
        os.environ["JAXKERN_PORTABLE"] = before

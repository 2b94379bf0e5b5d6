"""Runs one compiled program on Hopper's kernels or on the portable ones."""

import os
from unittest import mock

import pytest

# Compiler options under which each kernel is launched by itself, and so reads JAXKERN_PORTABLE.
WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
# Under these, even a single kernel is launched from a CUDA graph.
IN_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}
_PORTABLE = {"JAXKERN_PORTABLE": "1"}
# The portable kernels with another GPU's shared memory, and so with its tiles.
OTHER_GPUS = {
    "a100": _PORTABLE | {"JAXKERN_SHARED_KB": "163"},
    "rtx": _PORTABLE | {"JAXKERN_SHARED_KB": "99"},
}
_ENVIRONMENTS = {"default": {}, "portable": _PORTABLE} | OTHER_GPUS


def for_kernels(*cases):
    """Parameters that differ only in which kernel they reach, and so run only on a GPU."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.gpu) for row in rows]


def on_path(path):
    """Wait for the results inside this: a kernel is chosen when it is launched."""
    return mock.patch.dict(os.environ, _ENVIRONMENTS[path])

"""Builds and runs C++ that includes CUDA's headers but launches nothing."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CC = Path(__file__).parents[2] / "cc"

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the kernels build only on Linux")


def _command(arguments):
    """The build may have used an nvcc that pip has since deleted, so the `test` extra has CUDA."""
    try:
        toolkit = importlib.metadata.distribution("nvidia-cuda-cccl").locate_file("nvidia/cu13")
    except importlib.metadata.PackageNotFoundError:
        assert shutil.which("nvcc"), 'CUDA\'s headers are missing: pip install ".[test]"'
        return ["nvcc", *arguments]
    headers = [f"-isystem{toolkit}/{folder}" for folder in ("include", "include/cccl")]
    runtime = [f"-L{toolkit}/lib", "-lcudart_static", "-ldl", "-lrt", "-pthread"]
    return [os.environ.get("CXX", "c++"), *headers, *arguments, *runtime]


def run_on_host(sources, folder):
    """What the program prints. It must exit with 0."""
    program = folder / "program"
    subprocess.run(_command(["-std=c++20", f"-I{CC}", "-o", program, *sources]), check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout

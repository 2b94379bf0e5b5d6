"""The kernels' index arithmetic and launch plans, compiled for the CPU from `host/`."""

import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
CC = TESTS.parent / "cc"

pytestmark = [
    pytest.mark.host,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs CUDA's headers, which nvcc finds"),
]


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        (
            "attention",
            [CC / "attention" / name for name in ("workspace.cc", "forward/split_kv.cc")],
        ),
        ("cache", [CC / "kv_cache" / "workspace.cc"]),
        ("rowwise", [CC / "common" / "rows" / "plan.cc"]),
    ],
)
def test_arithmetic_matches_brute_force(name, sources, tmp_path):
    program = tmp_path / name
    flags = ["-std=c++20", "-cudart=none", f"-I{CC}", "-o", program]
    subprocess.run(["nvcc", *flags, TESTS / "host" / f"{name}.cc", *sources], check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

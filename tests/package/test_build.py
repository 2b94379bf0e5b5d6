"""The build refuses kernels that ptxas compiles into slow code."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[2] / "cmake" / "kernels" / "refuse_slow_code.sh"

SPILLS = """
__global__ void __launch_bounds__(1024, 2) reverse(volatile float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""

SETMAXNREG_WITHOUT_BOUNDS = """
__global__ void grow(float* x) {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
  x[0] = 1;
}
"""

TOUCHES_ACCUMULATOR_IN_FLIGHT = """
__global__ void multiply(float* x, unsigned long long tile) {
  float a = x[0], b = x[1], c = x[2], d = x[3];
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile));
    a *= x[4];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  x[0] = a + b + c + d;
}
"""

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")


def compile_kernel(source, folder, spilled_bytes=0, version="13.0.88"):
    (folder / "kernel.cu").write_text(source)
    nvcc = ["nvcc", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", "kernel.cu"]
    command = ["sh", LAUNCHER, version, str(spilled_bytes), *nvcc]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_sound_kernel_compiles(tmp_path):
    assert compile_kernel("__global__ void set(float* x) { *x = 1; }", tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("source", "report"),
    [
        (SPILLS, "Registers are spilled"),
        (SETMAXNREG_WITHOUT_BOUNDS, "'setmaxnreg' ignored"),
        (TOUCHES_ACCUMULATOR_IN_FLIGHT, "instructions are serialized"),
        ("__global__ void broken() { missing(); }", "undefined"),
    ],
    ids=["spill", "setmaxnreg", "wgmma", "error"],
)
def test_a_slow_or_broken_kernel_fails(tmp_path, source, report):
    result = compile_kernel(source, tmp_path)
    assert result.returncode != 0
    assert report in result.stderr


@pytest.mark.parametrize("version", ["12.8.93", "13.5.79"])
def test_another_nvcc_fails_only_a_broken_kernel(tmp_path, version):
    slow = compile_kernel(SPILLS + TOUCHES_ACCUMULATOR_IN_FLIGHT, tmp_path, version=version)
    assert slow.returncode == 0
    assert "Registers are spilled" in slow.stderr
    assert compile_kernel("missing();", tmp_path, version=version).returncode != 0


def test_spills_pass_up_to_the_allowance(tmp_path):
    report = compile_kernel(SPILLS, tmp_path).stderr
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    assert compile_kernel(SPILLS, tmp_path, spilled).returncode == 0
    assert compile_kernel(SPILLS, tmp_path, spilled - 1).returncode != 0

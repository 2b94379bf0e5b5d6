"""A first launch must not wait for running kernels: one of them may be waiting for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_SCRIPT = """
import functools
import sys

import jax
import jax.numpy as jnp

import jaxkern as jk
from spinner import Spinner

if sys.argv[1] == "initialize":
    # As for a program that was exported, whose lowering this process never sees.
    jk._extension.kernels.load_kernels = lambda device: None

heads, rows = jnp.ones((2, 256, 4, 64), jnp.bfloat16), jnp.ones((512, 1024), jnp.bfloat16)
weight, lengths = jnp.ones(1024, jnp.bfloat16), jnp.full(2, 200)
long_heads = jnp.ones((1, 2048, 16, 64), jnp.bfloat16)
bias = jnp.ones((1, 16, 2048, 2048), jnp.bfloat16)
causal = functools.partial(jk.dot_product_attention, is_causal=True)
reproducible = functools.partial(causal, reproducible=True)
calls = [
    (lambda x: jk.softmax(x), rows),
    (lambda x: jk.dot_product_attention(x, x, x), heads),
    (lambda x: jax.vjp(jk.dot_product_attention, x, x, x)[1](x), heads),
    (lambda x, w: jk.layer_norm(x, w, w), rows, weight),
    (lambda x, w: jk.bias_activation(x, w, activation="relu"), rows, weight),
    (lambda q, x, n: jk.decode_attention(q, x, x, n), heads[:, :1], heads, lengths),
    # These have more tiles than multiprocessors, and some blocks start after the last is taken.
    (lambda x: jax.vjp(causal, x, x, x)[1](x), long_heads),
    (lambda x, b: jax.vjp(reproducible, x, x, x, b)[1](x), long_heads, bias),
]
with jk.default_implementation("cuda"):
    programs = [(jax.jit(f).lower(*xs).compile(), xs) for f, *xs in calls]
if sys.argv[1] == "initialize":
    program, arguments = programs.pop(0)
    jax.block_until_ready(program(*arguments))
jax.block_until_ready(calls)

with Spinner().spinning(seconds=20) as still_spins:
    for index, (program, arguments) in enumerate(programs):
        jax.block_until_ready(program(*arguments))
        assert still_spins(), f"program {index} waited"
"""


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["lowering", "initialize"])
def test_first_launch_ends_while_another_kernel_waits(stage):
    path = [str(Path(__file__).parents[2] / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "CUDA_MODULE_LOADING": "LAZY",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }
    command = [sys.executable, "-P", "-c", _SCRIPT, stage]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr

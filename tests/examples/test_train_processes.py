"""examples/train.py as two real processes on this machine, on CPU devices."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import train
from training import cluster

pytestmark = pytest.mark.host

TINY = train.Config(
    layers=1, heads=2, head_size=16, context=16, batch=4, steps=6, learning_rate=2e-2
)
SCRIPT = f"""
import sys
sys.path.insert(0, {os.path.dirname(train.__file__)!r})
import train
from train import Config
train.PRESETS["small"], train.SAMPLE_BYTES = {TINY!r}, 8
train.main()
"""


def free_loopback_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_processes(folder, *arguments_of_each, devices=2):
    """Each process's exit status and output. Each runs in a folder named by its number."""
    address = free_loopback_address()
    # A proxy would take the connection elsewhere, and by default JAX listens on every interface.
    environment = {name: x for name, x in os.environ.items() if "_proxy" not in name.lower()} | {
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "PYTHONUTF8": "1",
    }
    joining = ["--coordinator", address, "--processes", str(len(arguments_of_each))]
    processes, logs = [], []
    with contextlib.ExitStack() as cleanup:
        for index, arguments in enumerate(arguments_of_each):
            (home := folder / str(index)).mkdir()
            logs.append(home / "log")
            process = subprocess.Popen(
                [sys.executable, "-c", SCRIPT, *joining, "--process-id", str(index), *arguments],
                cwd=home,
                env=environment,
                stdout=cleanup.enter_context(logs[-1].open("wb")),
                stderr=subprocess.STDOUT,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            processes.append(process)
        statuses = [process.wait(timeout=300) for process in processes]
    return statuses, [log.read_text(encoding="utf-8") for log in logs]


@pytest.mark.parametrize(("devices", "experts"), [(2, 0), (1, 3)])
def test_two_processes_have_the_losses_of_one(tmp_path, devices, experts):
    """A last bit can change a token's experts, so their sums have two terms, and hence no order."""
    arguments = ["--losses", "losses.json", *(["--experts", str(experts)] if experts else [])]
    statuses, outputs = run_processes(tmp_path, arguments, arguments, devices=devices)
    assert statuses == [0, 0], "\n".join(outputs)
    assert all(f"{2 * devices} x cpu, {devices} here" in output for output in outputs)
    assert [" Sample " in output for output in outputs] == [True, False]
    assert [file.name for file in (tmp_path / "1").iterdir()] == ["log"]

    mesh = Mesh(jax.devices("cpu")[: 2 * devices], (cluster.DATA,))
    config = dataclasses.replace(TINY, experts=experts)
    _, expected = train.train(train.read_text(None, TINY.context), config, "jaxkern", 0, mesh)
    losses = json.loads((tmp_path / "0" / "losses.json").read_text())["jaxkern"]
    assert expected[-1] < expected[0] - 1
    # Only the order of the sums over devices differs, but that can flip a weight's rounding.
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_processes_that_disagree_all_say_on_what(tmp_path):
    (tmp_path / "other.txt").write_text("another text " * 10)
    other = ["../other.txt", "--experts", "2", "--top-k", "1", "--seed", "1"]
    statuses, outputs = run_processes(tmp_path, [], other)
    assert statuses == [1, 1]
    for output in outputs:
        assert "must have the same text and --experts and --top-k and --seed" in output

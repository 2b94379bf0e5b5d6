"""Joins the processes of a run, and places arrays on all their devices."""

import argparse
import sys
import zlib
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA = "data"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several machines", "Give all three to every process.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=int, help="how many there are")
    group.add_argument("--process-id", type=int, help="this one's number, from 0")


def check_arguments(options: argparse.Namespace) -> None:
    flags = {
        "--coordinator": options.coordinator,
        "--processes": options.processes,
        "--process-id": options.process_id,
    }
    given = [flag for flag, value in flags.items() if value is not None]
    if not given:
        return
    if missing := [flag for flag in flags if flag not in given]:
        sys.exit(f"error: {given[0]} must come with {' and '.join(missing)}")
    host, _, port = options.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        sys.exit(f"error: --coordinator must be HOST:PORT, got {options.coordinator!r}")
    if options.processes < 1:
        sys.exit(f"error: --processes must be at least 1, got {options.processes}")
    if not 0 <= options.process_id < options.processes:
        sys.exit(
            f"error: --process-id must be from 0 to {options.processes - 1}, "
            f"got {options.process_id}"
        )


def join(options: argparse.Namespace) -> Mesh:
    """Returns every device of the run along one axis. Must come before any other use of JAX."""
    if options.coordinator:
        print(f"Joining    {options.coordinator} as process {options.process_id}", flush=True)
        # Detection would ask the scheduler, which may leave a process only one of its GPUs.
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
        )
    return Mesh(jax.devices(), (DATA,))


def require_agreement(settings: dict[str, bytes]) -> None:
    """Processes that differ would wait for each other forever, or train on the wrong batches."""
    if jax.process_count() == 1:
        return
    checksums = np.array([zlib.crc32(value) for value in settings.values()], np.uint32)
    columns = multihost_utils.process_allgather(checksums).T
    if differing := [name for name, x in zip(settings, columns, strict=True) if len(set(x)) > 1]:
        jax.distributed.shutdown()  # Left to the exit, it keeps process 0 waiting for minutes.
        sys.exit(f"error: every process must have the same {' and '.join(differing)}")


def replicate(module: Any, mesh: Mesh) -> None:
    """Copies the state, which each process has made alike, to every device."""
    everywhere = NamedSharding(mesh, PartitionSpec())

    def copied(array: jax.Array) -> jax.Array:
        return jax.make_array_from_process_local_data(everywhere, np.asarray(array))

    nnx.update(module, jax.tree.map(copied, nnx.state(module)))


def keep_one_copy(module: Any) -> None:
    """Undoes `replicate`, so that this process can use the module without the others."""
    nnx.update(module, jax.tree.map(lambda array: array.addressable_data(0), nnx.state(module)))


def split_batch(windows: np.ndarray, starts: np.ndarray, mesh: Mesh) -> jax.Array:
    """`windows[starts]`, of which each process reads only the rows of its own devices."""

    def rows(index: Any) -> np.ndarray:
        return windows[starts[index[0]]]

    shape = len(starts), windows.shape[1]
    return jax.make_array_from_callback(shape, NamedSharding(mesh, PartitionSpec(DATA)), rows)

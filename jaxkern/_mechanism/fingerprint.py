"""Tells calls apart in the key of JAX's persistent compilation cache.

A program holds only the address of a `custom_partitioning` function, not its body, and the setting
that makes the cache hit drops that address. Calls with equal shapes would then share one entry.
"""

import functools
import hashlib
from pathlib import Path

from jaxkern._mechanism.declaration import Call


@functools.cache
def _package_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".so") and path.is_file():
            digest.update(path.read_bytes())
    return digest.digest()


def of(call: Call, runner: str) -> str:
    """A digest, equal in every process, of all but the shapes that decides a shard's program."""
    operation = call.operation
    parts = (runner, operation.name, operation.axes, call.direction.name, call, call.results)
    return hashlib.sha256(_package_digest() + repr(parts).encode()).hexdigest()[:32]

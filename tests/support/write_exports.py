"""Writes the artifacts that `exports/` lacks. One that is stored is never replaced.

Needs the compiled extension, for the workspaces' sizes, and the oldest supported jax, whose
artifacts every later one loads. Needs no GPU.
"""

import sys

import jax

from jaxkern._jax_version import OLDEST
from registry import EXPORTS
from registry.export_case import FOLDER


def main():
    if jax.__version__ != OLDEST:
        sys.exit(f"This needs jax {OLDEST}, but found {jax.__version__}.")
    # Or the artifacts would hold this machine's paths.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    FOLDER.mkdir(exist_ok=True)
    for name, case in EXPORTS.items():
        path = FOLDER / f"{name}.bin"
        if not path.exists():
            path.write_bytes(case.export().serialize())
            print(f"Wrote {path.name}")


if __name__ == "__main__":
    main()

"""`python -m jaxkern`: what is installed, and whether the kernels will run here."""

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence

import jax

import jaxkern
from jaxkern import _extension, _plugins
from jaxkern._check.cases import cases
from jaxkern._check.table import check


def report() -> str:
    kernels, gpus = _extension.kernels, _extension.local_gpus()
    driver, built = "unknown", "none"
    if kernels is not None:
        version = kernels.driver_version()
        driver = f"CUDA {_extension.format_cuda_version(version)}" if version else "none"
        toolkit = _extension.format_cuda_version(kernels.cuda_version)
        built = f"{kernels.architectures}, with CUDA {toolkit}"
    plugins = [f"jax-cuda{major}-plugin {x}" for major, x in _plugins.installed().items()]
    gpu_names = [f"{x.device_kind} (compute capability {x.compute_capability})" for x in gpus]
    facts = {
        "jaxkern": f"{jaxkern.__version__} at {jaxkern.__path__[0]}",
        "Python": platform.python_version(),
        "jax": f"{jax.__version__}, jaxlib {importlib.metadata.version('jaxlib')}",
        "CUDA plugin": ", ".join(plugins) or "none",
        "Driver": driver,
        "GPU": ", ".join(gpu_names) or "none",
        "Kernels built": built,
    }
    if os.environ.get("JAXKERN_PORTABLE") == "1":
        facts["Forced"] = "the portable kernels, by JAXKERN_PORTABLE=1"
    lines = [f"{name + ':':<15}{value}" for name, value in facts.items()]
    return "\n".join([*lines, "", *_verdict()])


def _verdict() -> list[str]:
    if causes := _extension.local_obstacles():
        heading = "The kernels will not run here, so calls use the plain-JAX reference:"
        return [heading, *(f"- {cause}." for cause in causes)]
    return ["The kernels will run here."]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -P -m jaxkern", description="Says what is installed, and whether the kernels run."
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare the kernels with the reference, and time them beside XLA and cuDNN",
    )
    options = parser.parse_args(argv)
    print(report(), flush=True)
    if not options.check:
        return
    if _extension.local_obstacles():
        sys.exit("error: --check needs the kernels, which cannot run here for the causes above.")
    print()
    if not check(cases()):
        sys.exit(1)


if __name__ == "__main__":
    main()

"""`python -m jaxkern`: what is installed, and whether the kernels will run here."""

import importlib.metadata
import platform
import shutil
from collections.abc import Sequence
from typing import Any

import jax

import jaxkern
from jaxkern import _extension


def _cuda_plugins() -> list[str]:
    plugins = []
    for name in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
        try:
            plugins.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return plugins


def _why_no_gpu(driver: int, plugins: list[str]) -> str:
    # Without the extension, nvidia-smi is the only sign of a driver.
    if not driver and shutil.which("nvidia-smi") is None:
        return "no NVIDIA driver was found. Use a machine with an NVIDIA GPU and its driver"
    extra = "cuda12" if 0 < driver < 13000 else "cuda13"
    if not plugins:
        return f'JAX has no CUDA plugin. Install it with: pip install "jax[{extra}]"'
    return (
        "JAX's CUDA plugin found no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS, "
        f'and that the plugin suits the driver: pip install "jax[{extra}]"'
    )


def report() -> str:
    kernels, gpus, plugins = _extension.kernels, _extension.local_gpus(), _cuda_plugins()
    driver, built = 0, "none"
    if kernels is not None:
        driver = kernels.driver_version()
        toolkit = _extension.format_cuda_version(kernels.cuda_version)
        built = f"{kernels.architectures}, with CUDA {toolkit}"
    no_driver = "unknown" if kernels is None else "none"
    gpu_names = [f"{x.device_kind} (compute capability {x.compute_capability})" for x in gpus]
    facts = {
        "jaxkern": f"{jaxkern.__version__} at {jaxkern.__path__[0]}",
        "Python": platform.python_version(),
        "jax": f"{jax.__version__}, jaxlib {importlib.metadata.version('jaxlib')}",
        "CUDA plugin": ", ".join(plugins) or "none",
        "Driver": f"CUDA {_extension.format_cuda_version(driver)}" if driver else no_driver,
        "GPU": ", ".join(gpu_names) or "none",
        "Kernels built": built,
    }
    lines = [f"{name + ':':<15}{value}" for name, value in facts.items()]

    return "\n".join([*lines, "", *_verdict(gpus, None if gpus else _why_no_gpu(driver, plugins))])


def _verdict(gpus: Sequence[Any], no_gpu: str | None) -> list[str]:
    if causes := [x for x in (_extension.obstacle(gpus), no_gpu) if x]:
        heading = "The kernels will not run here, so calls use the plain-JAX reference:"
        return [heading, *(f"- {cause}." for cause in causes)]
    return ["The kernels will run here."]


if __name__ == "__main__":
    print(report())

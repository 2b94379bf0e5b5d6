"""Loads the compiled kernels, registers them with XLA, and says whether they can run here."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax

_MODULE = "jaxkern._kernels"
_OLDEST_CAPABILITY = 8.0


def _load() -> tuple[Any, str | None]:
    """The extension, or why there is none."""
    try:
        module = importlib.import_module(_MODULE)
    except ModuleNotFoundError:
        return None, (
            "this copy of jaxkern has no CUDA kernels: it was built with JAXKERN_CUDA=OFF, or a "
            "source folder shadows the installed package. Reinstall it with JAXKERN_CUDA=ON, or "
            "run from outside the checkout"
        )
    except ImportError as error:
        return None, f"jaxkern's CUDA kernels failed to load ({error}). Reinstall jaxkern"
    # JAX holds these until its CUDA plugin loads, so no back end starts here.
    for name, handler in module.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    return module, None


kernels, load_failure = _load()


def local_gpus() -> Sequence[Any]:
    """This process's NVIDIA GPUs. Starts JAX's back ends."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return ()


def format_cuda_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def obstacle(gpus: Sequence[Any]) -> str | None:
    """Why the kernels cannot run on these GPUs, with the fix, or None.

    With no GPU given, the program is bound for another machine, which is taken to be fit.
    """
    if kernels is None:
        return load_failure
    for gpu in gpus:
        if float(gpu.compute_capability) < _OLDEST_CAPABILITY:
            return (
                f"the kernels need compute capability {_OLDEST_CAPABILITY} or later, but "
                f"{gpu.device_kind} has {gpu.compute_capability}. Use an Ampere GPU such as the "
                "A100, or a later one"
            )
    # A driver runs code from any toolkit of its own major version.
    if gpus and kernels.driver_version() // 1000 < kernels.cuda_version // 1000:
        return (
            f"the kernels were built with CUDA {format_cuda_version(kernels.cuda_version)}, but "
            f"the driver supports only CUDA {format_cuda_version(kernels.driver_version())}. "
            "Update the driver, or rebuild jaxkern with an older nvcc on PATH"
        )
    return None

"""Loads the compiled kernels, registers them with XLA, and says whether they can run here."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax

from jaxkern import _jax_internals, _plugins

_MODULE = "jaxkern._kernels"
_OLDEST_CAPABILITY = 8.0
# The others, from 8.7 (Jetson Orin) to Blackwell, run what the driver compiles from PTX.
_COMPILED_CAPABILITIES = ("8.0", "8.6", "8.9", "9.0")
_OLDEST_TOOLKIT = 12080
# Older drivers cannot unpack the compressed kernels.
_OLDEST_DRIVER = 12040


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
        return None, (
            f"jaxkern's CUDA kernels failed to load ({error}). Rebuild jaxkern on this machine, "
            "with a C++ compiler from the same system or conda environment as this Python"
        )
    # A plugin older than the handlers' headers may fail to start at all once it has them.
    if cause := _plugins.why_outdated():
        return None, cause
    return module, None


kernels, load_failure = _load()
_handlers = {} if kernels is None else kernels.handlers()


@functools.cache
def _register() -> str | None:
    """Hands the handlers to JAX's CUDA plugin, and says why if it refuses them."""
    try:
        for name, handler in _handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    except (RuntimeError, SystemError):  # The second where the plugin cannot translate its error.
        return _plugins.why_refused()
    return None


# Any earlier, JAX would hold the handlers for the plugin to register while it starts, and a refusal
# there would keep it from registering its own.
_jax_internals.after_plugins_load(_register)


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

    With no GPU given, or none of this process's, the program is bound for another machine, whose
    driver is taken to be fit.
    """
    if kernels is None:
        return load_failure
    local = local_gpus()  # This loads the plugins.
    if refusal := _register():
        return refusal
    for gpu in gpus:
        if float(gpu.compute_capability) < _OLDEST_CAPABILITY:
            return (
                f"the kernels need compute capability {_OLDEST_CAPABILITY} or later, but "
                f"{gpu.device_kind} has {gpu.compute_capability}. Use an Ampere GPU such as the "
                "A100, or a later one"
            )
    return _old_driver(gpus) if any(gpu in local for gpu in gpus) else None


def load_kernels(gpus: Sequence[Any]) -> None:
    """Loading waits for all running kernels, so it is best done before a program starts any."""
    for gpu in local_gpus():
        if gpu in gpus:
            kernels.load_kernels(gpu.local_hardware_id)


def local_obstacles() -> list[str]:
    """All that keeps the kernels from running on this machine, each with its fix."""
    if gpus := local_gpus():
        causes = [obstacle(gpus)]
    elif kernels is None:
        causes = [load_failure, _plugins.why_no_gpu(0)]
    else:
        driver = kernels.driver_version()
        causes = [_register(), _plugins.why_no_gpu(driver), _old_driver(gpus) if driver else None]
    return [cause for cause in causes if cause]


def _old_driver(gpus: Sequence[Any]) -> str | None:
    driver, toolkit = kernels.driver_version(), kernels.cuda_version
    # A driver runs machine code from any toolkit of its own major version, but compiles no PTX
    # from a toolkit newer than itself.
    needs_ptx = any(gpu.compute_capability not in _COMPILED_CAPABILITIES for gpu in gpus)
    needed = toolkit if needs_ptx else max(toolkit // 1000 * 1000, _OLDEST_DRIVER)
    if driver >= needed:
        return None
    can_rebuild = driver >= (_OLDEST_TOOLKIT if needs_ptx else _OLDEST_DRIVER)
    return (
        f"these kernels need a driver for CUDA {format_cuda_version(needed)} or later, but the "
        f"driver supports only CUDA {format_cuda_version(driver)}. Update the driver"
    ) + (
        f", or rebuild jaxkern with nvcc {format_cuda_version(_OLDEST_TOOLKIT)} on PATH"
        if can_rebuild
        else ""
    )

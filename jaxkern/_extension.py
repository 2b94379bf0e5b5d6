"""Loads the compiled kernels, registers them with XLA, and says whether they can run here."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

_MODULE = "jaxkern._kernels"


class Generation(NamedTuple):
    """The GPUs that an operation's kernels run on."""

    capability: float
    or_later: bool
    example: str

    def includes(self, gpu: Any) -> bool:
        capability = float(gpu.compute_capability)
        return capability >= self.capability if self.or_later else capability == self.capability


HOPPER = Generation(9.0, False, "a Hopper GPU such as the H100")
AMPERE_OR_LATER = Generation(8.0, True, "an Ampere GPU such as the A100, or a later one")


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


def obstacle(gpus: Sequence[Any], generation: Generation) -> str | None:
    """Why kernels for that generation cannot run on these GPUs, with the fix, or None.

    With no GPU given, the program is bound for another machine, which is taken to be fit.
    """
    if kernels is None:
        return load_failure
    for gpu in gpus:
        if not generation.includes(gpu):
            needed = f"{generation.capability}{' or later' if generation.or_later else ''}"
            return (
                f"the kernels need compute capability {needed}, but {gpu.device_kind} has "
                f"{gpu.compute_capability}. Use {generation.example}"
            )
    # A driver runs code from any toolkit of its own major version.
    if gpus and kernels.driver_version() // 1000 < kernels.cuda_version // 1000:
        return (
            f"the kernels were built with CUDA {format_cuda_version(kernels.cuda_version)}, but "
            f"the driver supports only CUDA {format_cuda_version(kernels.driver_version())}. "
            "Update the driver, or rebuild jaxkern with an older nvcc on PATH"
        )
    return None

"""JAX's CUDA plugins: which are installed, and why they take no kernels or give JAX no GPU."""

import importlib.metadata
import shutil

from jaxkern._jax_version import NEWEST_TESTED, OLDEST, release

_CUDA_MAJORS = (12, 13)


def installed() -> dict[int, str]:
    """Each plugin's version, by the major version of CUDA that it is for."""
    plugins = {}
    for major in _CUDA_MAJORS:
        try:
            plugins[major] = importlib.metadata.version(f"jax-cuda{major}-plugin")
        except importlib.metadata.PackageNotFoundError:
            continue
    return plugins


def why_outdated() -> str | None:
    """pip leaves an old plugin in place when it upgrades jax for another package."""
    for major, version in installed().items():
        if release(version) < release(OLDEST):
            return (
                f"the kernels need JAX's CUDA plugin {OLDEST} or later, but jax-cuda{major}-plugin "
                f'is {version}. Upgrade it with: pip install "jax[cuda{major}]"'
            )
    return None


def why_refused() -> str:
    """XLA promises to support a version of its foreign function interface for only 12 months."""
    major = max(installed(), default=_CUDA_MAJORS[-1])
    return (
        "JAX's CUDA plugin refused the kernels: it does not support the version of XLA's FFI that "
        "they were built for. Upgrade jaxkern, or go back to a jax that it was tested with: "
        f'pip install "jax[cuda{major}]<={NEWEST_TESTED}"'
    )


def why_no_gpu(driver: int) -> str:
    """The cause and the fix. `driver` is 13000 for CUDA 13.0, and 0 if none is known."""
    # Without the extension, nvidia-smi is the only sign of a driver.
    if not driver and shutil.which("nvidia-smi") is None:
        return "no NVIDIA driver was found. Use a machine with an NVIDIA GPU and its driver"
    fitting = [major for major in _CUDA_MAJORS if not driver or major <= driver // 1000]
    if not fitting:
        return f"the driver supports only CUDA {driver // 1000}, too old for JAX. Update the driver"
    install = f'pip install "jax[cuda{fitting[-1]}]"'
    if not (plugins := installed()):
        return f"JAX has no CUDA plugin. Install it with: {install}"
    if (major := min(plugins)) not in fitting:
        return (
            f"JAX's plugin is for CUDA {major}, but the driver supports only CUDA "
            f"{driver // 1000}. Update the driver, or change the plugin with: "
            f"pip uninstall jax-cuda{major}-plugin jax-cuda{major}-pjrt && {install}"
        )
    return (
        "JAX's CUDA plugin found no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS"
    )

"""scikit-build-core's backend, which also asks for nvcc where the machine has none."""

import os
import shutil
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_NVCC = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"


def _with_nvcc(requirements: list[str]) -> list[str]:
    # pyproject.toml asks for nanobind exactly when it builds the extension.
    builds_kernels = any(name.startswith("nanobind") for name in requirements)
    has_nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc")
    return [*requirements, _NVCC] if builds_kernels and not has_nvcc else requirements


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _with_nvcc(build.get_requires_for_build_wheel(config_settings))


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _with_nvcc(build.get_requires_for_build_editable(config_settings))

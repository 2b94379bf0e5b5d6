"""Fused CUDA kernels for transformers, as JAX functions."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxkern._mechanism.dispatch import FallbackWarning
from jaxkern._mechanism.primitive import export_checks
from jaxkern._ops.attention import dot_product_attention

if TYPE_CHECKING:
    from jaxkern import linen as linen
    from jaxkern import nnx as nnx

__version__ = "0.1.0"

__all__ = ["FallbackWarning", "dot_product_attention", "export_checks"]


def __getattr__(name: str) -> ModuleType:
    # Flax is optional and slow to import, so its two modules load on first use.
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jaxkern.{name}")
    raise AttributeError(f"module 'jaxkern' has no attribute {name!r}")

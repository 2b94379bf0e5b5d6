"""Fused CUDA kernels for transformers, as JAX functions."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxkern import _jax_version, inference, interleaved  # noqa: F401  (the first checks jax)
from jaxkern._mechanism.default import default_implementation
from jaxkern._mechanism.dispatch import FallbackWarning
from jaxkern._mechanism.primitive import export_checks
from jaxkern._ops.attention.attention import dot_product_attention
from jaxkern._ops.attention.attention_checkpoint import ATTENTION_CHECKPOINT_NAMES, save_attention
from jaxkern._ops.attention.merge import merge_attention
from jaxkern._ops.attention.ring_attention import ring_attention
from jaxkern._ops.gemm.quantized_matmul import quantized_matmul
from jaxkern._ops.kv_cache.append_kv import append_kv
from jaxkern._ops.kv_cache.decode_attention import decode_attention
from jaxkern._ops.loss.cross_entropy import cross_entropy
from jaxkern._ops.loss.linear_cross_entropy import linear_cross_entropy
from jaxkern._ops.pointwise.activation import bias_activation, gated_activation
from jaxkern._ops.pointwise.rope import rope
from jaxkern._ops.pointwise.rope_qkv import rope_qkv
from jaxkern._ops.quantization.quantization import QuantizedWeight, dequantize, quantize
from jaxkern._ops.rowwise.attention_softmax import attention_softmax
from jaxkern._ops.rowwise.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxkern._ops.rowwise.softmax import log_softmax, softmax

if TYPE_CHECKING:
    from jaxkern import linen as linen
    from jaxkern import nnx as nnx

__version__ = "0.1.0"

__all__ = [
    "ATTENTION_CHECKPOINT_NAMES",
    "FallbackWarning",
    "QuantizedWeight",
    "add_layer_norm",
    "add_rms_norm",
    "append_kv",
    "attention_softmax",
    "bias_activation",
    "cross_entropy",
    "decode_attention",
    "default_implementation",
    "dequantize",
    "dot_product_attention",
    "export_checks",
    "gated_activation",
    "inference",
    "interleaved",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "merge_attention",
    "quantize",
    "quantized_matmul",
    "ring_attention",
    "rms_norm",
    "rope",
    "rope_qkv",
    "save_attention",
    "softmax",
]


def __getattr__(name: str) -> ModuleType:
    # Flax is optional and slow to import, so its two modules load on first use.
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jaxkern.{name}")
    raise AttributeError(f"module 'jaxkern' has no attribute {name!r}")

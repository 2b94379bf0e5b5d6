"""Fused CUDA kernels for transformers, as JAX functions."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxkern import _jax_version, inference, interleaved  # noqa: F401  (the first checks jax)
from jaxkern._mechanism.default import default_implementation
from jaxkern._mechanism.dispatch import FallbackWarning
from jaxkern._mechanism.primitive import export_checks
from jaxkern._ops.attention import (
    ATTENTION_CHECKPOINT_NAMES,
    BlockMask,
    block_mask,
    dot_product_attention,
    merge_attention,
    ring_attention,
    save_attention,
    zigzag_order,
)
from jaxkern._ops.gemm import fp8_dot_general, linear, mlp, quantized_matmul, ragged_dot
from jaxkern._ops.kv_cache import append_kv, decode_attention
from jaxkern._ops.loss import cross_entropy, linear_cross_entropy, linear_log_probs
from jaxkern._ops.moe import moe_mlp
from jaxkern._ops.pointwise import bias_activation, gated_activation, rope, rope_qkv
from jaxkern._ops.quantization import QuantizedWeight, dequantize, quantize
from jaxkern._ops.rowwise import (
    add_layer_norm,
    add_rms_norm,
    attention_softmax,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from jaxkern._ops.sampling import sample

if TYPE_CHECKING:
    from jaxkern import linen as linen
    from jaxkern import nnx as nnx

__version__ = "0.1.0"

__all__ = [
    "ATTENTION_CHECKPOINT_NAMES",
    "BlockMask",
    "FallbackWarning",
    "QuantizedWeight",
    "add_layer_norm",
    "add_rms_norm",
    "append_kv",
    "attention_softmax",
    "bias_activation",
    "block_mask",
    "cross_entropy",
    "decode_attention",
    "default_implementation",
    "dequantize",
    "dot_product_attention",
    "export_checks",
    "fp8_dot_general",
    "gated_activation",
    "inference",
    "interleaved",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_softmax",
    "merge_attention",
    "mlp",
    "moe_mlp",
    "quantize",
    "quantized_matmul",
    "ragged_dot",
    "ring_attention",
    "rms_norm",
    "rope",
    "rope_qkv",
    "sample",
    "save_attention",
    "softmax",
    "zigzag_order",
]


def __getattr__(name: str) -> ModuleType:
    # Flax is optional and slow to import, so its two modules load on first use.
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jaxkern.{name}")
    raise AttributeError(f"module 'jaxkern' has no attribute {name!r}")

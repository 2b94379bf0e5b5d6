"""The blocks of a transformer's forward pass, after DeepSpeed's inference module."""

from jaxkern._ops.chain import chain
from jaxkern._ops.gemm import linear, mlp, norm_linear
from jaxkern._ops.kv_cache import cached_attention
from jaxkern._ops.pointwise import moe_residual_mix, residual_add_bias

__all__ = [
    "cached_attention",
    "chain",
    "linear",
    "mlp",
    "moe_residual_mix",
    "norm_linear",
    "residual_add_bias",
]

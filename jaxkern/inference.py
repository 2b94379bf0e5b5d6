"""The blocks of a transformer's forward pass, after DeepSpeed's inference module."""

from jaxkern._ops.gemm.linear import linear, mlp, norm_linear
from jaxkern._ops.kv_cache.cached_attention import cached_attention
from jaxkern._ops.pointwise.residual import moe_residual_mix, residual_add_bias

__all__ = [
    "cached_attention",
    "linear",
    "mlp",
    "moe_residual_mix",
    "norm_linear",
    "residual_add_bias",
]

"""Weight-only quantized GEMMs, and the blocks that are built on matmuls."""

from jaxkern._ops.gemm.linear import linear, mlp, norm_linear
from jaxkern._ops.gemm.quantized_matmul import quantized_matmul

__all__ = ["linear", "mlp", "norm_linear", "quantized_matmul"]

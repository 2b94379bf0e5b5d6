"""Dense, grouped and weight-only quantized GEMMs, and the layers that are built on them."""

from jaxkern._ops.gemm.block_scaled import BY_COLUMNS, gemms_for
from jaxkern._ops.gemm.dot_general import fp8_dot_general
from jaxkern._ops.gemm.fp8 import checked_fp8, in_fp8
from jaxkern._ops.gemm.kernels import (
    ALIGNMENT,
    aligned,
    on_hopper,
    rivals_xla,
    uncovered,
    workspace,
)
from jaxkern._ops.gemm.layers import checked_layers, kept_names
from jaxkern._ops.gemm.layers import declare as declare_layers
from jaxkern._ops.gemm.linear import Weight, linear, norm_linear
from jaxkern._ops.gemm.mlp import mlp
from jaxkern._ops.gemm.passes import KERNELS
from jaxkern._ops.gemm.quantized_experts import with_leaves
from jaxkern._ops.gemm.quantized_matmul import quantized_matmul
from jaxkern._ops.gemm.ragged_dot import ragged_dot
from jaxkern._ops.gemm.reference.kernels import SEGMENT, named, parts_of
from jaxkern._ops.gemm.reference.kernels import Options as GemmOptions

__all__ = [
    "ALIGNMENT",
    "BY_COLUMNS",
    "KERNELS",
    "SEGMENT",
    "GemmOptions",
    "Weight",
    "aligned",
    "checked_fp8",
    "checked_layers",
    "declare_layers",
    "fp8_dot_general",
    "gemms_for",
    "in_fp8",
    "kept_names",
    "linear",
    "mlp",
    "named",
    "norm_linear",
    "on_hopper",
    "parts_of",
    "quantized_matmul",
    "ragged_dot",
    "rivals_xla",
    "uncovered",
    "with_leaves",
    "workspace",
]

"""Quantized weights and their stored format."""

from jaxkern._ops.quantization.leaves import leaf_axes
from jaxkern._ops.quantization.quantization import AXES as QUANTIZED_AXES
from jaxkern._ops.quantization.quantization import (
    EQUAL_GROUPS,
    dequantize,
    dequantize_on_device,
    quantize,
    unequal_group_size,
)
from jaxkern._ops.quantization.quantization import attributes as group_attributes
from jaxkern._ops.quantization.quantized_weight import (
    QuantizedWeight,
    checked_leaves,
    leaves_as_operands,
)
from jaxkern._ops.quantization.reference.formats import FORMATS
from jaxkern._ops.quantization.reference.quantization import Options as QuantizationOptions
from jaxkern._ops.quantization.reference.quantization import dequantize as reference_dequantize
from jaxkern._ops.quantization.reference.quantization import with_equal_groups

__all__ = [
    "EQUAL_GROUPS",
    "FORMATS",
    "QUANTIZED_AXES",
    "QuantizationOptions",
    "QuantizedWeight",
    "checked_leaves",
    "dequantize",
    "dequantize_on_device",
    "group_attributes",
    "leaf_axes",
    "leaves_as_operands",
    "quantize",
    "reference_dequantize",
    "unequal_group_size",
    "with_equal_groups",
]

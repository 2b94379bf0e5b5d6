"""Norms and softmaxes."""

from jaxkern._ops.rowwise.attention_softmax import attention_softmax
from jaxkern._ops.rowwise.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxkern._ops.rowwise.reference.norm import Options as NormOptions
from jaxkern._ops.rowwise.reference.norm import forward as reference_norm
from jaxkern._ops.rowwise.softmax import log_softmax, softmax

__all__ = [
    "NormOptions",
    "add_layer_norm",
    "add_rms_norm",
    "attention_softmax",
    "layer_norm",
    "log_softmax",
    "reference_norm",
    "rms_norm",
    "softmax",
]

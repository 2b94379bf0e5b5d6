"""MXNet's operators on packed, time-first projections."""

from jaxkern._ops.interleaved.interleaved_attention import cross_attention, self_attention
from jaxkern._ops.interleaved.interleaved_matmul import (
    encdec_qk,
    encdec_valatt,
    selfatt_qk,
    selfatt_valatt,
)

__all__ = [
    "cross_attention",
    "encdec_qk",
    "encdec_valatt",
    "self_attention",
    "selfatt_qk",
    "selfatt_valatt",
]

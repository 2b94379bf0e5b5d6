"""Attention over interleaved projections, after MXNet's operators.

Time comes first, and the last axis holds each head's projections side by side:

    qkv [..., S, B, H*3*D]     kv [..., S, B, H*2*D]     q [..., T, B, H*D]

Scores and weights are `[..., B*H, T, S]`, with row `b*H + h`. The kernels read these arrays, and
write their gradients, in that layout: no transposed copy is made.
"""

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

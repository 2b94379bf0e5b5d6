"""Activations, rotary position embeddings (RoPE) and residual sums."""

from jaxkern._ops.pointwise.activation import (
    BIAS_ACTIVATION,
    activation_code,
    bias_activation,
    checked_activation,
    gated_activation,
    in_halves,
)
from jaxkern._ops.pointwise.reference.activation import ACTIVATIONS, GATES
from jaxkern._ops.pointwise.reference.activation import Options as ActivationOptions
from jaxkern._ops.pointwise.reference.rope import DEFAULT_BASE as DEFAULT_ROPE_BASE
from jaxkern._ops.pointwise.reference.rope import Options as RopeOptions
from jaxkern._ops.pointwise.reference.rope import forward as reference_rope
from jaxkern._ops.pointwise.reference.rope_qkv import ungrouped
from jaxkern._ops.pointwise.residual import moe_residual_mix, residual_add_bias
from jaxkern._ops.pointwise.rope import checked_rotation, rope
from jaxkern._ops.pointwise.rope_buffers import with_float64
from jaxkern._ops.pointwise.rope_qkv import checked_groups, checked_qk_norm, rope_qkv

__all__ = [
    "ACTIVATIONS",
    "BIAS_ACTIVATION",
    "DEFAULT_ROPE_BASE",
    "GATES",
    "ActivationOptions",
    "RopeOptions",
    "activation_code",
    "bias_activation",
    "checked_activation",
    "checked_groups",
    "checked_qk_norm",
    "checked_rotation",
    "gated_activation",
    "in_halves",
    "moe_residual_mix",
    "reference_rope",
    "residual_add_bias",
    "rope",
    "rope_qkv",
    "ungrouped",
    "with_float64",
]

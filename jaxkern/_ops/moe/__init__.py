"""Mixtures of experts."""

from jaxkern._ops.moe.moe_mlp import moe_mlp

__all__ = ["moe_mlp"]

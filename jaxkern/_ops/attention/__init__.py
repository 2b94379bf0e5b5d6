"""Dense attention, combining partial results by their LSE, and ring attention."""

from jaxkern._ops.attention.attention import ATTENTION, dot_product_attention
from jaxkern._ops.attention.attention_buffers import adapt_time_first
from jaxkern._ops.attention.attention_call import attend
from jaxkern._ops.attention.attention_call import declare as declare_attention
from jaxkern._ops.attention.attention_checkpoint import ATTENTION_CHECKPOINT_NAMES, save_attention
from jaxkern._ops.attention.mask_blocks import BlockMask
from jaxkern._ops.attention.mask_rule import block_mask
from jaxkern._ops.attention.merge import merge_attention
from jaxkern._ops.attention.reference import partials
from jaxkern._ops.attention.reference.attention import Options as AttentionOptions
from jaxkern._ops.attention.reference.attention import backward as reference_backward
from jaxkern._ops.attention.reference.attention import forward as reference_forward
from jaxkern._ops.attention.ring_attention import ring_attention
from jaxkern._ops.attention.zigzag import zigzag_order

__all__ = [
    "ATTENTION",
    "ATTENTION_CHECKPOINT_NAMES",
    "AttentionOptions",
    "BlockMask",
    "adapt_time_first",
    "attend",
    "block_mask",
    "declare_attention",
    "dot_product_attention",
    "merge_attention",
    "partials",
    "reference_backward",
    "reference_forward",
    "ring_attention",
    "save_attention",
    "zigzag_order",
]

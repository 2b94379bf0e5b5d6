"""Cross entropy, of logits or fused with the LM head."""

from jaxkern._ops.loss.cross_entropy import cross_entropy
from jaxkern._ops.loss.linear_cross_entropy import linear_cross_entropy
from jaxkern._ops.loss.linear_log_probs import linear_log_probs

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_log_probs"]

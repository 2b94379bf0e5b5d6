"""Drawing tokens from logits."""

from jaxkern._ops.sampling.sample import sample

__all__ = ["sample"]

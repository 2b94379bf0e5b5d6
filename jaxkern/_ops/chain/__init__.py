"""Running the kernels of a decode step as one custom call, so that they can overlap."""

from jaxkern._ops.chain.chaining import chain

__all__ = ["chain"]

"""One block of a ring's backward pass in plain JAX. The operands are those of `attention`."""

import jax.numpy as jnp

from jaxkern.reference import attention
from jaxkern.reference.rows import Arrays


def backward(operands: Arrays, options: attention.Options) -> Arrays:
    """These keys' part of the gradients, where `out` and `residual` cover more keys than these.

    The kernels weigh a key by `exp(score - residual)`, so they need no change for this. Attention's
    reference normalizes over the keys that it is given, so their share of the whole scales it.
    """
    own = attention.forward(operands, options)["residual"]
    is_empty = jnp.isneginf(own)
    share = jnp.exp(
        jnp.where(is_empty, -jnp.inf, own - jnp.where(is_empty, 0, operands["residual"]))
    )
    cotangents = {
        "out_grad": operands["out_grad"] * share[..., None],
        "residual_grad": jnp.where(is_empty, 0, operands["residual_grad"]) * share,
    }
    return attention.backward(operands | cotangents, options)

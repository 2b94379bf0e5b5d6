"""The sums that end a transformer block, in plain JAX.

    hidden, residual, attention, mlp_output, out [..., W]
    attention_bias, bias [..., W]     residual_weight, mlp_weight [..., W] or [..., 1]

Biases and weights may have size 1 on any leading axis.
"""

import dataclasses

from jaxkern._numerics import Arrays, wide_dtype


@dataclasses.dataclass(frozen=True)
class Options:
    shards: int
    divides_attention: bool


def _widened(operands: Arrays) -> Arrays:
    return {name: x.astype(wide_dtype(*operands.values())) for name, x in operands.items()}


def add_bias(operands: Arrays, options: Options) -> Arrays:
    arrays = _widened(operands)
    whole, divided = arrays["hidden"], arrays["residual"]
    if options.divides_attention:
        divided += arrays.get("attention", 0)
    else:
        whole += arrays.get("attention", 0)
    divided += arrays.get("attention_bias", 0) + arrays.get("bias", 0)
    return {"out": whole + divided / options.shards}


def mix(operands: Arrays, options: None) -> Arrays:
    arrays = _widened(operands)
    out = arrays["residual"] * arrays["residual_weight"]
    return {"out": out + arrays["mlp_output"] * arrays["mlp_weight"]}

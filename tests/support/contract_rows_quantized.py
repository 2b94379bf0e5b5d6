"""The contract rows of the operations on int8 weights, whose derivatives are the references'."""

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from contract_rows import Row

_GROUP_SIZE = 4


def _weight(scales, rows):
    """Values made from the scales are mapped and split along with them."""
    signs = jnp.repeat(scales > 0, _GROUP_SIZE, axis=-2)[..., :rows, :]
    ramp = jnp.arange(rows, dtype=jnp.int8).reshape((1,) * (scales.ndim - 2) + (rows, 1))
    values, scales = jnp.where(signs, ramp - 5, 3 - ramp), (scales / 16).astype(jnp.float32)
    return jk.QuantizedWeight(values, scales, group_size=_GROUP_SIZE, dtype=jnp.float32)


def _quantized_linear(x, scales, bias, *, implementation):
    options = {"activation": "silu", "precision": "highest", "implementation": implementation}
    return (jk.inference.linear(x, _weight(scales, x.shape[-1]), bias, **options),)


def _quantize(weight, *, implementation):
    # Groups of one row keep the shape, so that a `scan` can carry the scales.
    return (64 * jk.quantize(weight, group_size=1, implementation=implementation).scales,)


def _dequantize(scales, *, implementation):
    weight = _weight(scales, _GROUP_SIZE * scales.shape[-2])
    return (jk.dequantize(weight, implementation=implementation)[..., 1::_GROUP_SIZE, :],)


_TOKENS, _COLUMNS = P("data", "model"), P("data", None, "model")

ROWS = [
    Row(
        "quantized_linear",
        _quantized_linear,
        shapes=((2, 4, 10), (3, 10), (10,)),
        dtypes=(jnp.float32,) * 3,
        specs=(_TOKENS, P(), P()),
        result_specs=(_TOKENS,),
        custom_calls=("jaxkern_quantized_matmul",),
    ),
    Row(
        "quantize",
        _quantize,
        shapes=((2, 3, 8),),
        dtypes=(jnp.float32,),
        specs=(_COLUMNS,),
        result_specs=(_COLUMNS,),
        custom_calls=("jaxkern_quantize",),
    ),
    Row(
        "dequantize",
        _dequantize,
        shapes=((2, 3, 8),),
        dtypes=(jnp.float32,),
        specs=(_COLUMNS,),
        result_specs=(_COLUMNS,),
        custom_calls=("jaxkern_dequantize",),
        kernel_shard=(1, 12, 4),
    ),
]

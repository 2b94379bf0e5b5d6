"""The entries of the conversions to and from quantized weights."""

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from quantized_oracle import weight_in
from registry.contract_row import Row
from registry.entry import Entry
from registry.export_case import bf16, f32, forward_only
from registry.kernel_call import BF16, F16, F32, Problem, call, normals
from registry.quantized_weights import (
    GROUP_SIZE,
    in_formats,
    stored_formats,
    stored_weight,
    weight_from_scales,
)

_COLUMNS = P("data", None, "model")


def _quantize(weight, *, implementation):
    # Groups of one row keep the shape, so that a `scan` can carry the scales.
    return (64 * jk.quantize(weight, group_size=1, implementation=implementation).scales,)


def _dequantize(scales, *, implementation):
    weight = weight_from_scales(scales, GROUP_SIZE * scales.shape[-2])
    return (jk.dequantize(weight, implementation=implementation)[..., 1::GROUP_SIZE, :],)


def _values_and_scales(weight, **options):
    quantized = jk.quantize(weight, **options)
    return quantized.values, quantized.scales


def _dequantize_parts(values, scales, *, group_size, **options):
    weight = jk.QuantizedWeight(values, scales, group_size=group_size, dtype=jnp.bfloat16)
    return jk.dequantize(weight, **options)


def _round_trips(weight, **options):
    weights = (jk.quantize(weight, format=x, **options) for x in ("int4", "mxfp4", "fp8"))
    return tuple(jk.dequantize(w, **options) for w in weights)


def _dequantize_formats(*, implementation, **leaves):
    return tuple(jk.dequantize(w, implementation=implementation) for w in in_formats(**leaves))


def quantize(shape, dtype, group_size, format="int8"):
    options = {"group_size": group_size, "format": format}
    return Problem(jk.quantize, normals(dtype, weight=shape), options)


def dequantize(shape, dtype, group_size, kind="int8"):
    def function(weight, **options):
        return jk.dequantize(weight, dtype, **options)

    return Problem(function, {"weight": weight_in(kind, shape, group_size)}, {})


ENTRIES = [
    Entry(
        jk.quantize,
        contract=[
            Row(
                "quantize",
                _quantize,
                shapes=((2, 3, 8),),
                dtypes=(jnp.float32,),
                specs=(_COLUMNS,),
                result_specs=(_COLUMNS,),
                custom_calls=("jaxkern_quantize",),
            )
        ],
        exports={
            "quantize": forward_only(
                _values_and_scales, {"weight": bf16(64, 16)}, {"group_size": 32}
            ),
            "quantize_short_group": forward_only(
                _values_and_scales, {"weight": bf16(40, 16)}, {"group_size": 32}
            ),
            "quantize_formats": forward_only(_round_trips, {"weight": f32(40, 16)}),
        },
        sanitizer=[
            call("quantize_vectors", quantize, (2, 131, 264), BF16, 128),
            call("quantize_odd", quantize, (67, 33), F32, 5),
            call("quantize_int4", quantize, (2, 131, 264), BF16, 48, "int4"),
            call("quantize_mxfp4", quantize, (67, 33), F32, 32, "mxfp4"),
            call("quantize_fp8", quantize, (131, 136), F16, 128, "fp8"),
        ],
    ),
    Entry(
        jk.dequantize,
        contract=[
            Row(
                "dequantize",
                _dequantize,
                shapes=((2, 3, 8),),
                dtypes=(jnp.float32,),
                specs=(_COLUMNS,),
                result_specs=(_COLUMNS,),
                custom_calls=("jaxkern_dequantize",),
                kernel_shard=(1, 12, 4),
            )
        ],
        exports={
            "dequantize": forward_only(
                _dequantize_parts, stored_weight(64, 32), {"group_size": 32}
            ),
            "dequantize_short_group": forward_only(
                _dequantize_parts, stored_weight(40, 32), {"group_size": 32}
            ),
            "dequantize_formats": forward_only(_dequantize_formats, stored_formats(40), {}),
        },
        sanitizer=[
            call("dequantize_vectors", dequantize, (2, 131, 264), F16, 128),
            call("dequantize_odd", dequantize, (67, 33), F32, 5),
            call("dequantize_int4", dequantize, (2, 131, 264), BF16, 48, "int4"),
            call("dequantize_mxfp4", dequantize, (67, 33), F32, 32, "mxfp4"),
        ],
    ),
]

"""The entries of the matmuls with int8 weights, and the blocks built on them."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from quantized_oracle import random_weight
from registry.contract_row import Row
from registry.entry import Entry
from registry.export_case import bf16, f32, forward_only
from registry.int8_weights import stored_weight, weight_from_scales
from registry.kernel_call import BF16, F16, F32, Problem, both_paths, call, normal, normals

_BY_TOKEN = P("data", "model")


def _quantized_linear(x, scales, bias, *, implementation):
    options = {"activation": "silu", "precision": "highest", "implementation": implementation}
    return (jk.inference.linear(x, weight_from_scales(scales, x.shape[-1]), bias, **options),)


def _linear_of_parts(x, values, scales, *, group_size, **options):
    weight = jk.QuantizedWeight(values, scales, group_size=group_size, dtype=jnp.bfloat16)
    return jk.inference.linear(x, weight, **options)


def matmul(M, K, N, group_size, dtype, **options):
    arrays = normals(dtype, x=(M, K), bias=(N,)) | {"weight": random_weight((K, N), group_size)}
    return Problem(jk.inference.linear, arrays, options)


def mapped_matmul(entries, M, K, N):
    def function(x, weight, **options):
        return jax.vmap(functools.partial(jk.quantized_matmul, **options))(x, weight)

    arrays = {"x": normal((entries, M, K), BF16), "weight": random_weight((entries, K, N))}
    return Problem(function, arrays, {})


ENTRIES = [
    Entry(
        jk.inference.linear,
        contract=[
            Row(
                "quantized_linear",
                _quantized_linear,
                shapes=((2, 4, 10), (3, 10), (10,)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_TOKEN, P(), P()),
                result_specs=(_BY_TOKEN,),
                custom_calls=("jaxkern_quantized_matmul",),
            )
        ],
        exports={
            "quantized_matmul": forward_only(
                _linear_of_parts, stored_weight(64, 32) | {"x": bf16(3, 64)}, {"group_size": 32}
            ),
            "quantized_matmul_options": forward_only(
                _linear_of_parts,
                stored_weight(40, 32) | {"x": bf16(3, 40), "bias": f32(16)},
                {"group_size": 32, "activation": "silu"},
            ),
        },
        sanitizer=[
            both_paths("int8_1_token", matmul, 1, 1088, 272, 128, BF16),
            both_paths("int8_16_tokens", matmul, 16, 521, 131, 48, F16, activation="gelu"),
            both_paths("int8_31_tokens", matmul, 31, 300, 144, 32, F32),
            both_paths("int8_64_tokens", matmul, 64, 1088, 144, 64, BF16, activation="silu"),
            both_paths("int8_67_tokens_unsplit", matmul, 67, 128, 77, 128, F16),
            call("int8_small_groups", matmul, 3, 67, 5, 1, F32),
        ],
    ),
    Entry(jk.quantized_matmul, built_from=(jk.inference.linear,)),
    Entry(jk.inference.norm_linear, built_from=(jk.layer_norm, jk.rms_norm, jk.inference.linear)),
    Entry(
        jk.inference.mlp,
        built_from=(
            jk.inference.norm_linear,
            jk.inference.linear,
            jk.bias_activation,
            jk.gated_activation,
        ),
    ),
]

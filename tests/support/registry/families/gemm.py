"""The entries of the dense, grouped and int8 GEMMs, and the blocks built on them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import gemm_trial
import jaxkern as jk
from jaxkern._ops.gemm import fused
from quantized_oracle import random_weight, weight_in
from registry.contract_row import Row
from registry.entry import Entry
from registry.export_case import Export, bf16, f32, forward_only, ints
from registry.kernel_call import (
    BF16,
    F16,
    F32,
    Problem,
    both_paths,
    call,
    fp8_by_tma,
    normal,
    normals,
    trained,
)
from registry.quantized_weights import in_formats, stored_formats, stored_weight, weight_from_scales

_BY_TOKEN = P("data", "model")
_SWIGLU = {"activation": "silu", "gated": True}


def _quantized_linear(x, scales, bias, *, implementation):
    options = {"activation": "silu", "precision": "highest", "implementation": implementation}
    return (jk.inference.linear(x, weight_from_scales(scales, x.shape[-1]), bias, **options),)


def _linear_of_parts(x, values, scales, *, group_size, **options):
    weight = jk.QuantizedWeight(values, scales, group_size=group_size, dtype=jnp.bfloat16)
    return jk.inference.linear(x, weight, **options)


def _linear_in_formats(x, *, implementation, **leaves):
    return tuple(jk.linear(x, w, implementation=implementation) for w in in_formats(**leaves))


def _gated(x, weight, bias=None, *, implementation):
    last = np.eye(weight.shape[-1] // 2, 8, dtype=x.dtype)
    return jk.mlp(x, weight, bias, last, **_SWIGLU, implementation=implementation)


def _gated_of_parts(x, values, scales, **options):
    both = (jnp.concatenate([leaf, leaf[::-1]], -1) for leaf in (values, scales))
    return _gated(x, jk.QuantizedWeight(*both, group_size=32, dtype=x.dtype), **options)


def gated(*arguments):
    return Problem(_gated, matmul(*arguments).arrays, {})


def matmul(M, K, N, group_size, dtype, kind="int8", **options):
    arrays = normals(dtype, x=(M, K), bias=(N,)) | {"weight": weight_in(kind, (K, N), group_size)}
    return Problem(jk.inference.linear, arrays, options)


def mapped_matmul(entries, M, K, N):
    def function(x, weight, **options):
        return jax.vmap(functools.partial(jk.quantized_matmul, **options))(x, weight)

    arrays = {"x": normal((entries, M, K), BF16), "weight": random_weight((entries, K, N))}
    return Problem(function, arrays, {})


def _ragged_dot(lhs, rhs, bias, *, implementation):
    def each(lhs):
        # Made from an argument, the sizes are mapped and split along with it.
        first = (lhs[:, 0] > 0).sum()
        sizes = jnp.stack([first, 0 * first, (len(lhs) - first) // 2])
        return jk.ragged_dot(
            lhs, rhs / 3, sizes, "highest", bias=bias, implementation=implementation
        )

    return (jax.vmap(each)(lhs),)


def _fused_mlp(x, weight_in, weight_out, bias_in, *, implementation):
    options = {"activation": "silu", "gated": True, "precision": "highest"}
    layers = weight_in / 3, bias_in, weight_out / 3
    # In float32, since XLA's CPU back end crashes on some 16-bit all-reduces.
    with mock.patch.multiple(fused, pays=lambda *_: True, FEWEST_TILES=0):
        return (jk.mlp(x, *layers, **options, implementation=implementation),)


def _fp8_linear(x, weight, bias, *, implementation):
    return (jk.linear(x, weight / 3, bias, fp8=True, implementation=implementation),)


def ragged(*arguments, bias=True, **options):
    return trained(jk.ragged_dot, gemm_trial.ragged(*arguments, bias=bias), options)


def _ragged_dot_in_int4(lhs, words, codes, **arguments):
    stack = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), in_formats(words, codes)[0])
    return jk.ragged_dot(lhs, stack, **arguments)


def quantized_ragged(kind, sizes, K, N, dtype):
    arrays = gemm_trial.ragged(sizes, K, N, dtype, 3, bias=True)
    return Problem(jk.ragged_dot, arrays | {"rhs": weight_in(kind, arrays["rhs"].shape)}, {})


def bad_sizes(*sizes):
    problem = ragged([9, 20], 16, 16, BF16)
    problem.arrays["group_sizes"] = np.array(sizes, np.int32)
    return problem


def fused_mlp(*arguments, **options):
    function = gemm_trial.at_any_size(gemm_trial.mlp)
    return trained(function, gemm_trial.dense(*arguments, bias=True), options)


ENTRIES = [
    Entry(
        jk.ragged_dot,
        contract=[
            Row(
                "ragged_dot",
                _ragged_dot,
                shapes=((2, 6, 8), (3, 8, 8), (3, 8)),
                dtypes=(jnp.float32,) * 3,
                specs=(P("data"), P(), P()),
                result_specs=(P("data"),),
                custom_calls=("jaxkern_gemm",),
                backward_calls=("jaxkern_gemm_weight_grad",),
                kernel_shard=(6, 8),
            )
        ],
        exports={
            "ragged_dot": Export(
                jk.ragged_dot,
                {"lhs": bf16(9, 8), "rhs": bf16(3, 8, 16), "bias": f32(3, 16)}
                | {"group_sizes": ints(3, 0, 5)},
            ),
            "ragged_dot_quantized": forward_only(
                _ragged_dot_in_int4,
                stored_formats(40)
                | {"lhs": bf16(9, 40), "bias": f32(2, 16), "group_sizes": ints(3, 5)},
            ),
        },
        sanitizer=[
            both_paths("ragged", ragged, [130, 0, 3, 70], 136, 264, BF16, 5),
            both_paths("ragged_several_waves", ragged, [5] * 150, 8, 264, F16),
            call("ragged_wide_result", ragged, [70, 9], 72, 40, BF16, preferred_element_type=F32),
            call("ragged_tf32", ragged, [130, 9], 40, 136, F32),
            call("ragged_highest", ragged, [130, 9], 13, 21, F32, precision="highest"),
            both_paths("ragged_negative_size", bad_sizes, -1, 20),
            call("ragged_too_many_rows", bad_sizes, 2**31 - 1, 2**31 - 1),
            both_paths("ragged_mxfp4", quantized_ragged, "mxfp4", [70, 0, 3], 576, 144, BF16),
            fp8_by_tma("ragged_fp8", ragged, [130, 0, 3], 136, 264, BF16, 5),
            call("ragged_int4", quantized_ragged, "int4", [1, 0] * 20, 72, 24, F16),
        ],
    ),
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
            ),
            Row(
                "fp8_linear",
                _fp8_linear,
                # Each shard has whole runs of 128 tokens, and so rounds as one device does.
                shapes=((2, 512, 8), (8, 8), (8,)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_TOKEN, P(), P()),
                result_specs=(_BY_TOKEN,),
                custom_calls=("jaxkern_fp8_quantize", "jaxkern_fp8_gemm"),
                backward_calls=("jaxkern_fp8_weight_grad",),
                kernel_shard=(256, 8),
                is_fp8=True,
            ),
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
            "quantized_matmul_gated": forward_only(
                _gated_of_parts, stored_weight(64, 32) | {"x": bf16(3, 64)}
            ),
            "quantized_matmul_formats": forward_only(
                _linear_in_formats, stored_formats(40) | {"x": bf16(3, 40)}, {}
            ),
        },
        sanitizer=[
            both_paths("int8_1_token", matmul, 1, 1088, 272, 128, BF16),
            both_paths("int8_16_tokens", matmul, 16, 521, 131, 48, F16, activation="gelu"),
            both_paths("int8_31_tokens", matmul, 31, 300, 144, 32, F32),
            both_paths("int8_64_tokens", matmul, 64, 1088, 144, 64, BF16, activation="silu"),
            both_paths("int8_67_tokens_unsplit", matmul, 67, 128, 77, 128, F16),
            call("int8_small_groups", matmul, 3, 67, 5, 1, F32),
            both_paths("int4_16_tokens", matmul, 16, 576, 144, 64, BF16, "ordered"),
            call("int4_small_groups", matmul, 20, 131, 67, 7, F32, "int4"),
            both_paths("mxfp4_40_tokens", matmul, 40, 576, 144, 32, BF16, "mxfp4"),
            call("mxfp4_odd", matmul, 3, 70, 131, 32, F16, "mxfp4"),
            call("fp8_weight_128_tokens", matmul, 100, 520, 144, 128, F16, "fp8"),
            call("int4_256_tokens", matmul, 300, 520, 144, 128, BF16, "int4"),
            call("int4_32_tokens", matmul, 20, 1088, 144, 32, BF16, "int4"),
            both_paths("int4_gated", gated, 3, 576, 288, 64, BF16, "int4"),
            call("fp8_weight", matmul, 3, 300, 131, 128, BF16, "fp8"),
        ],
    ),
    Entry(jk.fp8_dot_general, built_from=(jk.inference.linear,)),
    Entry(jk.quantized_matmul, built_from=(jk.inference.linear,)),
    Entry(jk.inference.norm_linear, built_from=(jk.layer_norm, jk.rms_norm, jk.inference.linear)),
    Entry(
        jk.mlp,
        contract=[
            Row(
                "mlp",
                _fused_mlp,
                shapes=((2, 4, 8), (8, 16), (8, 8), (16,)),
                dtypes=(jnp.float32,) * 4,
                specs=(_BY_TOKEN, P(), P(), P()),
                result_specs=(_BY_TOKEN,),
                custom_calls=("jaxkern_gemm_activation",),
                backward_calls=("jaxkern_gemm_activation_grad",),
                kernel_shard=(2, 8),
            )
        ],
        exports={
            "mlp": Export(
                gemm_trial.at_any_size(gemm_trial.mlp),
                {"x": bf16(3, 8), "weight_in": bf16(8, 32), "weight_out": bf16(16, 8)},
                {"activation": "clamped_swiglu", "gated": True},
            ),
            "linear_fp8": Export(
                jk.linear, {"x": bf16(3, 8), "weight": bf16(8, 16)}, {"fp8": True}
            ),
        },
        sanitizer=[
            both_paths("mlp_gated", fused_mlp, 150, 72, 136, BF16, **_SWIGLU),
            call("mlp_fp8", fused_mlp, 150, 72, 128, F32, "packed", **_SWIGLU, fp8=True),
            fp8_by_tma("mlp_fp8_epilogue", fused_mlp, 150, 72, 128, F16, "packed", **_SWIGLU),
            call("mlp_ungated", fused_mlp, 70, 24, 264, F16, "ungated", activation="gelu"),
        ],
    ),
]

"""The entries of the norms and softmaxes."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import row_trial
from registry.contract_row import Row, both_calls
from registry.entry import Entry
from registry.export_case import ACTIVATIONS, HEADS, Export, f32, ints, mask_of
from registry.kernel_call import BF16, F16, F32, F64, both_paths, call, from_trial, normals, trained

_BY_TOKEN, _BY_HEAD = P("data", "model"), P("data", None, "model")


def _layer_norm(x, scale, bias, *, implementation):
    return jk.layer_norm(x, scale, bias, return_stats=True, implementation=implementation)


def _rms_norm(x, scale, *, implementation):
    return (jk.rms_norm(x, scale, begin_axis=-2, implementation=implementation),)


def _broadcast_norm(x, scale, bias, *, implementation):
    return (jk.layer_norm(x, scale, bias, implementation=implementation),)


def _add_layer_norm(x, residual, input_bias, *, implementation):
    return jk.add_layer_norm(x, residual, input_bias=input_bias, implementation=implementation)


def _softmax(x, *, implementation):
    return (jk.softmax(x, where=x > -1, implementation=implementation),)


def _log_softmax(x, *, implementation):
    return (jk.log_softmax(x, 1, implementation=implementation),)


def _attention_softmax(scores, bias, scale, slopes, *, implementation):
    options = {"is_causal": True, "query_offset": 2, "implementation": implementation}
    return (jk.attention_softmax(scores, bias, scale=scale, alibi_slopes=slopes, **options),)


norm = from_trial(row_trial.norm)
broadcast_norm = from_trial(row_trial.broadcast_norm)
softmax = from_trial(row_trial.softmax)
scores = from_trial(row_trial.attention_softmax)


def mapped_norm(shape, dtype):
    def function(x, scale, **options):
        return jax.vmap(functools.partial(jk.rms_norm, **options))(x, scale)

    return trained(function, normals(dtype, x=shape, scale=(shape[0], shape[-1])), {})


ENTRIES = [
    Entry(
        jk.layer_norm,
        contract=[
            Row(
                "layer_norm",
                _layer_norm,
                shapes=((2, 4, 24), (24,), (24,)),
                dtypes=(jnp.bfloat16, jnp.float32, jnp.float32),
                specs=(_BY_TOKEN, P(), P()),
                result_specs=(_BY_TOKEN,) * 3,
                custom_calls=both_calls("norm"),
            ),
            Row(
                "broadcast_norm",
                _broadcast_norm,
                shapes=((4, 3, 4, 8), (4, 1, 1, 8), (1, 1, 4, 8)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_HEAD, P("data"), P(None, None, "model")),
                result_specs=(_BY_HEAD,),
                custom_calls=both_calls("norm"),
                backward_shard=(2, 2, 3, 8),
            ),
        ],
        exports={
            "layer_norm": Export(
                jk.layer_norm,
                {"x": ACTIVATIONS, "scale": f32(32), "bias": f32(32)},
                {"return_stats": True},
            )
        },
        sanitizer=[
            call("norm_one_element", norm, "layer_norm", (1, 1), BF16),
            call("norm_narrow", norm, "layer_norm", (67, 33), BF16, return_stats=True),
            call("norm_many_batches", norm, "layer_norm", (90_001, 9), BF16),
            call("norm_short", norm, "layer_norm", (67, 72), BF16),
            call("norm_short_steps", norm, "layer_norm", (1201, 520), BF16),
            call("norm_short_block", norm, "layer_norm", (35, 2056), F16),
            call("norm_short_broad", norm, "layer_norm", (33, 4104), BF16),
            call("norm_short_broad_pairs", norm, "layer_norm", (133, 4104), BF16),
            call("norm_wide_block", norm, "layer_norm", (513, 8200), BF16, stores_by_tma=True),
            call("norm_wide_pair", norm, "layer_norm", (441, 20_001), BF16, stores_by_tma=True),
            call("norm_wide", norm, "layer_norm", (33, 229_377), BF16, stores_by_tma=True),
            call("norm_more_columns", norm, "layer_norm", (8187, 1025), BF16),
            call("norm_more_vectors", norm, "layer_norm", (3279, 2560), BF16, weights=F16),
            both_paths("norm_cluster", norm, "layer_norm", (5, 12_289), BF16),
        ],
    ),
    Entry(
        jk.rms_norm,
        contract=[
            Row(
                "rms_norm",
                _rms_norm,
                shapes=((2, 4, 3, 5), (3, 5)),
                dtypes=(jnp.float32,) * 2,
                specs=(_BY_TOKEN, P()),
                result_specs=(_BY_TOKEN,),
                custom_calls=both_calls("norm"),
                kernel_shard=(1, 2, 15),
            )
        ],
        exports={"rms_norm": Export(jk.rms_norm, {"x": ACTIVATIONS})},
        sanitizer=[
            call("norm_few_rows", norm, "rms_norm", (31, 1000), F16),
            call("norm_whole_vectors", norm, "rms_norm", (133, 520), F16, weights=BF16),
            call("norm_mapped_weights", mapped_norm, (3, 21, 77), F16),
            call("norm_heads", broadcast_norm, "rms_norm", (7, 3, 77), BF16, scale=(1, 3, 77)),
            both_paths("norm_pieces", norm, "rms_norm", (3, 70_001), BF16),
        ],
    ),
    Entry(
        jk.add_layer_norm,
        contract=[
            Row(
                "add_layer_norm",
                _add_layer_norm,
                shapes=((2, 4, 9), (2, 4, 9), (9,)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_TOKEN, _BY_TOKEN, P()),
                result_specs=(_BY_TOKEN,) * 2,
                custom_calls=both_calls("norm"),
            )
        ],
        exports={
            "add_layer_norm": Export(
                jk.add_layer_norm,
                {"x": ACTIVATIONS, "residual": f32(2, 3, 32), "input_bias": f32(32)},
            )
        },
        sanitizer=[
            call("norm_mixed_types", norm, "add_layer_norm", (19, 1001), BF16, residual=F32),
            call("norm_engine_cluster", norm, "add_layer_norm", (3, 12_289), BF16),
        ],
    ),
    Entry(
        jk.add_rms_norm,
        contract=[
            Row(
                "add_rms_norm",
                jk.add_rms_norm,
                shapes=((2, 4, 16), (2, 4, 16), (16,)),
                dtypes=(jnp.bfloat16, jnp.float32, jnp.float32),
                specs=(_BY_TOKEN, _BY_TOKEN, P()),
                result_specs=(_BY_TOKEN,) * 2,
                custom_calls=both_calls("norm"),
            )
        ],
        exports={
            "add_rms_norm": Export(
                jk.add_rms_norm, {"x": ACTIVATIONS, "residual": ACTIVATIONS, "scale": f32(32)}
            )
        },
        sanitizer=[
            call("norm_float64", norm, "add_rms_norm", (11, 515), F64),
            call("norm_cluster_steps", norm, "add_rms_norm", (301, 20_001), BF16),
            both_paths("norm_one_row", norm, "add_rms_norm", (1, 8200), BF16),
        ],
    ),
    Entry(
        jk.softmax,
        contract=[
            Row(
                "softmax",
                _softmax,
                shapes=((2, 4, 7),),
                dtypes=(jnp.float32,),
                specs=(_BY_TOKEN,),
                result_specs=(_BY_TOKEN,),
                custom_calls=both_calls("softmax"),
            )
        ],
        exports={
            "softmax": Export(jk.softmax, {"x": ACTIVATIONS, "where": mask_of(3, 32)}),
            "strided_softmax": Export(
                jk.softmax, {"x": ACTIVATIONS, "where": mask_of(3, 32)}, {"axis": 1}
            ),
        },
        sanitizer=[
            call("softmax_narrow", softmax, "softmax", (67, 7), F16, mask=(67, 7)),
            call("softmax_mixed_types", softmax, "softmax", (19, 1001), BF16, out=F32),
            both_paths("softmax_cluster", softmax, "softmax", (3, 12_289), BF16),
            call("strided_softmax_8", softmax, "softmax", (3, 67, 40), BF16, axis=1),
            call("strided_softmax_1", softmax, "softmax", (5, 131, 3), F16, (5, 131, 3), axis=1),
            call("strided_softmax_float64", softmax, "softmax", (2, 33, 5), F64, axis=1),
        ],
    ),
    Entry(
        jk.log_softmax,
        contract=[
            Row(
                "log_softmax",
                _log_softmax,
                shapes=((2, 5, 3, 4),),
                dtypes=(jnp.float32,),
                specs=(P("data", None, None, "model"),),
                result_specs=(P("data", None, None, "model"),),
                custom_calls=both_calls("strided_softmax"),
                kernel_shard=(1, 5, 6),
            )
        ],
        exports={"log_softmax": Export(jk.log_softmax, {"x": ACTIVATIONS})},
        sanitizer=[
            call("softmax_whole_vectors", softmax, "log_softmax", (37, 1000), BF16),
            call("softmax_float64", softmax, "log_softmax", (11, 515), F64, mask=(515,)),
            both_paths("softmax_largest_cluster", softmax, "log_softmax", (2, 70_001), F32),
            call("strided_softmax_4", softmax, "log_softmax", (3, 21, 100), F32, (21, 1), axis=1),
            call("strided_softmax_pieces", softmax, "log_softmax", (2, 6301, 3), BF16, axis=1),
        ],
    ),
    Entry(
        jk.attention_softmax,
        contract=[
            Row(
                "attention_softmax",
                _attention_softmax,
                shapes=((2, 4, 5, 7), (5, 7), (), (4,)),
                dtypes=(jnp.float32,) * 4,
                specs=(_BY_TOKEN, P(), P(), P("model")),
                result_specs=(_BY_TOKEN,),
                custom_calls=both_calls("attention_softmax"),
            )
        ],
        exports={
            "attention_softmax": Export(
                jk.attention_softmax,
                {"scores": HEADS},
                {"scale": 0.5, "query_offset": 2, "local_window_size": (3, 1)},
            ),
            "attention_softmax_options": Export(
                jk.attention_softmax,
                {
                    "scores": HEADS,
                    "bias": f32(4, 16),
                    "mask": mask_of(4, 16),
                    "scale": f32(),
                    "query_offset": ints(2, 5),
                    "alibi_slopes": f32(3),
                },
                {"is_causal": True},
            ),
        },
        sanitizer=[
            call("softmax_of_scores", scores, (2, 3, 19, 133), BF16, (19, 133), (133,), alibi=True),
            call("softmax_causal", scores, (1, 2, 67, 1031), F16, is_causal=True, query_offset=500),
        ],
    ),
]

"""The entries of the activations, rotations and residual sums."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import pointwise_trial
from registry.contract_row import Row, both_calls
from registry.entry import Entry
from registry.export_case import ACTIVATIONS, HEADS, Export, bf16, f32, forward_only, ints
from registry.kernel_call import BF16, F16, F32, call, from_trial

_BY_TOKEN = P("data", "model")
_BY_FEATURE = P("data", None, "model")


def _alone(function, **options):
    return lambda *arrays, implementation: (
        function(*arrays, **options, implementation=implementation),
    )


def _packed(x, bias, *, implementation):
    out = jk.gated_activation(x, bias=bias, activation="gelu", implementation=implementation)
    # As wide as the argument, so that a `scan` can carry it.
    return (jnp.concatenate([out, out], -1),)


def _learned_rope(x, positions, frequencies, *, implementation):
    options = {"rotary_dim": 4, "interleaved": True, "implementation": implementation}
    return (jk.rope(x, positions, frequencies=frequencies, **options),)


def _rope_qkv(qkv, positions, *, implementation):
    groups = qkv.shape[-1] // 16  # Inside a `shard_map`, there are fewer.
    options = {"heads": 2 * groups, "key_heads": groups, "groups": groups}
    query, key, value = jk.rope_qkv(qkv, positions, **options, implementation=implementation)
    # As wide as the argument, so that a `scan` can carry it.
    return jnp.concatenate([query, query], -1).reshape(qkv.shape), key, value


activation = from_trial(pointwise_trial.bias_activation)
rope = from_trial(pointwise_trial.rope)
rope_qkv = from_trial(pointwise_trial.rope_qkv)
gated = from_trial(pointwise_trial.gated)
packed = from_trial(pointwise_trial.packed)
residual = from_trial(pointwise_trial.residual_add_bias)
mix = from_trial(pointwise_trial.moe_residual_mix)


ENTRIES = [
    Entry(
        jk.bias_activation,
        contract=[
            Row(
                "bias_activation",
                _alone(jk.bias_activation, activation="gelu_tanh"),
                shapes=((2, 3, 10), (10,)),
                dtypes=(jnp.bfloat16, jnp.float32),
                specs=(_BY_FEATURE, P("model")),
                result_specs=(_BY_FEATURE,),
                custom_calls=both_calls("bias_activation"),
            )
        ],
        exports={
            "bias_activation": Export(
                jk.bias_activation, {"x": ACTIVATIONS, "bias": f32(32)}, {"activation": "gelu_tanh"}
            ),
            "relu": Export(jk.bias_activation, {"x": ACTIVATIONS}, {"activation": "relu"}),
        },
        sanitizer=[
            call("activation_narrow", activation, (37, 1001), BF16),
            call("activation_float32", activation, (19, 77), F32, "gelu"),
            call("activation_two_passes_of_sums", activation, (4001, 3), F16, "relu"),
            call("activation_several_lines", activation, (4201, 1001), BF16, "silu"),
        ],
    ),
    Entry(
        jk.gated_activation,
        contract=[
            Row(
                "gated_activation",
                _alone(jk.gated_activation, activation="silu"),
                shapes=((2, 3, 10),) * 2,
                dtypes=(jnp.float32,) * 2,
                specs=(_BY_FEATURE,) * 2,
                result_specs=(_BY_FEATURE,),
                custom_calls=both_calls("gated_activation"),
            ),
            Row(
                "gated_activation_packed",
                _packed,
                shapes=((2, 4, 10), (10,)),
                dtypes=(jnp.float32,) * 2,
                specs=(_BY_TOKEN, P()),
                result_specs=(_BY_TOKEN,),
                custom_calls=both_calls("gated_activation"),
                kernel_shard=(1, 2, 2, 5),
            ),
        ],
        exports={
            "gated_activation": Export(
                jk.gated_activation,
                {"gate": ACTIVATIONS, "up": ACTIVATIONS},
                {"activation": "silu"},
            ),
            "gated_activation_packed": Export(
                jk.gated_activation,
                {"gate": ACTIVATIONS, "bias": f32(32)},
                {"activation": "gelu", "gate_first": True},
            ),
        },
        sanitizer=[
            call("gated_apart", gated, (37, 1001), BF16),
            call("gated_packed", packed, (37, 264), F16),
            call("gated_packed_odd", packed, (19, 77), BF16, gate_first=True),
        ],
    ),
    Entry(
        jk.rope,
        contract=[
            Row(
                "rope",
                _alone(functools.partial(jk.rope, positions=np.array([0, 7, 1000]))),
                shapes=((2, 3, 4, 8),),
                dtypes=(jnp.bfloat16,),
                specs=(_BY_FEATURE,),
                result_specs=(_BY_FEATURE,),
                custom_calls=both_calls("rope"),
            ),
            Row(
                "rope_learned",
                _learned_rope,
                shapes=((2, 3, 4, 5), (2, 3), (2,)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_FEATURE, P("data"), P()),
                result_specs=(_BY_FEATURE,),
                custom_calls=both_calls("rope"),
            ),
        ],
        exports={
            "rope": Export(jk.rope, {"x": HEADS, "positions": ints(0, 7, 1000)}),
            "rope_axes": Export(
                jk.rope,
                {"x": HEADS, "positions": ints([0, 3], [7, 1], [1000, 9])},
                {"axes": (1, 0), "rotary_dim": 4, "rotary_start": 2},
            ),
            "rope_learned": Export(
                jk.rope,
                {"x": HEADS, "positions": f32(2, 3), "frequencies": f32(4)},
                {"rotary_dim": 8, "interleaved": True},
            ),
        },
        sanitizer=[
            call("rope_halves", rope, (2, 67, 5, 128), BF16),
            call("rope_odd", rope, (3, 401, 3, 7), F16, rotary_dim=4, interleaved=True),
            call(
                "rope_axes",
                rope,
                (3, 401, 2, 9),
                BF16,
                np.ones((401, 3), int),
                axes=(2, 0, 1),
                rotary_start=3,
            ),
            call("rope_learned", rope, (2, 19, 3, 20), F32, frequencies=F32),
        ],
    ),
    Entry(
        jk.rope_qkv,
        contract=[
            Row(
                "rope_qkv",
                _rope_qkv,
                shapes=((2, 3, 32), (2, 3)),
                dtypes=(jnp.float32,) * 2,
                specs=(_BY_FEATURE, P("data")),
                result_specs=(_BY_FEATURE,) * 3,
                custom_calls=both_calls("rope_qkv"),
                kernel_shard=(1, 3, 1, 4, 4),
                backward_shard=(1, 3, 1, 2, 4),
            )
        ],
        exports={
            "rope_qkv": Export(
                jk.rope_qkv,
                {"qkv": bf16(2, 3, 64), "positions": ints(0, 7, 1000), "frequencies": f32(4)},
                {"heads": 4, "key_heads": 2, "groups": 2},
            )
        },
        sanitizer=[
            call("rope_qkv_vectors", rope_qkv, (2, 67), (6, 2, 72), BF16, groups=2),
            call("rope_qkv_odd", rope_qkv, (3, 401), (3, 1, 7), F16, rotary_dim=4),
        ],
    ),
    Entry(
        jk.inference.residual_add_bias,
        contract=[
            Row(
                "residual_add_bias",
                _alone(jk.inference.residual_add_bias, layout="parallel", shards=2),
                shapes=((2, 3, 10),) * 3 + ((10,),),
                dtypes=(jnp.float32,) * 4,
                specs=(_BY_FEATURE,) * 3 + (P("model"),),
                result_specs=(_BY_FEATURE,),
                custom_calls=("jaxkern_residual_add_bias",),
            )
        ],
        exports={
            "residual_add_bias": forward_only(
                jk.inference.residual_add_bias,
                dict.fromkeys(("hidden", "residual", "attention"), ACTIVATIONS)
                | dict.fromkeys(("attention_bias", "bias"), f32(32)),
                {"layout": "pre_norm", "shards": 2},
            )
        },
        sanitizer=[call("residual_add_bias", residual, (37, 1001), BF16, "parallel", residual=F32)],
    ),
    Entry(
        jk.inference.moe_residual_mix,
        contract=[
            Row(
                "moe_residual_mix",
                _alone(jk.inference.moe_residual_mix),
                shapes=((2, 3, 10), (2, 3, 10), (2, 3, 1), (10,)),
                dtypes=(jnp.float32,) * 4,
                specs=(_BY_FEATURE, _BY_FEATURE, P("data"), P("model")),
                result_specs=(_BY_FEATURE,),
                custom_calls=("jaxkern_moe_residual_mix",),
            )
        ],
        exports={
            "moe_mix_per_feature": forward_only(
                jk.inference.moe_residual_mix,
                dict.fromkeys(("residual", "mlp_output"), ACTIVATIONS)
                | dict.fromkeys(("residual_weight", "mlp_weight"), f32(32)),
            ),
            "moe_mix_per_token": forward_only(
                jk.inference.moe_residual_mix,
                dict.fromkeys(("residual", "mlp_output"), ACTIVATIONS)
                | dict.fromkeys(("residual_weight", "mlp_weight"), f32(2, 3, 1)),
            ),
        },
        sanitizer=[call("moe_residual_mix", mix, (19, 77), F16, per_token=(True, False))],
    ),
]

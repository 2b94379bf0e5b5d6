"""The contract rows of the pointwise operations."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from contract_rows import Row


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


def _calls(name):
    return f"jaxkern_{name}_forward", f"jaxkern_{name}_backward"


_FEATURES, _TOKENS = P("data", None, "model"), P("data", "model")

ROWS = [
    Row(
        "bias_activation",
        _alone(jk.bias_activation, activation="gelu_tanh"),
        shapes=((2, 3, 10), (10,)),
        dtypes=(jnp.bfloat16, jnp.float32),
        specs=(_FEATURES, P("model")),
        result_specs=(_FEATURES,),
        custom_calls=_calls("bias_activation"),
    ),
    Row(
        "gated_activation",
        _alone(jk.gated_activation, activation="silu"),
        shapes=((2, 3, 10),) * 2,
        dtypes=(jnp.float32,) * 2,
        specs=(_FEATURES,) * 2,
        result_specs=(_FEATURES,),
        custom_calls=_calls("gated_activation"),
    ),
    Row(
        "gated_activation_packed",
        _packed,
        shapes=((2, 4, 10), (10,)),
        dtypes=(jnp.float32,) * 2,
        specs=(_TOKENS, P()),
        result_specs=(_TOKENS,),
        custom_calls=_calls("gated_activation"),
        kernel_shard=(1, 2, 2, 5),
    ),
    Row(
        "rope",
        _alone(functools.partial(jk.rope, positions=np.array([0, 7, 1000]))),
        shapes=((2, 3, 4, 8),),
        dtypes=(jnp.bfloat16,),
        specs=(_FEATURES,),
        result_specs=(_FEATURES,),
        custom_calls=_calls("rope"),
    ),
    Row(
        "rope_learned",
        _learned_rope,
        shapes=((2, 3, 4, 5), (2, 3), (2,)),
        dtypes=(jnp.float32,) * 3,
        specs=(_FEATURES, P("data"), P()),
        result_specs=(_FEATURES,),
        custom_calls=_calls("rope"),
    ),
    Row(
        "rope_qkv",
        _rope_qkv,
        shapes=((2, 3, 32), (2, 3)),
        dtypes=(jnp.float32,) * 2,
        specs=(_FEATURES, P("data")),
        result_specs=(_FEATURES,) * 3,
        custom_calls=_calls("rope_qkv"),
        kernel_shard=(1, 3, 1, 4, 4),
        backward_shard=(1, 3, 1, 2, 4),
    ),
    Row(
        "residual_add_bias",
        _alone(jk.inference.residual_add_bias, layout="parallel", shards=2),
        shapes=((2, 3, 10),) * 3 + ((10,),),
        dtypes=(jnp.float32,) * 4,
        specs=(_FEATURES,) * 3 + (P("model"),),
        result_specs=(_FEATURES,),
        custom_calls=("jaxkern_residual_add_bias",),
    ),
    Row(
        "moe_residual_mix",
        _alone(jk.inference.moe_residual_mix),
        shapes=((2, 3, 10), (2, 3, 10), (2, 3, 1), (10,)),
        dtypes=(jnp.float32,) * 4,
        specs=(_FEATURES, _FEATURES, P("data"), P("model")),
        result_specs=(_FEATURES,),
        custom_calls=("jaxkern_moe_residual_mix",),
    ),
]

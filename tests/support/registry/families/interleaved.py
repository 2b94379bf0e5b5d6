"""The entries of the operations on interleaved projections."""

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from registry.contract_row import Row, both_calls
from registry.entry import Entry
from registry.export_case import Export, bf16
from registry.kernel_call import BF16, F16, F32, both_paths, call, normals, trained

_PACKED = P(None, "data", "model")
# Split by heads, the rows of scores would have another order inside `shard_map`.
_SEQUENCES = P(None, "data")
_QKV = {"qkv": bf16(8, 2, 48)}
_Q_KV = {"q": bf16(6, 2, 16), "kv": bf16(8, 2, 32)}


def _packing(array, parts, head_size, implementation):
    # Inside `shard_map` an array has only some of the heads.
    heads = array.shape[-1] // (parts * head_size)
    return {"heads": heads, "precision": "highest", "implementation": implementation}


def _time_first(scores, like):
    """In the shape of an argument, so that a `scan` can carry it."""
    if not scores.size:
        return (scores,)
    # Over Explicit axes, one reshape cannot both split an axis and join two.
    by_head = scores.swapaxes(0, 1).reshape(*like.shape[:2], -1, scores.shape[-1])
    return (by_head.reshape(like.shape),)


def _widen(out, parts):
    """As wide as a packed argument, for the same reason."""
    return jnp.stack([out] * parts, -1).reshape(*out.shape[:-1], out.shape[-1] * parts)


def _selfatt_qk(qkv, *, implementation):
    return _time_first(jk.interleaved.selfatt_qk(qkv, **_packing(qkv, 3, 1, implementation)), qkv)


def _encdec_qk(kv, q, *, implementation):
    scores = jk.interleaved.encdec_qk(q, kv, **_packing(kv, 2, 2, implementation))
    return _time_first(scores, kv)


def _selfatt_valatt(qkv, weights, *, implementation):
    out = jk.interleaved.selfatt_valatt(qkv, weights, **_packing(qkv, 3, 5, implementation))
    return (_widen(out, 3),)


def _encdec_valatt(kv, weights, *, implementation):
    out = jk.interleaved.encdec_valatt(kv, weights, **_packing(kv, 2, 8, implementation))
    return (_widen(out, 2),)


def _self_attention(qkv, sinks, *, implementation):
    options = _packing(qkv, 3, 8, implementation) | {"is_causal": True, "sinks": sinks}
    return (_widen(jk.interleaved.self_attention(qkv, **options), 3),)


def _cross_attention(q, kv, bias, *, implementation):
    options = _packing(q, 1, 8, implementation)
    return (jk.interleaved.cross_attention(q, kv, bias=bias, **options),)


def interleaved(name, T, S, D, dtype, **options):
    B, H = 3, 3
    shapes = {"qkv": (S, B, H * 3 * D)} if name.startswith("self") else {"kv": (S, B, H * 2 * D)}
    if name.endswith("valatt"):
        shapes["weights"] = (B * H, T, S)
    elif "kv" in shapes:
        shapes["q"] = (T, B, H * D)
    function, in_any_order = getattr(jk.interleaved, name), name.endswith("attention")
    arrays = normals(dtype, **shapes)
    return trained(function, arrays, options | {"heads": H}, sums_in_any_order=in_any_order)


ENTRIES = [
    Entry(
        jk.interleaved.selfatt_qk,
        contract=[
            Row(
                "selfatt_qk",
                _selfatt_qk,
                shapes=((3, 2, 6),),
                dtypes=(jnp.float32,),
                specs=(_SEQUENCES,),
                result_specs=(_SEQUENCES,),
                custom_calls=both_calls("interleaved_scores"),
                kernel_shard=(3, 1, 2, 3, 1),
            )
        ],
        exports={"selfatt_qk": Export(jk.interleaved.selfatt_qk, _QKV, {"heads": 2})},
        sanitizer=[call("interleaved_self_scores", interleaved, "selfatt_qk", 136, 136, 72, BF16)],
    ),
    Entry(
        jk.interleaved.encdec_qk,
        contract=[
            Row(
                "encdec_qk",
                _encdec_qk,
                shapes=((4, 2, 8), (4, 2, 4)),
                dtypes=(jnp.float32,) * 2,
                specs=(_SEQUENCES,) * 2,
                result_specs=(_SEQUENCES,),
                custom_calls=both_calls("interleaved_scores"),
                kernel_shard=(4, 1, 2, 2, 2),
            )
        ],
        exports={"encdec_qk": Export(jk.interleaved.encdec_qk, _Q_KV, {"heads": 2})},
        sanitizer=[call("interleaved_cross_scores", interleaved, "encdec_qk", 67, 131, 5, F32)],
    ),
    Entry(
        jk.interleaved.selfatt_valatt,
        contract=[
            Row(
                "selfatt_valatt",
                _selfatt_valatt,
                shapes=((3, 2, 30), (4, 3, 3)),
                dtypes=(jnp.float32,) * 2,
                specs=(_SEQUENCES, P("data")),
                result_specs=(_SEQUENCES,),
                custom_calls=both_calls("interleaved_values"),
                kernel_shard=(3, 1, 2, 3, 5),
            )
        ],
        exports={
            "selfatt_valatt": Export(
                jk.interleaved.selfatt_valatt, _QKV | {"weights": bf16(4, 8, 8)}, {"heads": 2}
            )
        },
        sanitizer=[
            call("interleaved_self_values", interleaved, "selfatt_valatt", 131, 131, 81, F16)
        ],
    ),
    Entry(
        jk.interleaved.encdec_valatt,
        contract=[
            Row(
                "encdec_valatt",
                _encdec_valatt,
                shapes=((3, 2, 32), (4, 3, 3)),
                dtypes=(jnp.bfloat16,) * 2,
                specs=(_SEQUENCES, P("data")),
                result_specs=(_SEQUENCES,),
                custom_calls=both_calls("interleaved_values"),
                kernel_shard=(3, 1, 2, 2, 8),
            )
        ],
        exports={
            "encdec_valatt": Export(
                jk.interleaved.encdec_valatt,
                {"kv": _Q_KV["kv"], "weights": bf16(4, 6, 8)},
                {"heads": 2},
            )
        },
        sanitizer=[
            call(
                "interleaved_cross_values",
                interleaved,
                "encdec_valatt",
                33,
                68,
                20,
                F32,
                precision="high",
            )
        ],
    ),
    Entry(
        jk.interleaved.self_attention,
        contract=[
            Row(
                "self_attention",
                _self_attention,
                shapes=((5, 2, 48), (2,)),
                dtypes=(jnp.float32,) * 2,
                specs=(_PACKED, P("model")),
                result_specs=(_PACKED,),
                custom_calls=both_calls("attention"),
                kernel_shard=(5, 1, 1, 3, 8),
            )
        ],
        exports={"self_attention": Export(jk.interleaved.self_attention, _QKV, {"heads": 2})},
        sanitizer=[
            both_paths(
                "interleaved_self_attention", interleaved, "self_attention", 131, 131, 64, BF16
            )
        ],
    ),
    Entry(
        jk.interleaved.cross_attention,
        contract=[
            Row(
                "cross_attention",
                _cross_attention,
                shapes=((3, 2, 16), (5, 2, 32), (3, 5)),
                dtypes=(jnp.float32,) * 3,
                specs=(_PACKED, _PACKED, P()),
                result_specs=(_PACKED,),
                custom_calls=both_calls("attention"),
                kernel_shard=(3, 1, 1, 8),
            )
        ],
        exports={"cross_attention": Export(jk.interleaved.cross_attention, _Q_KV, {"heads": 2})},
        sanitizer=[
            both_paths(
                "interleaved_cross_attention", interleaved, "cross_attention", 33, 133, 72, F16
            )
        ],
    ),
]

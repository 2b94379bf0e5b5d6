"""The entries of the operations on KV caches, whose derivatives are the references'."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import cache_trial
import jaxkern as jk
from registry.contract_row import Row
from registry.entry import Entry
from registry.export_case import HEADS, bf16, f32, forward_only, ints, mask_of
from registry.kernel_call import BF16, F16, F32, Problem, both_paths, call, normal, normals

_CACHE_BY_HEAD = P("data", None, "model")
_POOLED = P(None, None, "model")
_CACHES = dict.fromkeys(("key_cache", "value_cache"), bf16(2, 8, 2, 16))
_PAGES = dict.fromkeys(_CACHES, bf16(5, 4, 2, 16)) | {"page_table": ints([3, 0], [1, 4])}
_NEW = dict.fromkeys(("key", "value"), bf16(2, 3, 2, 16)) | {"past_lengths": ints(4, 1)}
_STEP = {"qkv": bf16(2, 3, 128), "past_lengths": ints(4, 2)}
_RAGGED = {"new_lengths": ints(3, 2), "starts": ints(1, 0)}
# Enough queries for the prefill kernels.
_PREFILL = {"query": bf16(1, 72, 32, 8), "lengths": ints(90), "starts": ints(3)}
_SCALES = {"key_scale": np.float32([0.5, 2]), "value_scale": np.float32([0.25, 1])}
_MIXED = {"T": 140, "new_lengths": [1, 140, 0, 3], "padding": 5, "page_size": 7}
_PAST = [0, 38, 17, 40]  # The last sequence does not fit.


def _table(x, pages):
    """The same pages for every sequence of `x`, of which `shard_map` shows only some."""
    return np.tile(pages, (len(x), 1))


def _append(key_cache, value_cache, key, *, implementation):
    options = {"new_lengths": 2, "implementation": implementation}
    return jk.append_kv(key_cache, value_cache, key, 2 * key, 1, **options)


def _append_to_pages(key_cache, value_cache, key, *, implementation):
    options = {"page_table": np.array([[3, 0], [1, 4]]), "implementation": implementation}
    return jk.append_kv(key_cache, value_cache, key, 2 * key, np.array([1, 0]), **options)


def _decode(query, key_cache, value_cache, sinks, *, implementation):
    options = {"starts": 1, "sinks": sinks, "softcap": 5.0, "implementation": implementation}
    return jk.decode_attention(query, key_cache, value_cache, 5, return_residual=True, **options)


def _decode_from_pages(query, key_cache, value_cache, scale, *, implementation):
    options = {"page_table": _table(query, [4, 0, 2]), "scale": 0.25 + scale / 64}
    out = jk.decode_attention(
        query, key_cache, value_cache, 5, implementation=implementation, **options
    )
    return (out,)


def _cached_attention(key_cache, value_cache, qkv, *, implementation):
    options = {"heads": 2, "rotary_dim": 4, "implementation": implementation}
    out, *caches = jk.inference.cached_attention(qkv, key_cache, value_cache, 3, **options)
    return *caches, out


def _packed(query, key_cache, value_cache, sinks, *, implementation):
    options = {"new_lengths": np.array([1, 3]), "sinks": sinks, "implementation": implementation}
    return (jk.decode_attention(query, key_cache, value_cache, 5, packed=True, **options),)


def _fp8(*shape):
    return cache_trial.normal(np.random.default_rng(0), shape, cache_trial.FP8)


def _with_wide_caches(function):
    """So that results compare."""

    def run(*arguments, **options):
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), function(*arguments, **options))

    return run


def decode(lengths, padding=None, **description):
    arguments, _ = cache_trial.problem(lengths, **description)
    if padding is not None:
        query = cache_trial.pack(arguments["query"], arguments["new_lengths"], padding)
        arguments |= {"query": query, "packed": True}
    options = {name: arguments.pop(name) for name in cache_trial.STATIC if name in arguments}
    options |= {name: None for name, x in arguments.items() if x is None}
    arrays = {name: np.asarray(x) for name, x in arguments.items() if x is not None}
    return Problem(jk.decode_attention, arrays, options | {"return_residual": True})


def bad_decode():
    problem = decode([40, 40, 40, 40, 17], page_size=16)
    problem.arrays["lengths"][:2] = -1, 2**31 - 1
    problem.arrays["page_table"][2:4, 1] = -1, len(problem.arrays["key_cache"])
    return problem


def _caches(past, K, D, dtype, page_size):
    """For 41 slots in each sequence. A page table's last entry lies outside its pool."""
    arrays, leading = {"past_lengths": np.int32(past)}, (len(past), 41)
    if page_size:
        table, pages = cache_trial.shuffled_table(np.random.default_rng(0), *leading, page_size)
        table[-1, -1] = pages
        arrays["page_table"], leading = table, (pages, page_size)
    return arrays | normals(dtype, key_cache=(*leading, K, D), value_cache=(*leading, K, D))


def append(K, D, dtype, page_size=None):
    # Some writes begin before the first slot, and some end past the last.
    arrays = _caches([0, -2, 17, 39], K, D, dtype, page_size)
    arrays |= normals(dtype, key=(4, 5, K, D), value=(4, 5, K, D))
    return Problem(jk.append_kv, arrays | {"new_lengths": np.int32([5, 4, 0, 5])}, {})


def packed_fp8(function, D, dtype, **options):
    arrays = _caches(_PAST, 2, D, cache_trial.FP8, 8) | _SCALES
    arrays["new_lengths"] = np.int32([3, 0, 5, 2])
    if function is jk.append_kv:
        arrays |= normals(dtype, key=(11, 2, D), value=(11, 2, D))
    else:
        arrays |= normals(dtype, qkv=(11, 10 * D), query_norm_scale=D, key_norm_scale=D)
    return Problem(function, arrays, options | {"packed": True})


def cached(past, D, dtype, page_size=None, **options):
    arrays = _caches(past, 2, D, dtype, page_size)
    arrays["qkv"] = normal((len(past), 3, 10 * D), dtype)
    return Problem(jk.inference.cached_attention, arrays, options | {"heads": 6})


ENTRIES = [
    Entry(
        jk.append_kv,
        contract=[
            Row(
                "append_kv",
                _append,
                shapes=((2, 5, 2, 4), (2, 5, 2, 4), (2, 3, 2, 4)),
                dtypes=(jnp.bfloat16,) * 3,
                specs=(_CACHE_BY_HEAD,) * 3,
                result_specs=(_CACHE_BY_HEAD,) * 2,
                custom_calls=("jaxkern_append_kv",),
            ),
            Row(
                "append_kv_paged",
                _append_to_pages,
                shapes=((5, 2, 2, 4), (5, 2, 2, 4), (2, 3, 2, 4)),
                dtypes=(jnp.float32,) * 3,
                specs=(_POOLED,) * 3,
                result_specs=(_POOLED,) * 2,
                custom_calls=("jaxkern_append_kv",),
            ),
        ],
        exports={
            "append_kv": forward_only(jk.append_kv, _CACHES | _NEW),
            "append_kv_paged": forward_only(
                jk.append_kv, _PAGES | _NEW | {"new_lengths": ints(3, 2)}
            ),
        },
        sanitizer=[
            call("append_16_bytes", append, 2, 64, BF16, page_size=16),
            call("append_4_bytes", append, 3, 5, F32),
            call("append_2_bytes", append, 1, 7, F16, page_size=3),
            call("append_packed_fp8", packed_fp8, jk.append_kv, 12, BF16),
        ],
    ),
    Entry(
        jk.decode_attention,
        contract=[
            Row(
                "decode_attention",
                _decode,
                shapes=((2, 2, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8), (4,)),
                dtypes=(jnp.float32,) * 4,
                specs=(_CACHE_BY_HEAD, _CACHE_BY_HEAD, _CACHE_BY_HEAD, P("model")),
                result_specs=(_CACHE_BY_HEAD,) * 2,
                custom_calls=("jaxkern_decode_attention",),
                kernel_shard=(1, 6, 1, 8),
            ),
            Row(
                "decode_attention_paged",
                _decode_from_pages,
                shapes=((2, 2, 4, 8), (5, 2, 2, 8), (5, 2, 2, 8), ()),
                dtypes=(jnp.float32,) * 4,
                specs=(_CACHE_BY_HEAD, _POOLED, _POOLED, P()),
                result_specs=(_CACHE_BY_HEAD,),
                custom_calls=("jaxkern_decode_attention",),
                kernel_shard=(5, 2, 1, 8),
            ),
            Row(
                "decode_attention_packed",
                _packed,
                shapes=((5, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8), (4,)),
                dtypes=(jnp.float32,) * 4,
                specs=(P(None, "model"), _POOLED, _POOLED, P("model")),
                result_specs=(P(None, "model"),),
                custom_calls=("jaxkern_decode_attention", "jaxkern_prefill_attention"),
                kernel_shard=(2, 6, 1, 8),
            ),
        ],
        exports={
            "decode_attention": forward_only(
                jk.decode_attention, _CACHES | {"query": HEADS, "lengths": ints(8, 5)}
            ),
            "decode_attention_options": forward_only(
                jk.decode_attention,
                _PAGES
                | _RAGGED
                | {"query": HEADS, "lengths": ints(8, 5), "scale": f32()}
                | dict.fromkeys(("alibi_slopes", "sinks"), f32(4)),
                {"local_window_size": (4, 0), "softcap": 5.0, "return_residual": True},
            ),
            "prompt": forward_only(
                jk.decode_attention, _PREFILL | dict.fromkeys(_CACHES, bf16(1, 96, 2, 8))
            ),
            "prompt_paged": forward_only(
                jk.decode_attention,
                _PREFILL
                | dict.fromkeys(_CACHES, bf16(4, 32, 2, 8))
                | {"page_table": ints([2, 0, 3])},
            ),
            "decode_attention_latent_tree": forward_only(
                jk.decode_attention,
                {"query": HEADS, "key_cache": _CACHES["key_cache"], "lengths": ints(8, 5)}
                | {"new_mask": mask_of(2, 3, 3)},
                {"value_cache": None, "value_size": 8, "scale": 0.25, "batch_invariant": True},
            ),
        },
        sanitizer=[
            call("decode_64", decode, [1, 301, 0, 17]),
            call("decode_128_paged", decode, [131, 5, 777], T=3, H=14, D=128, page_size=16),
            call("decode_256", decode, [67, 200], D=256, dtype=F16, starts=[3, 190], softcap=3.0),
            call("decode_odd_head", decode, [33, 90], D=21, page_size=3, local_window_size=40),
            call("decode_float32_128", decode, [33, 90], T=2, D=72, dtype=F32, new_lengths=[0, 2]),
            call("decode_float32_256", decode, [33, 90], D=200, dtype=F32, page_size=7),
            call("decode_one_long_sequence", decode, [3001], H=2, K=1, D=40),
            call("decode_bad_lengths_and_pages", bad_decode),
            both_paths(
                "decode_prompt", decode, [131, 200], T=129, H=8, D=24, page_size=16, starts=[1, 50]
            ),
            both_paths("decode_packed", decode, [90, 300, 0, 3], D=128, **_MIXED),
            both_paths("decode_packed_fp8", decode, [90, 300, 0, 3], D=80, fp8=True, **_MIXED),
            call(
                "decode_packed_float32_fp8", decode, [9, 140, 0, 3], dtype=F32, fp8=True, **_MIXED
            ),
            call(
                "decode_latent_many_heads",
                decode,
                [33, 200],
                H=24,
                K=1,
                D=320,
                value_size=264,
                scale=0.04,
            ),
            call("decode_latent", decode, [33, 200], K=1, D=576, value_size=512, scale=0.04),
            call(
                "decode_invariant_tree",
                decode,
                [33, 900],
                T=3,
                batch_invariant=True,
                new_mask=mask_of(2, 3, 3),
            ),
        ],
    ),
    Entry(
        jk.inference.cached_attention,
        contract=[
            Row(
                "cached_attention",
                _cached_attention,
                shapes=((2, 6, 1, 4), (2, 6, 1, 4), (2, 2, 16)),
                dtypes=(jnp.float32,) * 3,
                specs=(P("data"),) * 3,
                result_specs=(P("data"),) * 3,
                custom_calls=("jaxkern_rope_append_kv", "jaxkern_decode_attention"),
            )
        ],
        exports={
            "cached_attention": forward_only(
                jk.inference.cached_attention, _CACHES | _STEP, {"heads": 4, "rotary_dim": 16}
            ),
            "cached_attention_options": forward_only(
                jk.inference.cached_attention,
                _PAGES | _STEP | _RAGGED | {"rope_frequencies": f32(4)},
                {"heads": 4, "rotary_dim": 8, "rope_interleaved": True},
            ),
            "cached_attention_groups": forward_only(
                jk.inference.cached_attention,
                _PAGES | _STEP,
                {"heads": 4, "groups": 2, "rotary_dim": 8},
            ),
            "cached_attention_packed_fp8": forward_only(
                _with_wide_caches(jk.inference.cached_attention),
                _PAGES
                | dict.fromkeys(_CACHES, _fp8(5, 4, 2, 16))
                | _SCALES
                | {"qkv": bf16(6, 128), "past_lengths": ints(4, 2), "new_lengths": ints(3, 2)}
                | {"positions": np.arange(6, dtype=np.int32), "scale": np.float32(0.25)}
                | dict.fromkeys(("query_norm_scale", "key_norm_scale"), f32(16))
                | dict.fromkeys(("alibi_slopes", "sinks"), f32(4)),
                {
                    "heads": 4,
                    "rotary_dim": 8,
                    "packed": True,
                    "local_window_size": 4,
                    "softcap": 5.0,
                },
            ),
        },
        sanitizer=[
            call("cached_attention_vectors", cached, _PAST, 64, BF16, page_size=8, rotary_dim=32),
            call("cached_attention_groups", cached, _PAST, 24, F16, groups=2, rotary_dim=16),
            call(
                "cached_attention_odd", cached, _PAST, 11, F32, rotary_dim=6, rope_interleaved=True
            ),
            call(
                "cached_attention_packed_fp8",
                packed_fp8,
                jk.inference.cached_attention,
                32,
                BF16,
                heads=6,
                rotary_dim=32,
            ),
        ],
    ),
]

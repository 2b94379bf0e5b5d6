"""Arguments of the operations on caches that are refused while tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

pytestmark = pytest.mark.host


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


CACHES = {"key_cache": zeros(2, 16, 2, 8), "value_cache": zeros(2, 16, 2, 8)}
LENGTHS = zeros(2, dtype=int)
VALID = {
    jk.append_kv: {"key": zeros(2, 3, 2, 8), "value": zeros(2, 3, 2, 8), "past_lengths": LENGTHS},
    jk.decode_attention: {"query": zeros(2, 3, 4, 8), "lengths": LENGTHS},
    jk.inference.cached_attention: {"qkv": zeros(2, 3, 64), "past_lengths": LENGTHS, "heads": 4},
}


def both_caches(*shape, dtype=np.float32):
    return dict.fromkeys(CACHES, zeros(*shape, dtype=dtype))


FP8_CACHES = both_caches(2, 16, 2, 8, dtype=jnp.float8_e4m3fn)


def refused(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: function(**CACHES | VALID[function] | changes))


@pytest.mark.parametrize("function", VALID, ids=lambda x: x.__name__)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value_cache": zeros(2, 15, 2, 8)}, r"value_cache must have the shape \(2, 16, 2, 8\)"),
        ({"value_cache": zeros(2, 16, 2, 8, dtype="f2")}, "value_cache must have the dtype"),
        (both_caches(2, 16, 2, 8, dtype="f2"), "must have the dtype of key_cache, float16"),
        (both_caches(2, 16, 2, 8, dtype="i1"), "key_cache must be bfloat16"),
        (both_caches(5, 16, 2, 8), r"batch axes \(2,\).*pass page_table"),
        (both_caches(2, 16, 2, 4), r"must have the shape .* caches of \(2, 16, 2, 4\)"),
        ({"page_table": zeros(3, 4, dtype=int)}, r"page_table must be .* \(3, 4\)"),
        ({"page_table": zeros(2, 4)}, "page_table must hold integers"),
        (both_caches(2, 3, 16, 2, 8) | {"page_table": [[0], [1]]}, r"\[pages, page_size, K, D\]"),
        ({"new_lengths": zeros(3, dtype=int)}, r"new_lengths must have the shape \(2,\)"),
        ({"new_lengths": 1.0}, "new_lengths must hold integers"),
        ({"packed": True}, r"no batch axis, but they have \(2,\)"),
        ({"key_scale": 2.0}, "key_scale needs float8_e4m3fn caches, but they are float32"),
        (FP8_CACHES | {"value_scale": zeros(4)}, r"value_scale must have the shape \(2,\)"),
        (both_caches(2, 16, 2, 8, dtype=jnp.float8_e5m2), "or float8_e4m3fn, but got float8_e5m2"),
    ],
)
def test_caches_and_tables_that_do_not_fit(function, changes, message):
    refused(function, changes, message)


@pytest.mark.parametrize("function", list(VALID)[1:], ids=lambda x: x.__name__)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (both_caches(2, 16, 3, 8), "3 key heads .* must divide the 4 query heads"),
        ({"starts": zeros(2, 1, dtype=int)}, r"starts must have the shape \(2,\)"),
        ({"scale": zeros(2)}, r"scale must have the shape \(\)"),
        ({"local_window_size": -1}, "local_window_size must be"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"alibi_slopes": zeros(2)}, r"alibi_slopes must have the shape \(4,\)"),
        ({"sinks": zeros(2, 4)}, r"sinks must have the shape \(4,\)"),
        ({"new_mask": zeros(3, 3)}, "new_mask must be boolean"),
        ({"new_mask": zeros(3, 4, dtype=bool)}, "new_mask must broadcast to"),
    ],
)
def test_options_of_attention(function, changes, message):
    refused(function, changes, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": zeros(2, 8)}, r"key must have the axes \[..., T, K, D\]"),
        ({"value": zeros(2, 4, 2, 8)}, r"value must have the shape \(2, 3, 2, 8\)"),
        ({"past_lengths": None}, "past_lengths must be an array"),
        ({"value": None}, "value and value_cache go together"),
        (
            FP8_CACHES | {"value": zeros(2, 3, 2, 8, dtype="f2")},
            "value must have the dtype of key,",
        ),
    ],
)
def test_append_kv(changes, message):
    refused(jk.append_kv, changes, message)


LATENT = {"value_cache": None, "value_size": 4, "scale": 1.0}
PACKED = {"query": zeros(3, 4, 8), "packed": True, "new_lengths": LENGTHS}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value_cache": None}, "Exactly one of value_cache and value_size"),
        ({"value_size": 4}, "Exactly one of value_cache and value_size"),
        (LATENT | {"scale": None}, "A latent cache needs scale"),
        (LATENT | {"value_size": 9}, "at most the latent cache's 8 features"),
        (FP8_CACHES | LATENT | {"value_scale": 2.0}, "Pass key_scale alone"),
        (PACKED | {"new_lengths": None}, "packed=True needs new_lengths"),
        (PACKED | {"new_mask": zeros(3, 3, dtype=bool)}, "does not combine with packed"),
        (PACKED | both_caches(16, 2, 8), "with one axis of sequences"),
        ({"query": zeros(2, 65, 4, 8), "new_mask": True}, "up to 64 new tokens, but got 65"),
    ],
)
def test_decode_attention(changes, message):
    refused(jk.decode_attention, changes, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": 0}, "heads must be at least 1"),
        ({"groups": 4}, "groups must divide the 4 query heads and the 2 key heads"),
        ({"heads": 2}, r"qkv must have the shape \(2, 3, 48\)"),
        ({"heads": np.array([4])}, "heads must be a Python int"),
        ({"rotary_dim": 3}, "rotary_dim must be even"),
        ({"rotary_dim": 10}, "between 0 and the head size, 8, but got 10"),
        ({"rotary_dim": 8, "rope_frequencies": zeros(8)}, r"rope_frequencies .* shape \(4,\)"),
        ({"rope_frequencies": zeros(4)}, "rotary_dim=0"),
        ({"rope_base": 5e5}, "need features to rotate"),
        ({"rope_interleaved": True}, "need features to rotate"),
        ({"positions": zeros(3, dtype=int)}, "need features to rotate"),
        ({"rotary_dim": 8, "positions": zeros(2, dtype=int)}, "positions must broadcast to"),
        ({"key_norm_scale": zeros(16)}, r"key_norm_scale must have the shape \(8,\)"),
        ({"value_cache": None}, "call append_kv and decode_attention"),
        ({"value_cache": zeros(2, 16, 2, 4)}, "call append_kv and decode_attention"),
    ],
)
def test_cached_attention(changes, message):
    refused(jk.inference.cached_attention, changes, message)

"""The fix that an error gives for a wrong shape is one that works."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

pytestmark = pytest.mark.host

X = np.ones((2, 3, 4, 8), np.float32)


def attend(name):
    return lambda value: jk.dot_product_attention(X, X, X, **{name: value})


def mix(weight):
    return jk.inference.moe_residual_mix(X, X, weight, np.ones(8))


def rope(frequencies, **options):
    return jk.rope(X, np.arange(3), frequencies=frequencies, **options)


def advice(function, value):
    with pytest.raises(ValueError, match="but got") as raised:
        jax.eval_shape(function, value)
    return str(raised.value).rsplit("). ", 1)[1]


@pytest.mark.parametrize(
    ("function", "name", "shape", "dtype"),
    [
        (attend("sinks"), "sinks", (1, 4, 1), float),
        (attend("alibi_slopes"), "alibi_slopes", (), float),
        (attend("scale"), "scale", (1,), float),
        (attend("query_seq_lengths"), "query_seq_lengths", (), int),
        (attend("segment_ids"), "segment_ids", (3,), int),
        (attend("segment_ids"), "segment_ids", (6,), int),
        (mix, "residual_weight", (2, 3, 4), float),
        (mix, "residual_weight", (3, 4, 1), float),
        (rope, "frequencies", (1, 4), float),
    ],
)
def test_the_code_in_a_fix_runs(function, name, shape, dtype):
    value = np.ones(shape, dtype)
    code = re.search(r"[Pp]ass (.*[)\]])", advice(function, value))[1]
    jax.eval_shape(function, eval(code, {"jnp": jnp, name: value}))


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "expected"),
    [
        (rope, (8,), float, "one for each pair that rotates"),
        (rope, (3, 4), float, "not a table of angles"),
        (attend("sinks"), (2,), float, "jnp.repeat"),
        (attend("scale"), (4,), float, "multiply the queries"),
        (attend("key_value_seq_lengths"), (2, 3), int, "mask.sum(-1)"),
        (attend("segment_ids"), (3, 2), int, "Transpose"),
        (attend("segment_ids"), (2, 5), int, "Pad or slice"),
        (lambda bias: jk.bias_activation(X, bias, activation="relu"), (4, 8), float, "yourself"),
        (mix, (5,), float, "yourself"),
    ],
)
def test_no_reshape_or_broadcast_is_named_where_none_fits(function, shape, dtype, expected):
    fix = advice(function, np.ones(shape, dtype))
    assert expected in fix
    assert not re.search("reshape|broadcast", fix, re.IGNORECASE)


@pytest.mark.parametrize("pairs", [1, 3])
def test_short_frequencies_need_a_rotary_dim(pairs):
    rotary_dim = int(re.search(r"rotary_dim=(\d+)", advice(rope, np.ones(pairs)))[1])
    jax.eval_shape(lambda: rope(np.ones(pairs), rotary_dim=rotary_dim))

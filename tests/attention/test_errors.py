"""Bad arguments are refused while tracing, with the rule, the values and a fix."""

import jax
import numpy as np
import pytest

import jaxkern as jk


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


GOOD = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 7, 2, 8), "value": zeros(2, 7, 2, 8)}

BAD_VALUES = [
    ({"query": zeros(5, 8)}, r"query must have at least three axes.*\(5, 8\)"),
    ({"query": zeros(5, 4, 8)}, r"same batch axes.*query \(5, 4, 8\)"),
    ({"value": zeros(1, 7, 2, 8)}, r"same batch axes.*value \(1, 7, 2, 8\)"),
    ({"value": zeros(2, 6, 2, 8)}, r"same length S.*value \(2, 6, 2, 8\)"),
    ({"value": zeros(2, 7, 1, 8)}, r"head count K.*value \(2, 7, 1, 8\)"),
    ({"query": zeros(2, 5, 4, 16)}, r"same head size.*query \(2, 5, 4, 16\)"),
    ({"query": zeros(2, 5, 3, 8)}, "2 key heads must divide the 3 query heads"),
    ({"key": zeros(2, 7, 0, 8), "value": zeros(2, 7, 0, 8)}, "0 key heads must divide the 4"),
    ({"implementation": "triton"}, "implementation must be.*'triton'"),
    ({"bias": zeros(2, 5, 7)}, r"bias must broadcast.*\(2, 4, 5, 7\).*\(2, 5, 7\)"),
    ({"mask": zeros(1, 2, 4, 5, 7, dtype=bool)}, r"mask must broadcast.*\(1, 2, 4, 5, 7\)"),
    ({"scale": zeros(2)}, r"scale must have the shape \(\).*\(2,\)"),
    ({"scale": float("nan")}, "scale must be finite.*nan"),
    ({"query_offset": [1, 2, 3]}, r"query_offset must have the shape \(2,\).*\(3,\)"),
    ({"query_seq_lengths": 3}, r"query_seq_lengths must have the shape \(2,\).*\(\)"),
    ({"key_value_seq_lengths": [[3, 3]]}, r"key_value_seq_lengths must have.*\(1, 2\)"),
    ({"local_window_size": (-1, 0)}, r"none negative.*\(-1, 0\)"),
    ({"local_window_size": (1, 2, 3)}, r"a pair.*\(1, 2, 3\)"),
    ({"local_window_size": zeros(3, dtype=int)}, r"one number for each side.*\(3,\)"),
    ({"local_window_size": (zeros(dtype=int), -1)}, "none negative.*-1"),
    ({"segment_ids": zeros(2, 5, dtype=int)}, "as many queries as keys.*5 and 7"),
    ({"segment_ids": (zeros(2, 5, dtype=int),) * 2}, r"\(2, 7\), one id per key.*\(2, 5\)"),
    ({"segment_ids": (zeros(2, 5, dtype=int),) * 3}, "a pair of arrays.*tuple of 3"),
    ({"softcap": 0}, "softcap must be positive.*0"),
    ({"softcap": 1e39}, "softcap must lie in"),
    ({"softcap": 1e-50}, "softcap must lie in"),
    ({"alibi_slopes": zeros(2)}, r"alibi_slopes must have the shape \(4,\).*\(2,\)"),
    ({"sinks": zeros(2, 4)}, r"sinks must have the shape \(4,\).*\(2, 4\)"),
    ({"dropout_rate": 1}, r"\[0, 1\).*1"),
    ({"dropout_rate": -0.1}, r"\[0, 1\).*-0.1"),
    ({"dropout_rate": 0.1}, "needs a key.*0.1"),
    ({"precision": "best"}, "precision must be.*'best'"),
]

BAD_TYPES = [
    ({"key": None}, "key must be an array.*NoneType"),
    ({"query": zeros(2, 5, 4, 8, dtype=np.int32)}, "query must be bfloat16.*int32"),
    ({"key": zeros(2, 7, 2, 8, dtype=np.float32)}, "one dtype.*float16, float32 and float16"),
    ({"bias": zeros(7, dtype=bool)}, "bias must be bfloat16.*bool"),
    ({"mask": zeros(7)}, "mask must be boolean.*float16"),
    ({"scale": "auto"}, "scale must be an array.*str"),
    ({"query_offset": 1.5}, "query_offset must hold integers.*float64"),
    ({"query_seq_lengths": zeros(2)}, "query_seq_lengths must hold integers.*float16"),
    ({"segment_ids": (zeros(2, 5), zeros(2, 7))}, "segment_ids must hold integers.*float16"),
    ({"local_window_size": 2.5}, "local_window_size must be a Python int.*2.5"),
    ({"local_window_size": zeros()}, "local_window_size must hold integers.*float16"),
    ({"is_causal": "no"}, "is_causal must be a Python bool.*'no'"),
    ({"dropout_rate": 0.1, "dropout_rng": 0}, "dropout_rng must be one JAX key.*int64"),
    ({"dropout_rng": zeros(3, 2, dtype=np.uint32)}, r"one JAX key.*\(3, 2\)"),
]


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [(ValueError, *x) for x in BAD_VALUES] + [(TypeError, *x) for x in BAD_TYPES],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_refused_while_tracing(error, changes, message):
    # The fix is a sentence of its own, after the rule and the values.
    with pytest.raises(error, match=message + r".*\. [A-Z].*\."):
        jax.eval_shape(lambda: jk.dot_product_attention(**GOOD | changes))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("is_causal", True),
        ("softcap", 30.0),
        ("dropout_rate", 0.0),
        ("broadcast_dropout", True),
        ("reproducible", True),
        ("return_residual", True),
    ],
)
def test_static_options_cannot_be_traced(name, value):
    with pytest.raises(TypeError, match=f"{name} must be a Python.*traced.*static_argnames"):
        jax.eval_shape(lambda x: jk.dot_product_attention(**GOOD, **{name: x}), value)

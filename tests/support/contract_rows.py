"""The operations that the contract and sharding suites check. A new operation adds a row."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    """From floating arrays and `implementation` to a tuple of arrays."""
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple
    specs: tuple[P, ...]
    """A layout of the arguments over "data" and "model" that needs no gather."""
    result_specs: tuple[P, ...]
    custom_calls: tuple[str, ...] = ()
    """The forward calls and then any backward call, or nothing if no kernel covers the row."""
    result_dtype: object = None
    """The first result's, if not the first argument's."""
    kernel_shard: tuple[int, ...] | None = None
    """The shape that the first custom call reads under `specs`, if not the first argument's."""
    backward_shard: tuple[int, ...] | None = None
    """The same for the backward call, where that differs."""

    def shard_read_by(self, name):
        return (name.endswith("_backward") and self.backward_shard) or self.kernel_shard

    @property
    def dtype(self):
        return self.dtypes[0]

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return tuple(np.asarray(rng.standard_normal(shape)).astype(dtype) for shape, dtype in pairs)

    def bound(self, implementation):
        chosen = implementation if self.custom_calls or implementation == "xla" else None
        return functools.partial(self.function, implementation=chosen)


def both_passes(function):
    """A function of the same arguments that gives the results and every gradient."""

    def run(*arguments):
        results, vjp = jax.vjp(function, *arguments)
        return results, vjp(jax.tree.map(jnp.cos, results))

    return run


def _attention(query, key, value, scale, *, implementation):
    return jk.dot_product_attention(
        query,
        key,
        value,
        scale=0.25 + scale / 64,
        is_causal=True,
        query_offset=2,
        return_residual=True,
        implementation=implementation,
    )


def _attention_with_weights(query, key, value, bias, sinks, *, implementation):
    options = {"softcap": 5.0, "local_window_size": (4, 3), "precision": "highest"}
    out = jk.dot_product_attention(
        query, key, value, bias, sinks=sinks, implementation=implementation, **options
    )
    return (out,)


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


def _layer_norm(x, scale, bias, *, implementation):
    return jk.layer_norm(x, scale, bias, return_stats=True, implementation=implementation)


def _rms_norm(x, scale, *, implementation):
    return (jk.rms_norm(x, scale, begin_axis=-2, implementation=implementation),)


def _add_layer_norm(x, residual, input_bias, *, implementation):
    return jk.add_layer_norm(x, residual, input_bias=input_bias, implementation=implementation)


def _softmax(x, *, implementation):
    return (jk.softmax(x, where=x > -1, implementation=implementation),)


def _log_softmax(x, *, implementation):
    return (jk.log_softmax(x, 1, implementation=implementation),)


def _attention_softmax(scores, bias, scale, slopes, *, implementation):
    options = {"is_causal": True, "query_offset": 2, "implementation": implementation}
    return (jk.attention_softmax(scores, bias, scale=scale, alibi_slopes=slopes, **options),)


def _labels(x):
    # Made from an argument, they are mapped and split along with it.
    return x.argmax(-1).astype(jnp.int32)


def _cross_entropy(logits, *, implementation):
    options = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}
    return (jk.cross_entropy(logits, _labels(logits), implementation=implementation, **options),)


def _token_losses(x, weight, bias, *, implementation, reduction="none"):
    options = {"ignore_index": 1, "chunk_size": 4, "precision": "highest", "reduction": reduction}
    loss = jk.linear_cross_entropy(
        x, weight / 4, _labels(x), bias=bias, implementation=implementation, **options
    )
    return (loss,)


def _sequence_losses(x, weight, bias, *, implementation):
    mean = functools.partial(_token_losses, implementation=implementation, reduction="mean")
    return jax.vmap(mean, (0, None, None))(x, weight, bias)


def _calls(name):
    return f"jaxkern_{name}_forward", f"jaxkern_{name}_backward"


_HEADS = P("data", None, "model", None)
_TOKENS = P("data", "model")
_RESIDUALS = P("data", None, "model")
_PACKED = P(None, "data", "model")
# Split by heads, the rows of scores would have another order inside `shard_map`.
_SEQUENCES = P(None, "data")

ROWS = [
    Row(
        "attention",
        _attention,
        shapes=((2, 10, 4, 16), (2, 12, 2, 16), (2, 12, 2, 16), ()),
        dtypes=(jnp.bfloat16,) * 3 + (jnp.float32,),
        specs=(_HEADS, _HEADS, _HEADS, P()),
        result_specs=(_HEADS, _RESIDUALS),
        custom_calls=_calls("attention"),
    ),
    Row(
        "attention_with_weights",
        _attention_with_weights,
        shapes=((2, 6, 4, 5), (2, 7, 4, 5), (2, 7, 4, 5), (6, 7), (4,)),
        dtypes=(jnp.float32,) * 5,
        specs=(_HEADS, _HEADS, _HEADS, P(), P("model")),
        result_specs=(_HEADS,),
        custom_calls=_calls("attention"),
        kernel_shard=(1, 6, 2, 8),
    ),
    Row(
        "merge_attention",
        jk.merge_attention,
        shapes=((2, 3, 2, 6), (2, 3, 2)) * 2,
        dtypes=(jnp.float32,) * 4,
        specs=(_HEADS, _RESIDUALS) * 2,
        result_specs=(_HEADS, _RESIDUALS),
        custom_calls=_calls("merge_attention"),
    ),
    Row(
        "selfatt_qk",
        _selfatt_qk,
        shapes=((3, 2, 6),),
        dtypes=(jnp.float32,),
        specs=(_SEQUENCES,),
        result_specs=(_SEQUENCES,),
        custom_calls=_calls("interleaved_scores"),
        kernel_shard=(3, 1, 2, 3, 1),
    ),
    Row(
        "encdec_qk",
        _encdec_qk,
        shapes=((4, 2, 8), (4, 2, 4)),
        dtypes=(jnp.float32,) * 2,
        specs=(_SEQUENCES,) * 2,
        result_specs=(_SEQUENCES,),
        custom_calls=_calls("interleaved_scores"),
        kernel_shard=(4, 1, 2, 2, 2),
    ),
    Row(
        "selfatt_valatt",
        _selfatt_valatt,
        shapes=((3, 2, 30), (4, 3, 3)),
        dtypes=(jnp.float32,) * 2,
        specs=(_SEQUENCES, P("data")),
        result_specs=(_SEQUENCES,),
        custom_calls=_calls("interleaved_values"),
        kernel_shard=(3, 1, 2, 3, 5),
    ),
    Row(
        "encdec_valatt",
        _encdec_valatt,
        shapes=((3, 2, 32), (4, 3, 3)),
        dtypes=(jnp.bfloat16,) * 2,
        specs=(_SEQUENCES, P("data")),
        result_specs=(_SEQUENCES,),
        custom_calls=_calls("interleaved_values"),
        kernel_shard=(3, 1, 2, 2, 8),
    ),
    Row(
        "self_attention",
        _self_attention,
        shapes=((5, 2, 48), (2,)),
        dtypes=(jnp.float32,) * 2,
        specs=(_PACKED, P("model")),
        result_specs=(_PACKED,),
        custom_calls=_calls("attention"),
        kernel_shard=(5, 1, 1, 3, 8),
    ),
    Row(
        "cross_attention",
        _cross_attention,
        shapes=((3, 2, 16), (5, 2, 32), (3, 5)),
        dtypes=(jnp.float32,) * 3,
        specs=(_PACKED, _PACKED, P()),
        result_specs=(_PACKED,),
        custom_calls=_calls("attention"),
        kernel_shard=(3, 1, 1, 8),
    ),
    Row(
        "layer_norm",
        _layer_norm,
        shapes=((2, 4, 24), (24,), (24,)),
        dtypes=(jnp.bfloat16, jnp.float32, jnp.float32),
        specs=(_TOKENS, P(), P()),
        result_specs=(_TOKENS,) * 3,
        custom_calls=_calls("norm"),
    ),
    Row(
        "rms_norm",
        _rms_norm,
        shapes=((2, 4, 3, 5), (3, 5)),
        dtypes=(jnp.float32,) * 2,
        specs=(_TOKENS, P()),
        result_specs=(_TOKENS,),
        custom_calls=_calls("norm"),
        kernel_shard=(1, 2, 15),
    ),
    Row(
        "add_layer_norm",
        _add_layer_norm,
        shapes=((2, 4, 9), (2, 4, 9), (9,)),
        dtypes=(jnp.float32,) * 3,
        specs=(_TOKENS, _TOKENS, P()),
        result_specs=(_TOKENS,) * 2,
        custom_calls=_calls("norm"),
    ),
    Row(
        "add_rms_norm",
        jk.add_rms_norm,
        shapes=((2, 4, 16), (2, 4, 16), (16,)),
        dtypes=(jnp.bfloat16, jnp.float32, jnp.float32),
        specs=(_TOKENS, _TOKENS, P()),
        result_specs=(_TOKENS,) * 2,
        custom_calls=_calls("norm"),
    ),
    Row(
        "softmax",
        _softmax,
        shapes=((2, 4, 7),),
        dtypes=(jnp.float32,),
        specs=(_TOKENS,),
        result_specs=(_TOKENS,),
        custom_calls=_calls("softmax"),
    ),
    Row(
        "log_softmax",
        _log_softmax,
        shapes=((2, 5, 3, 4),),
        dtypes=(jnp.float32,),
        specs=(P("data", None, None, "model"),),
        result_specs=(P("data", None, None, "model"),),
        custom_calls=_calls("strided_softmax"),
        kernel_shard=(1, 5, 6),
    ),
    Row(
        "attention_softmax",
        _attention_softmax,
        shapes=((2, 4, 5, 7), (5, 7), (), (4,)),
        dtypes=(jnp.float32,) * 4,
        specs=(_TOKENS, P(), P(), P("model")),
        result_specs=(_TOKENS,),
        custom_calls=_calls("attention_softmax"),
    ),
    Row(
        "cross_entropy",
        _cross_entropy,
        shapes=((2, 4, 7),),
        dtypes=(jnp.bfloat16,),
        specs=(_TOKENS,),
        result_specs=(_TOKENS,),
        custom_calls=_calls("cross_entropy"),
        result_dtype=jnp.float32,
    ),
    Row(
        "linear_cross_entropy",
        _token_losses,
        shapes=((2, 12, 8), (11, 8), (11,)),
        dtypes=(jnp.float32,) * 3,
        specs=(_TOKENS, P(), P()),
        result_specs=(_TOKENS,),
        custom_calls=("jaxkern_cross_entropy_forward",),
        kernel_shard=(2, 11),
    ),
    Row(
        "linear_cross_entropy_mean",
        _sequence_losses,
        shapes=((2, 4, 8), (11, 8), (11,)),
        dtypes=(jnp.float32,) * 3,
        specs=(P("data"), P(), P()),
        result_specs=(P("data"),),
        custom_calls=("jaxkern_cross_entropy_forward",),
        kernel_shard=(1, 4, 11),
    ),
]
# These import `Row` from here, so they come last.
for _family in ("pointwise", "cache", "quantized"):
    ROWS += importlib.import_module(f"contract_rows_{_family}").ROWS


def _rows(on_gpu):
    marks = {True: (), False: pytest.mark.host}
    rows = [pytest.param(x, id=x.name, marks=marks[on_gpu(x)]) for x in ROWS]
    return pytest.mark.parametrize("row", rows)


every_row = _rows(lambda row: bool(row.custom_calls))
# For rules that ask nothing new of a kernel. These two have an adapter and aliases between them.
every_row_few_on_gpu = _rows(lambda row: row.name in ("attention", "append_kv"))
rows_with_kernels = pytest.mark.parametrize(
    "row", [x for x in ROWS if x.custom_calls], ids=lambda row: row.name
)

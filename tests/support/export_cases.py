"""The programs whose `jax.export` artifacts are kept in `exports/`.

Together they use every custom call with every buffer and attribute. A stored artifact is never
rewritten or deleted: a new call, buffer or attribute gets a new case.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

FOLDER = Path(__file__).parents[1] / "exports"


@dataclasses.dataclass(frozen=True)
class Case:
    function: Callable
    arrays: dict
    """The traced arguments. `_Random` stands for floats."""
    options: dict = dataclasses.field(default_factory=dict)
    has_backward: bool = True

    def arguments(self):
        rng = np.random.default_rng(0)

        def make(x):
            return rng.normal(size=x.shape).astype(x.dtype) if isinstance(x, _Random) else x

        return {name: make(x) for name, x in self.arrays.items()}

    def program(self, implementation):
        """Gives the results, and the gradient of every floating argument."""
        function = functools.partial(self.function, **self.options, implementation=implementation)

        def run(arrays):
            if not self.has_backward:
                return function(**arrays)
            floats = {k: x for k, x in arrays.items() if isinstance(self.arrays[k], _Random)}
            results, vjp = jax.vjp(lambda floats: function(**arrays | floats), floats)
            # A forward pass that is not differentiated has fewer results.
            return function(**arrays), vjp(jax.tree.map(_cotangent, results))

        return jax.jit(run)

    def export(self):
        checks = jk.export_checks()
        exporter = jax.export.export(
            self.program("cuda"), platforms=["cuda"], disabled_checks=checks
        )
        return exporter(self.arguments())


def _cotangent(result):
    """Irregular values, since a norm's or a rotation's gradient along its own result is zero."""
    index = jnp.arange(1, result.size + 1).reshape(result.shape)
    return ((index * index % 61 - 30) / 16).astype(result.dtype)


_Random = jax.ShapeDtypeStruct
_inference = functools.partial(Case, has_backward=False)


def _bf16(*shape):
    return _Random(shape, jnp.bfloat16)


def _f32(*shape):
    return _Random(shape, jnp.float32)


def _ints(*values):
    return np.array(values, np.int32)


def _mask(*shape):
    return np.arange(np.prod(shape)).reshape(shape) % 5 != 3


def _ring(query, key, value, **options):
    """The members share one device."""
    member = functools.partial(jk.ring_attention, axis_name="ring", **options)
    return jax.vmap(member, axis_name="ring")(query, key, value)


def _quantize(weight, **options):
    quantized = jk.quantize(weight, **options)
    return quantized.values, quantized.scales


def _weight(rows, group_size):
    values = (np.arange(rows * 16).reshape(rows, 16) % 255 - 127).astype(np.int8)
    return {"values": values, "scales": _f32(-(-rows // group_size), 16)}


def _dequantize(values, scales, *, group_size, **options):
    weight = jk.QuantizedWeight(values, scales, group_size=group_size, dtype=jnp.bfloat16)
    return jk.dequantize(weight, **options)


def _quantized_linear(x, values, scales, *, group_size, **options):
    weight = jk.QuantizedWeight(values, scales, group_size=group_size, dtype=jnp.bfloat16)
    return jk.inference.linear(x, weight, **options)


_GROUPED = {"query": _bf16(2, 12, 4, 16), "key": _bf16(2, 16, 2, 16), "value": _bf16(2, 16, 2, 8)}
_QKV = {"qkv": _bf16(8, 2, 48)}
_Q_KV = {"q": _bf16(6, 2, 16), "kv": _bf16(8, 2, 32)}
_ROWS = _bf16(2, 3, 32)
_HEADS = _bf16(2, 3, 4, 16)
_CACHES = dict.fromkeys(("key_cache", "value_cache"), _bf16(2, 8, 2, 16))
_PAGES = dict.fromkeys(_CACHES, _bf16(5, 4, 2, 16)) | {"page_table": _ints([3, 0], [1, 4])}
_NEW = dict.fromkeys(("key", "value"), _bf16(2, 3, 2, 16)) | {"past_lengths": _ints(4, 1)}
_STEP = {"qkv": _bf16(2, 3, 128), "past_lengths": _ints(4, 2)}
_RAGGED = {"new_lengths": _ints(3, 2), "starts": _ints(1, 0)}
# Enough queries for the dense kernels, which then need the live slots gathered.
_PROMPT = {"query": _bf16(1, 72, 32, 8), "lengths": _ints(90), "starts": _ints(3)}
_LOSS = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 0.01}

CASES = {
    "attention": Case(jk.dot_product_attention, _GROUPED, {"is_causal": True, "query_offset": 4}),
    "attention_options": Case(
        jk.dot_product_attention,
        _GROUPED
        | {
            "bias": _bf16(1, 4, 12, 16),
            "mask": _mask(2, 1, 12, 16),
            "scale": _f32(),
            "query_offset": _ints(4, 0),
            "query_seq_lengths": _ints(12, 9),
            "key_value_seq_lengths": _ints(16, 11),
            "segment_ids": (_ints(*[[0] * 5 + [1] * 7] * 2), _ints(*[[0] * 7 + [1] * 9] * 2)),
            "alibi_slopes": _f32(4),
            "sinks": _f32(4),
            "dropout_rng": np.array([1, 2], np.uint32),
        },
        {
            "local_window_size": (6, 2),
            "softcap": 5.0,
            "dropout_rate": 0.25,
            "reproducible": True,
            "return_residual": True,
        },
    ),
    "attention_float32": Case(
        jk.dot_product_attention,
        dict.fromkeys(_GROUPED, _f32(1, 8, 2, 8)),
        {"precision": "highest"},
    ),
    "attention_low_parts": Case(jk.dot_product_attention, _GROUPED, {"softcap": 5.0}),
    "ring_attention": Case(_ring, dict.fromkeys(_GROUPED, _bf16(2, 8, 2, 16)), {"is_causal": True}),
    "self_attention": Case(jk.interleaved.self_attention, _QKV, {"heads": 2}),
    "cross_attention": Case(jk.interleaved.cross_attention, _Q_KV, {"heads": 2}),
    "merge_attention": Case(
        jk.merge_attention,
        {
            "out_a": _HEADS,
            "residual_a": _f32(2, 3, 4),
            "out_b": _HEADS,
            "residual_b": _f32(2, 3, 4),
        },
    ),
    "selfatt_qk": Case(jk.interleaved.selfatt_qk, _QKV, {"heads": 2}),
    "encdec_qk": Case(jk.interleaved.encdec_qk, _Q_KV, {"heads": 2}),
    "selfatt_valatt": Case(
        jk.interleaved.selfatt_valatt, _QKV | {"weights": _bf16(4, 8, 8)}, {"heads": 2}
    ),
    "encdec_valatt": Case(
        jk.interleaved.encdec_valatt, {"kv": _Q_KV["kv"], "weights": _bf16(4, 6, 8)}, {"heads": 2}
    ),
    "layer_norm": Case(
        jk.layer_norm, {"x": _ROWS, "scale": _f32(32), "bias": _f32(32)}, {"return_stats": True}
    ),
    "rms_norm": Case(jk.rms_norm, {"x": _ROWS}),
    "add_layer_norm": Case(
        jk.add_layer_norm, {"x": _ROWS, "residual": _f32(2, 3, 32), "input_bias": _f32(32)}
    ),
    "add_rms_norm": Case(jk.add_rms_norm, {"x": _ROWS, "residual": _ROWS, "scale": _f32(32)}),
    "softmax": Case(jk.softmax, {"x": _ROWS, "where": _mask(3, 32)}),
    "log_softmax": Case(jk.log_softmax, {"x": _ROWS}),
    "strided_softmax": Case(jk.softmax, {"x": _ROWS, "where": _mask(3, 32)}, {"axis": 1}),
    "attention_softmax": Case(
        jk.attention_softmax,
        {"scores": _HEADS},
        {"scale": 0.5, "query_offset": 2, "local_window_size": (3, 1)},
    ),
    "attention_softmax_options": Case(
        jk.attention_softmax,
        {
            "scores": _HEADS,
            "bias": _f32(4, 16),
            "mask": _mask(4, 16),
            "scale": _f32(),
            "query_offset": _ints(2, 5),
            "alibi_slopes": _f32(3),
        },
        {"is_causal": True},
    ),
    "cross_entropy": Case(
        jk.cross_entropy,
        {"logits": _ROWS, "labels": _ints([0, 1, 31], [7, 7, 2])},
        _LOSS | {"softcap": 5.0},
    ),
    "cross_entropy_class_count": Case(
        jk.cross_entropy, {"logits": _ROWS, "labels": _ints([0, 1, 31], [7, 7, 2])}, _LOSS
    ),
    "linear_cross_entropy": Case(
        jk.linear_cross_entropy,
        {"x": _ROWS, "weight": _bf16(16, 32), "labels": _ints([0, 1, 15], [7, 7, 2])},
        _LOSS,
    ),
    "bias_activation": Case(
        jk.bias_activation, {"x": _ROWS, "bias": _f32(32)}, {"activation": "gelu_tanh"}
    ),
    "relu": Case(jk.bias_activation, {"x": _ROWS}, {"activation": "relu"}),
    "gated_activation": Case(
        jk.gated_activation, {"gate": _ROWS, "up": _ROWS}, {"activation": "silu"}
    ),
    "gated_activation_packed": Case(
        jk.gated_activation,
        {"gate": _ROWS, "bias": _f32(32)},
        {"activation": "gelu", "gate_first": True},
    ),
    "rope": Case(jk.rope, {"x": _HEADS, "positions": _ints(0, 7, 1000)}),
    "rope_learned": Case(
        jk.rope,
        {"x": _HEADS, "positions": _f32(2, 3), "frequencies": _f32(4)},
        {"rotary_dim": 8, "interleaved": True},
    ),
    "rope_qkv": Case(
        jk.rope_qkv,
        {"qkv": _bf16(2, 3, 64), "positions": _ints(0, 7, 1000), "frequencies": _f32(4)},
        {"heads": 4, "key_heads": 2, "groups": 2},
    ),
    "residual_add_bias": _inference(
        jk.inference.residual_add_bias,
        dict.fromkeys(("hidden", "residual", "attention"), _ROWS)
        | dict.fromkeys(("attention_bias", "bias"), _f32(32)),
        {"layout": "pre_norm", "shards": 2},
    ),
    "moe_mix_per_feature": _inference(
        jk.inference.moe_residual_mix,
        dict.fromkeys(("residual", "mlp_output"), _ROWS)
        | dict.fromkeys(("residual_weight", "mlp_weight"), _f32(32)),
    ),
    "moe_mix_per_token": _inference(
        jk.inference.moe_residual_mix,
        dict.fromkeys(("residual", "mlp_output"), _ROWS)
        | dict.fromkeys(("residual_weight", "mlp_weight"), _f32(2, 3, 1)),
    ),
    "append_kv": _inference(jk.append_kv, _CACHES | _NEW),
    "append_kv_paged": _inference(jk.append_kv, _PAGES | _NEW | {"new_lengths": _ints(3, 2)}),
    "decode_attention": _inference(
        jk.decode_attention, _CACHES | {"query": _HEADS, "lengths": _ints(8, 5)}
    ),
    "decode_attention_options": _inference(
        jk.decode_attention,
        _PAGES
        | _RAGGED
        | {"query": _HEADS, "lengths": _ints(8, 5), "scale": _f32()}
        | dict.fromkeys(("alibi_slopes", "sinks"), _f32(4)),
        {"local_window_size": (4, 0), "softcap": 5.0, "return_residual": True},
    ),
    "prompt": _inference(jk.decode_attention, _PROMPT | dict.fromkeys(_CACHES, _bf16(1, 96, 2, 8))),
    "prompt_paged": _inference(
        jk.decode_attention,
        _PROMPT | dict.fromkeys(_CACHES, _bf16(4, 32, 2, 8)) | {"page_table": _ints([2, 0, 3])},
    ),
    "cached_attention": _inference(
        jk.inference.cached_attention, _CACHES | _STEP, {"heads": 4, "rotary_dim": 16}
    ),
    "cached_attention_options": _inference(
        jk.inference.cached_attention,
        _PAGES | _STEP | _RAGGED | {"rope_frequencies": _f32(4)},
        {"heads": 4, "rotary_dim": 8, "rope_interleaved": True},
    ),
    "cached_attention_groups": _inference(
        jk.inference.cached_attention, _PAGES | _STEP, {"heads": 4, "groups": 2, "rotary_dim": 8}
    ),
    "quantize": _inference(_quantize, {"weight": _bf16(64, 16)}, {"group_size": 32}),
    "quantize_short_group": _inference(_quantize, {"weight": _bf16(40, 16)}, {"group_size": 32}),
    "dequantize": _inference(_dequantize, _weight(64, 32), {"group_size": 32}),
    "dequantize_short_group": _inference(_dequantize, _weight(40, 32), {"group_size": 32}),
    "quantized_matmul": _inference(
        _quantized_linear, _weight(64, 32) | {"x": _bf16(3, 64)}, {"group_size": 32}
    ),
    "quantized_matmul_options": _inference(
        _quantized_linear,
        _weight(40, 32) | {"x": _bf16(3, 40), "bias": _f32(16)},
        {"group_size": 32, "activation": "silu"},
    ),
}

"""Small calls at ragged sizes that between them reach every kernel, for the checks of safety.

Each name says which variant its sizes choose on an H100. A new kernel or variant adds a call.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import kernel_problems as make
from attention_options import EVERY_OPTION
from kernel_problems import BF16, F16, F32, F64, Problem


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    function: Callable
    arguments: tuple
    is_repeatable: bool


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    draw: Callable[[], Problem]
    paths: tuple[str, ...]

    def for_each_pass(self, implementation, run):
        """`run` gives a pass's results. In a program of its own, a pass shares no workspace."""
        problem = self.draw()
        forward = functools.partial(problem.forward, implementation=implementation)
        with jax.enable_x64(any(x.dtype == F64 for x in jax.tree.leaves(problem.arrays))):
            arrays = jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), problem.arrays)
            results, vjp = run(Pass("forward", forward, (arrays,), True))
            if vjp is not None:
                cotangents = jax.tree.map(lambda x: make.normal(x.shape, x.dtype, seed=1), results)
                arguments, is_repeatable = (vjp, cotangents), not problem.sums_in_any_order
                run(Pass("backward", lambda vjp, x: vjp(x), arguments, is_repeatable))


CALLS = {}


def _add(name, draw, *arguments, paths=("default",), **options):
    assert name not in CALLS
    CALLS[name] = Call(name, functools.partial(draw, *arguments, **options), paths)


# For calls that JAXKERN_PORTABLE=1 sends to other kernels.
_both = functools.partial(_add, paths=("default", "portable"))
_ALL = " ".join(x for x in EVERY_OPTION if x not in ("bias", "reproducible"))
_LENGTHS = "query_lengths key_lengths"
_PAST = [0, 38, 17, 40]  # The last sequence does not fit.

_both("attention_one_token", make.attention, 1, 1, 8)
_both("attention_64", make.attention, 131, 531, 64, "causal", H=1)
_both("attention_80", make.attention, 65, 197, 80, dtype=F16)
_both("attention_128", make.attention, 197, 259, 128, "offset", H=1)
_both("attention_192", make.attention, 131, 203, 192, "causal", E=128, H=1)
_both("attention_256", make.attention, 67, 171, 256, H=1, dtype=F16)
_both("attention_odd_heads", make.attention, 33, 47, 5, "scale sinks", E=100)
_both("attention_three_consumers_many_tiles", make.attention, 131, 19, 24, B=67, K=2)
_both("attention_many_tiles", make.attention, 17, 23, 104, "key_lengths", B=67, K=2)
_both("attention_lengths", make.attention, 197, 259, 128, f"{_LENGTHS} window", H=1)
_both("attention_split_key_sums", make.attention, 131, 67, 72, B=1, H=6)
_add("attention_split_keys_64", make.attention, 17, 3001, 40, E=56, B=1, dtype=F16)
_add("attention_split_keys_128", make.attention, 1, 3001, 128, "key_lengths sinks reproducible")
_add("attention_split_keys_masked", make.attention, 33, 2101, 256, "mask", B=1, H=1)
_add(
    "attention_split_keys_staged_bias", make.attention, 33, 2101, 64, bias=("11TS", BF16), B=1, H=1
)
_both("attention_options_64", make.attention, 131, 261, 64, _ALL, bias=("1HTS", F32), dtype=F16)
_both("attention_options_128", make.attention, 67, 261, 120, _ALL, bias=("B11S", BF16))
_both("attention_options_256", make.attention, 67, 133, 200, _ALL, bias=("11T1", F32))
_both("attention_segments", make.attention, 261, 261, 64, "segments causal", H=1)
_both("attention_staged_bias_64", make.attention, 131, 395, 64, bias=("11TS", BF16), H=1)
_both("attention_staged_bias_128", make.attention, 131, 133, 128, _ALL, bias=("BHTS", BF16))
_both("attention_reproducible_64", make.attention, 131, 395, 56, "reproducible", H=1, dtype=F16)
_both("attention_reproducible_128", make.attention, 197, 261, 128, "reproducible causal")
_both("attention_reproducible_256", make.attention, 67, 133, 256, "reproducible")
_both(
    "attention_reproducible_options",
    *(make.attention, 131, 133, 64, f"reproducible {_ALL}"),
    bias=("1HTS", BF16),
)
_add("attention_tf32_64", make.attention, 131, 133, 40, "causal", dtype=F32)
_add("attention_tf32_128", make.attention, 67, 69, 128, _ALL, bias=("1HTS", F32), dtype=F32)
_add("attention_tf32_256", make.attention, 35, 37, 256, dtype=F32)
for _size in (64, 96, 136):
    _add(
        f"attention_float32_{_size}", make.attention, 67, 69, _size, dtype=F32, precision="highest"
    )

_both("interleaved_self_attention", make.interleaved, "self_attention", 131, 131, 64, BF16)
_both("interleaved_cross_attention", make.interleaved, "cross_attention", 33, 133, 72, F16)
_add("interleaved_self_scores", make.interleaved, "selfatt_qk", 136, 136, 72, BF16)
_add("interleaved_cross_scores", make.interleaved, "encdec_qk", 67, 131, 5, F32)
_add("interleaved_self_values", make.interleaved, "selfatt_valatt", 131, 131, 81, F16)
_add(
    "interleaved_cross_values", make.interleaved, "encdec_valatt", 33, 68, 20, F32, precision="high"
)

for _size, _dtype in ((264, BF16), (12, F16), (66, F32), (31, BF16)):
    _add(f"merge_{_size}", make.merge, _size, _dtype)

_add("norm_one_element", make.norm, "layer_norm", (1, 1), BF16)
_add("norm_narrow", make.norm, "layer_norm", (67, 33), BF16, return_stats=True)
_add("norm_whole_vectors", make.norm, "rms_norm", (37, 1000), F16)
_add("norm_mixed_types", make.norm, "add_layer_norm", (19, 1001), BF16, residual=F32)
_add("norm_float64", make.norm, "add_rms_norm", (11, 515), F64)
_add("norm_many_batches", make.norm, "layer_norm", (70_001, 9), BF16)
_add("norm_mapped_weights", make.mapped_norm, (3, 21, 77), F16)
_both("norm_one_row", make.norm, "add_rms_norm", (1, 8200), BF16)
_both("norm_cluster", make.norm, "layer_norm", (5, 12_289), BF16)
_both("norm_pieces", make.norm, "rms_norm", (3, 70_001), BF16)

_add("softmax_narrow", make.softmax, "softmax", (67, 7), F16, mask=(67, 7))
_add("softmax_whole_vectors", make.softmax, "log_softmax", (37, 1000), BF16)
_add("softmax_mixed_types", make.softmax, "softmax", (19, 1001), BF16, out=F32)
_add("softmax_float64", make.softmax, "log_softmax", (11, 515), F64, mask=(515,))
_both("softmax_cluster", make.softmax, "softmax", (3, 12_289), BF16)
_both("softmax_largest_cluster", make.softmax, "log_softmax", (2, 70_001), F32)
_add("softmax_of_scores", make.scores, (2, 3, 19, 133), BF16, (19, 133), (133,), alibi=True)
_add("softmax_causal", make.scores, (1, 2, 67, 1031), F16, is_causal=True, query_offset=500)
_add("strided_softmax_8", make.softmax, "softmax", (3, 67, 40), BF16, axis=1)
_add("strided_softmax_4", make.softmax, "log_softmax", (3, 21, 100), F32, (21, 1), axis=1)
_add("strided_softmax_1", make.softmax, "softmax", (5, 131, 3), F16, (5, 131, 3), axis=1)
_add("strided_softmax_float64", make.softmax, "softmax", (2, 33, 5), F64, axis=1)
_add("strided_softmax_pieces", make.softmax, "log_softmax", (2, 6301, 3), BF16, axis=1)

_add("loss_narrow", make.loss, (67, 11), F32, label_smoothing=0.1, z_loss=0.01, softcap=8.0)
_add("loss_bad_labels", make.bad_labels, (19, 1001), F16)
_add("loss_pieces", make.loss, (5, 50_257), BF16)
_both("loss_with_gradient_in_place", make.linear_loss, (5, 8), 70_001, F32)

_add("activation_narrow", make.activation, (37, 1001), BF16)
_add("activation_float32", make.activation, (19, 77), F32, "gelu")
_add("activation_two_passes_of_sums", make.activation, (4001, 3), F16, "relu")
_add("activation_several_lines", make.activation, (4201, 1001), BF16, "silu")
_add("gated_apart", make.gated, (37, 1001), BF16)
_add("gated_packed", make.packed, (37, 264), F16)
_add("gated_packed_odd", make.packed, (19, 77), BF16, gate_first=True)
_add("residual_add_bias", make.residual, (37, 1001), BF16, "parallel", residual=F32)
_add("moe_residual_mix", make.mix, (19, 77), F16, per_token=(True, False))
_add("rope_halves", make.rope, (2, 67, 5, 128), BF16)
_add("rope_odd", make.rope, (3, 401, 3, 7), F16, rotary_dim=4, interleaved=True)
_add("rope_learned", make.rope, (2, 19, 3, 20), F32, frequencies=F32)
_add("rope_qkv_vectors", make.rope_qkv, (2, 67), (6, 2, 72), BF16, groups=2)
_add("rope_qkv_odd", make.rope_qkv, (3, 401), (3, 1, 7), F16, rotary_dim=4)

_add("append_16_bytes", make.append, 2, 64, BF16, page_size=16)
_add("append_4_bytes", make.append, 3, 5, F32)
_add("append_2_bytes", make.append, 1, 7, F16, page_size=3)
_add("decode_64", make.decode, [1, 301, 0, 17])
_add("decode_128_paged", make.decode, [131, 5, 777], T=3, H=14, D=128, page_size=16)
_add("decode_256", make.decode, [67, 200], D=256, dtype=F16, starts=[3, 190], softcap=3.0)
_add("decode_odd_head", make.decode, [33, 90], D=21, page_size=3, local_window_size=40)
_add("decode_float32_128", make.decode, [33, 90], T=2, D=72, dtype=F32, new_lengths=[0, 2])
_add("decode_float32_256", make.decode, [33, 90], D=200, dtype=F32, page_size=7)
_add("decode_one_long_sequence", make.decode, [3001], H=2, K=1, D=40)
_add("decode_bad_lengths_and_pages", make.bad_decode)
_both("decode_prompt", make.decode, [131, 200], T=129, H=8, D=24, page_size=16, starts=[1, 50])
_add("cached_attention_vectors", make.cached, _PAST, 64, BF16, page_size=8, rotary_dim=32)
_add("cached_attention_groups", make.cached, _PAST, 24, F16, groups=2, rotary_dim=16)
_add("cached_attention_odd", make.cached, _PAST, 11, F32, rotary_dim=6, rope_interleaved=True)

_add("quantize_vectors", make.quantize, (2, 131, 264), BF16, 128)
_add("quantize_odd", make.quantize, (67, 33), F32, 5)
_add("dequantize_vectors", make.dequantize, (2, 131, 264), F16, 128)
_add("dequantize_odd", make.dequantize, (67, 33), F32, 5)
_both("int8_1_token", make.product, 1, 1088, 272, 128, BF16)
_both("int8_16_tokens", make.product, 16, 521, 131, 48, F16, activation="gelu")
_both("int8_31_tokens", make.product, 31, 300, 144, 32, F32)
_both("int8_64_tokens", make.product, 64, 1088, 144, 64, BF16, activation="silu")
_both("int8_67_tokens_unsplit", make.product, 67, 128, 77, 128, F16)
_add("int8_small_groups", make.product, 3, 67, 5, 1, F32)

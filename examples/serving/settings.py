"""A checkpoint's config as transformers completes it. Refuses what the model does not implement."""

import math
from collections.abc import Collection
from typing import Any

import transformers

from serving import InputError, blaming
from serving.checkpoint import Checkpoint

Settings = dict[str, Any]

_COUNTS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    *("n_embd", "n_inner", "n_layer", "n_head", "n_positions"),
)
_NUMBERS = ("rms_norm_eps", "layer_norm_epsilon")
_SECTIONS = ("rope_parameters", "rope_scaling", "quantization_config")
# transformers acts on each of these, and the model implements only this value.
_FIXED = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "transformers_weights": None,
    "swiglu_limit": 7,
    "swiglu_alpha": 1.702,
}


def _positive(settings: Settings, key: str, kinds: tuple[type, ...], rule: str) -> Any:
    value = settings.get(key)
    if type(value) not in kinds or not 0 < value < math.inf:
        raise InputError(f"{key} in config.json must be a positive {rule}, got {value!r}")
    return value


def count(settings: Settings, key: str) -> int:
    return _positive(settings, key, (int,), "integer")


def number(settings: Settings, key: str) -> float:
    return _positive(settings, key, (int, float), "number")


def choice(key: str, value: Any, supported: Collection[Any], of: str = "architecture") -> Any:
    if value not in list(supported):
        only = ", ".join(map(str, supported))
        raise InputError(f"unsupported {of}: {key} is {value}; supported: {only}")
    return value


def _check_values(written: Settings) -> None:
    """transformers accepts some impossible values, and fails on others without naming them."""
    for key, value in written.items():
        if key in _FIXED:
            choice(key, value, [_FIXED[key]])
        elif value is None:
            continue
        elif key in _COUNTS:
            count(written, key)
        elif key in _NUMBERS:
            number(written, key)
        elif key in _SECTIONS and not isinstance(value, dict):
            raise InputError(f"{key} in config.json must be a JSON object, got {value!r}")


def read_settings(checkpoint: Checkpoint, model_types: Collection[str]) -> Settings:
    written = checkpoint.json("config.json")
    choice("model_type", written.get("model_type", "missing"), model_types)
    _check_values(written)
    with blaming(f"transformers cannot read {checkpoint.path('config.json')}"):
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return config.to_dict()

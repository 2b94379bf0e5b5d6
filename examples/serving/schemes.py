"""Reads a `quantization_config`, and imports the matrices that it describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jaxkern as jk
from serving import InputError
from serving.settings import Settings, choice

W = jk.QuantizedWeight


class Scheme(NamedTuple):
    """The names of tensors end in the names of the importer's arguments."""

    importer: Callable[..., jk.QuantizedWeight]
    required: tuple[str, ...]  # A layer that lacks the first was left in floats.
    optional: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


def _choice(config: Settings, key: str, *supported: Any, default: Any = None) -> Any:
    return choice(key, config.get(key, default), supported, "quantization")


def _section(key: str, value: Any) -> Settings:
    if not isinstance(value, dict):
        raise InputError(f"{key} in config.json must be a JSON object, got {value!r}")
    return value


def _group_size(size: Any) -> tuple[str, int | None]:
    if size is not None and (type(size) is not int or not (size > 0 or size == -1)):
        raise InputError(f"group_size in config.json must be positive or -1, got {size!r}")
    return "group_size", size


def _from_gptq(
    *, qzeros: np.ndarray, version: int, borrows: bool, **arguments: Any
) -> jk.QuantizedWeight:
    # GPTQModel subtracts version 1's ones from whole words, so a 0 borrows from its neighbour.
    if version == 1 and borrows and qzeros.dtype == np.int32:
        weight = W.from_gptq(**arguments, qzeros=qzeros + np.int32(0x11111111), version=2)
    else:
        weight = W.from_gptq(**arguments, qzeros=qzeros, version=version)
    # A symmetric layer's zero points are all 8, so they show a config with the wrong version.
    misread, actual = (9, "gptq_v2") if version == 1 else (7, "gptq")
    if (np.asarray(weight.zero_points) == misread).all():
        raise InputError(
            f"its zero points are all {misread} instead of 8; "
            f"set checkpoint_format in config.json to {actual}"
        )
    return weight


def _require_unrotated(config: Settings) -> None:
    """GPTQModel's rotation needs a Hadamard transform of activations, and no tensor shows it."""
    _choice(config, "rotation", None)
    if isinstance(config.get("meta"), dict):
        _choice(config["meta"], "rotation", None)


def _gptq(config: Settings) -> Scheme:
    _choice(config, "bits", 4)
    _choice(config, "is_marlin_format", False, default=False)
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    version = 1 if _choice(config, key, "gptq", "gptq_v2", default="gptq") == "gptq" else 2
    required = ("qweight", "qzeros", "scales", *["g_idx"] * bool(config.get("desc_act")))
    borrows = "gptqmodel:" in str(config.get("meta")).lower()  # It lists the quantizer there.
    options = _group_size(config.get("group_size", 128)), ("version", version), ("borrows", borrows)
    return Scheme(_from_gptq, required, ("g_idx",), options)


def _awq(config: Settings) -> Scheme:
    _choice(config, "bits", 4, default=4)
    _choice(config, "zero_point", True, default=True)
    version = "llm-awq" if config.get("backend") == "llm-awq" else config.get("version")
    version = str(version or config.get("format", "gemm")).lower()
    choice("version", version, ["gemm"], "quantization")
    options = (_group_size(config.get("group_size", 128)),)
    return Scheme(W.from_awq, ("qweight", "qzeros", "scales"), options=options)


def _compressed_group(group: Settings) -> Scheme:
    _choice(group, "format", None, "pack-quantized")
    _choice(group, "input_activations", None)
    _choice(group, "output_activations", None)
    weights = _section("weights", group.get("weights"))
    _choice(weights, "type", "int", default="int")
    _choice(weights, "num_bits", 4, default=8)
    _choice(weights, "strategy", "group", "channel", default="group")
    required = ["weight_packed", "weight_scale", "weight_shape"]
    required += ["weight_zero_point"] * (not weights.get("symmetric", True))
    required += ["weight_g_idx"] * (weights.get("actorder") in (True, "group", "dynamic"))
    options = (_group_size(weights.get("group_size")),)
    return Scheme(W.from_compressed_tensors, tuple(required), ("weight_g_idx",), options)


def _compressed_tensors(config: Settings) -> Scheme:
    _choice(config, "format", "pack-quantized")
    _choice(config, "kv_cache_scheme", None)
    for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        if config.get(key) and _section(key, config[key]).get("format") != "dense":
            raise InputError(f"unsupported quantization: it has a {key}")
    groups = _section("config_groups", config.get("config_groups"))
    schemes = {_compressed_group(_section(name, group)) for name, group in groups.items()}
    if len(schemes) != 1:
        raise InputError(f"unsupported quantization: config_groups has {len(schemes)} schemes")
    return schemes.pop()


def _fp8(config: Settings) -> Scheme:
    _choice(config, "weight_block_size", [128, 128])
    _choice(config, "fmt", "e4m3", default="e4m3")
    _choice(config, "expert_dtype", "fp8", default="fp8")
    _choice(config, "activation_scheme", "dynamic", default="dynamic")
    return Scheme(W.from_fp8_blocks, ("weight_scale_inv", "weight"))


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors, "fp8": _fp8}


def read_scheme(settings: Settings) -> Scheme | None:
    if settings.get("quantization_config") is None:
        return None
    config = settings["quantization_config"]
    # The other methods have no common layout for gpt-oss's fused experts, nor MXFP4 for the rest.
    methods = ["mxfp4"] if settings["model_type"] == "gpt_oss" else _METHODS
    key = f"quant_method for {settings['model_type']}"
    method = choice(key, config.get("quant_method"), methods, "quantization")
    if method == "mxfp4":
        return Scheme(W.from_mxfp4, ("blocks", "scales"))
    _require_unrotated(config)
    return _METHODS[method](config)

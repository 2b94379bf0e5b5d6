"""The files of a Hugging Face checkpoint, from a folder or from the hub."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, which safetensors asks for by name.
import numpy as np
import safetensors

from serving import InputError

_SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """Weights are downloaded only when asked for, so that a refusal costs no gigabytes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = self._fetch(_SETTINGS)
        self.config = self.settings("config.json", required=True)

    def _fetch(self, patterns: list[str]) -> Path:
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder
        missing = f"cannot find the checkpoint {self.name}: it is not a folder"
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=patterns))
        except huggingface_hub.errors.HFValidationError:
            raise InputError(f"{missing}, nor a name on the hub such as owner/model") from None
        except OSError as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{missing}, and asking the hub failed with: {reason}") from None

    def path(self, file: str) -> Path:
        if not (self.folder / file).is_file():
            raise InputError(f"the checkpoint {self.name} has no {file}")
        return self.folder / file

    def settings(self, file: str, *, required: bool = False) -> dict[str, Any]:
        if not required and not (self.folder / file).is_file():
            return {}
        try:
            settings = json.loads(self.path(file).read_bytes())
        except ValueError as error:
            raise InputError(f"{self.path(file)} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise InputError(f"{self.path(file)} holds no JSON object")
        return settings

    def stop_tokens(self) -> list[int]:
        stops = (self.config | self.settings("generation_config.json")).get("eos_token_id")
        stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
        if not all(isinstance(stop, int) for stop in stops):
            raise InputError(f"eos_token_id in {self.name} must hold integers, got {stops}")
        return stops

    def tensors(self) -> "Tensors":
        self.folder = self._fetch([_WEIGHTS, _INDEX, "model-*.safetensors"])
        shards = self.settings(_INDEX).get("weight_map", {})
        if not isinstance(shards, dict):
            raise InputError(f"weight_map in {self.path(_INDEX)} must give each tensor's file")
        files = sorted(set(map(str, shards.values()))) or [_WEIGHTS]
        return Tensors([self.path(file) for file in files])


class Tensors:
    """Reads one tensor at a time. Names lose the prefix that only some checkpoints have."""

    def __init__(self, paths: list[Path]) -> None:
        self._places = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise InputError(f"cannot read {path}: {error}") from None
            for key in file.keys():  # noqa: SIM118  It is no dict.
                self._places[key.removeprefix("transformer.").removeprefix("model.")] = file, key

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read(self, name: str, *shape: int) -> np.ndarray:
        if name not in self:
            raise InputError(f"config.json calls for the tensor {name}, which the weights lack")
        file, key = self._places[name]
        if (dtype := file.get_slice(key).get_dtype()) not in _FLOATS:
            raise InputError(f"{key} is stored as {dtype}; supported: {', '.join(_FLOATS)}")
        tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise InputError(f"{key} has the shape {tensor.shape}, but config.json implies {shape}")
        return tensor

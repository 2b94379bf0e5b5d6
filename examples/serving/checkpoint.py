"""The files of a Hugging Face checkpoint, from a folder or from the hub."""

import json
import math
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors
import transformers

from serving import InputError, blaming

_GENERATION = "generation_config.json"
_SETTINGS = [
    "config.json",
    _GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
_TEMPLATES = ["chat_template.jinja", "additional_chat_templates/*.jinja"]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_DTYPES = _FLOATS | {"I32": np.int32, "I64": np.int64, "U8": np.uint8, "U32": np.uint32}
_DTYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


class Checkpoint:
    """Weights are downloaded only when asked for, so that a refusal costs no gigabytes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_local = Path(name).expanduser().is_dir()
        self.folder = self._fetch(_SETTINGS + _TEMPLATES)
        # transformers would not say which of its files is damaged.
        for file in _SETTINGS:
            if (self.folder / file).is_file():
                self.json(file)
        for pattern in _TEMPLATES:
            for path in self.folder.glob(pattern):
                _read_text(path)

    def _fetch(self, patterns: list[str]) -> Path:
        if self.is_local:
            return Path(self.name).expanduser()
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

    def json(self, file: str) -> dict[str, Any]:
        try:
            settings = json.loads(_read_text(self.path(file)))
        except ValueError as error:
            raise InputError(f"{self.path(file)} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise InputError(f"{self.path(file)} holds no JSON object")
        return settings

    def stop_tokens(self) -> list[int]:
        file = _GENERATION if (self.folder / _GENERATION).is_file() else "config.json"
        with blaming(f"transformers cannot read {self.path(file)}"):
            stops = transformers.GenerationConfig.from_pretrained(self.folder, file).eos_token_id
        stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
        if not all(isinstance(stop, int) for stop in stops):
            raise InputError(f"eos_token_id in {self.name} must hold integers, got {stops}")
        return stops

    def tensors(self) -> "Tensors":
        self.folder = self._fetch([_WEIGHTS, _INDEX])
        # Saving a model in one file can leave the index of its former shards behind.
        if (self.folder / _WEIGHTS).is_file() or not (self.folder / _INDEX).is_file():
            return Tensors([self.path(_WEIGHTS)])
        shards = self.json(_INDEX).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise InputError(f"weight_map in {self.path(_INDEX)} must give each tensor's file")
        files = sorted(set(map(str, shards.values())))
        self.folder = self._fetch(files)
        return Tensors([self.path(file) for file in files])


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where their bytes start.

    safetensors only checks the file, since it cannot give NumPy a tensor in fp8.
    """
    try:
        keys = safetensors.safe_open(path, "numpy").keys()
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {key: header[key] for key in keys}, file.tell()


class Tensors:
    """Reads one tensor at a time. Names lose the prefix that only some checkpoints have."""

    def __init__(self, paths: list[Path]) -> None:
        self._places = {}
        for path in paths:
            entries, start = _read_header(path)
            for key, entry in entries.items():
                name = key.removeprefix("transformer.").removeprefix("model.")
                self._places[name] = path, start + entry["data_offsets"][0], entry
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def raw(self, name: str, dtypes: dict[str, type] = _DTYPES) -> np.ndarray:
        if name not in self:
            raise InputError(f"config.json calls for the tensor {name}, which the weights lack")
        path, offset, entry = self._places[name]
        self.unread.discard(name)
        dtype, shape = entry["dtype"], entry["shape"]
        if dtype not in dtypes:
            raise InputError(f"{name} is stored as {dtype}; supported: {', '.join(dtypes)}")
        return np.fromfile(path, dtypes[dtype], math.prod(shape), offset=offset).reshape(shape)

    def read(self, name: str, *shape: int) -> np.ndarray:
        """Floats of this shape."""
        tensor = self.raw(name, _FLOATS)
        if tensor.shape != shape:
            raise InputError(
                f"{name} has the shape {tensor.shape}, but config.json implies {shape}"
            )
        return tensor

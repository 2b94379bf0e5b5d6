"""Reads the values of config.json, and refuses those that no model can have."""

import math
from collections.abc import Collection
from typing import Any

from serving import InputError


class Settings(dict[str, Any]):
    """Part of config.json, less what is null. A key without a default must be there."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in settings.items() if value is not None})

    def _read(self, key: str, default: Any, kind: Any, rule: str) -> Any:
        if (value := self.get(key, default)) is None:
            raise InputError(f"config.json has no {key}")
        if not isinstance(value, kind) or not (kind is dict or 0 < value < math.inf):
            raise InputError(f"{key} in config.json must be {rule}, got {value!r}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        return self._read(key, default, int, "a positive integer")

    def number(self, key: str, default: float | None = None) -> float:
        return self._read(key, default, int | float, "a positive number")

    def section(self, key: str) -> dict[str, Any]:
        return self._read(key, {}, dict, "a JSON object")

    def choice(self, key: str, supported: Collection[Any], default: Any) -> Any:
        if (value := self.get(key, default)) not in list(supported):
            only = ", ".join(map(str, supported))
            raise InputError(f"unsupported architecture: {key} is {value}; supported: {only}")
        return value

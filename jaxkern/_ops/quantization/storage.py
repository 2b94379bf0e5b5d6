"""A `QuantizedWeight` as flat NumPy arrays. Version 1 holds int8, and version 2 the others."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._ops.common import arguments
from jaxkern._ops.quantization.reference import nibbles
from jaxkern._ops.quantization.reference.formats import FORMATS

_FIX = "Pass what to_arrays returned"
# NumPy's files lack these dtypes, so they hold the bits.
_AS_BITS = {"values": ("float8_e4m3fn", "uint8"), "scales": ("bfloat16", "uint16")}


def written(weight: Any, leaves: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in leaves.items()}
    static = {
        "group_size": np.array(weight.group_size, np.int32),
        "dtype": _ascii(weight.dtype.name),
    }
    if weight.format == "int8":
        return {"version": np.array(1, np.int32)} | arrays | static

    for name, (dtype, bits) in _AS_BITS.items():
        arrays[name] = _viewed(arrays[name], dtype, bits)
    if "order" in FORMATS[weight.format].leaves:
        # Were the key optional, a file that lost it would load, with its rows shuffled.
        arrays.setdefault("order", np.zeros(0, np.int32))
    static |= {"format": _ascii(weight.format), "rows": np.array(weight.shape[-2], np.int32)}
    if FORMATS[weight.format].block_columns > 1:
        # The scales' shape would not show that values lost some columns.
        static["columns"] = np.array(weight.shape[-1], np.int32)
    return {"version": np.array(2, np.int32)} | arrays | static


def read(arrays: Any) -> dict[str, Any]:
    """The constructor's arguments."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a mapping, but got {type(arrays).__name__}. {_FIX}.")
    version = _integer(arrays, "version") if "version" in arrays else 1
    if version not in (1, 2):
        raise ValueError(
            f"this jaxkern reads versions 1 and 2 of a QuantizedWeight, but got version {version}. "
            "Upgrade jaxkern."
        )
    format = "int8"
    if version == 2 and "format" in arrays:
        known = [name for name in FORMATS if name != "int8"]
        fix = "The file is damaged, or needs a later jaxkern"
        format = arguments.choice("the stored format", _text(arrays, "format"), known, fix)
    leaves = FORMATS[format].leaves
    keys = ["version", *leaves, "group_size", "dtype", *(("format", "rows") * (version == 2))]
    keys += ["columns"] * (FORMATS[format].block_columns > 1)
    if set(arrays) != set(keys):
        raise ValueError(
            f"arrays must have the keys {keys}, but got version {version} with {list(arrays)}. "
            f"{_FIX}, without a prefix."
        )

    fields: dict[str, Any] = {name: arguments.array(name, arrays[name]) for name in leaves}
    if "columns" in keys and fields["values"].shape[-1:] != (
        columns := _integer(arrays, "columns"),
    ):
        raise _damaged(f"values must have {columns} columns, but got {fields['values'].shape}")
    if version == 2:
        for name, (dtype, bits) in _AS_BITS.items():
            fields[name] = _viewed(fields[name], bits, dtype)
        if "order" in fields and (fields["order"].shape, fields["order"].dtype) == ((0,), "int32"):
            del fields["order"]
        fields |= {"format": format, "rows": _integer(arrays, "rows")}
    return fields | {"group_size": _integer(arrays, "group_size"), "dtype": _text(arrays, "dtype")}


def check_contents(weight: Any) -> None:
    """What the kernels trust, and shapes do not show."""
    if weight.zero_points is not None and (weight.zero_points > 15).any():
        raise _damaged("a zero point exceeds 15")
    if weight.order is not None and (np.sort(weight.order) != np.arange(weight.shape[-2])).any():
        raise _damaged("order is no permutation of the rows")
    if weight.padding:
        last_run = nibbles.unpack(jnp.asarray(weight.values[..., -1:, :, :]))
        if last_run[..., -weight.padding :, :].any():
            raise _damaged(f"values has codes past its {weight.shape[-2]} rows")


def _damaged(cause: str) -> ValueError:
    return ValueError(f"the stored weight is damaged: {cause}. {_FIX}.")


def _viewed(array: Any, old: str, new: str) -> Any:
    return array.view(new) if array.dtype == old else array


def _ascii(text: str) -> np.ndarray:
    return np.array(list(text.encode("ascii")), np.uint8)


def _text(arrays: Mapping[str, Any], name: str) -> str:
    return np.asarray(arrays[name]).tobytes().decode("ascii", "replace")


def _integer(arrays: Mapping[str, Any], name: str) -> int:
    value = arguments.integers(name, arrays[name])
    if value.size != 1:
        raise ValueError(f"{name} must be one integer, but got the shape {value.shape}. {_FIX}.")
    return int(value.item())

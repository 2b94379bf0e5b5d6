"""`QuantizedWeight`: the pytree, its checks and its stored form."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.common import arguments

_VERSION = 1
_STORED = ("version", "values", "scales", "group_size", "dtype")


@jax.tree_util.register_pytree_with_keys_class
class QuantizedWeight:
    """A matrix whose element `[k, n]` is `values[k, n] * scales[k // group_size, n]`.

    It is a pytree with two leaves and two static fields, so `scan`, `vmap` and `jax.tree.map` slice
    a stack of layers. There is no zero point, padding or reordering. Weights from another symmetric
    quantizer need only this layout: values of -128 and negative scales are valid.

    To shard it, give both leaves the same `PartitionSpec`. If the last group is short, do not split
    the groups of `scales`. Inside `shard_map`, each device must hold whole groups.

    Args:
        values: int8, `[..., K, N]`.
        scales: float32, `[..., ceil(K / group_size), N]`.
        group_size: How many rows of a column share a scale: at least 1, and it may exceed `K`. The
            last group may be shorter.
        dtype: The dtype that was quantized, which `dequantize` gives by default.

    Example:
        ```python
        # From [N, K] values with one scale for each output channel.
        values, scales = jnp.ones((4, 16), jnp.int8), jnp.full(4, 0.5, jnp.float32)
        w = jk.QuantizedWeight(values.T, scales[None], group_size=16, dtype=jnp.bfloat16)
        assert w.shape == (16, 4) and (jk.dequantize(w) == 0.5).all()
        ```
    """

    __module__ = "jaxkern"

    def __init__(self, values: Any, scales: Any, *, group_size: int, dtype: DTypeLike) -> None:
        self.values, self.scales = values, scales
        self.group_size = checked_group_size(group_size)
        self.dtype = arguments.stored_float_dtype(
            "dtype", dtype, "Pass the dtype that was quantized"
        )
        # Other leaves, such as shardings, describe a weight and are checked only if used as one.
        if all(hasattr(x, "shape") and hasattr(x, "dtype") for x in (values, scales)):
            _check_leaves(values, scales, self.group_size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`, `[..., K, N]`."""
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        """The number of axes of `values`."""
        return len(self.shape)

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight({self.values!r}, {self.scales!r}, group_size={self.group_size}, "
            f"dtype={self.dtype.name})"
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """All four fields and a version as NumPy arrays, which npz and safetensors can hold.

        | Key | Type and shape | Holds |
        |---|---|---|
        | `version` | int32 `[]` | 1 |
        | `values` | int8 `[..., K, N]` | The first leaf, row-major |
        | `scales` | float32 `[..., ceil(K / group_size), N]` | The second leaf |
        | `group_size` | int32 `[]` | At least 1; it may exceed `K` |
        | `dtype` | uint8 `[length]` | In ASCII: `bfloat16`, `float16`, `float32` or `float64` |

        Returns:
            A flat dict with those keys, which `from_arrays` reads.

        Example:
            ```python
            arrays = jk.quantize(jnp.ones((8, 4)), group_size=4).to_arrays()
            assert arrays["version"] == 1 and arrays["scales"].shape == (2, 4)
            ```
        """
        leaves = checked_leaves("the weight", self)
        return {
            "version": np.array(_VERSION, np.int32),
            **{name: np.asarray(leaf, order="C") for name, leaf in leaves.items()},
            "group_size": np.array(self.group_size, np.int32),
            "dtype": np.array(list(self.dtype.name.encode("ascii")), np.uint8),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "QuantizedWeight":
        """Reads what `to_arrays` gave.

        Args:
            arrays: A mapping, such as an open npz file. Another version, and any missing or unknown
                key, is refused.

        Returns:
            The weight, with its leaves on the default device.

        Example:
            ```python
            import io

            import numpy as np

            w, file = jk.quantize(jnp.eye(8)), io.BytesIO()
            np.savez(file, **w.to_arrays())
            file.seek(0)
            loaded = jk.QuantizedWeight.from_arrays(np.load(file))
            assert (loaded.values == w.values).all()
            ```
        """
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"arrays must be a mapping, but got {type(arrays).__name__}. Pass what to_arrays "
                "returned."
            )
        if "version" in arrays and (version := _stored_integer(arrays, "version")) != _VERSION:
            raise ValueError(
                f"this jaxkern reads version {_VERSION} of a QuantizedWeight, but got version "
                f"{version}. Upgrade jaxkern."
            )
        if set(arrays) != set(_STORED):
            raise ValueError(
                f"arrays must have the keys {list(_STORED)}, but got {list(arrays)}. Pass what "
                "to_arrays returned, without a prefix."
            )
        weight = cls(
            arguments.array("values", arrays["values"]),
            arguments.array("scales", arrays["scales"]),
            group_size=_stored_integer(arrays, "group_size"),
            dtype=np.asarray(arrays["dtype"]).tobytes().decode("ascii", "replace"),
        )
        return jax.tree.map(jnp.asarray, weight)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, str]]:
        leaves = [(jax.tree_util.GetAttrKey(x), getattr(self, x)) for x in ("values", "scales")]
        return leaves, (self.group_size, self.dtype.name)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, str], leaves: Any) -> "QuantizedWeight":
        # Transformations put gradients, shards and placeholders here, so nothing is checked.
        weight = object.__new__(cls)
        weight.values, weight.scales = leaves
        weight.group_size, weight.dtype = static[0], arguments.FLOATS[static[1]]
        return weight


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jaxkern.QuantizedWeight",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def checked_group_size(value: Any) -> int:
    if not 1 <= arguments.integer("group_size", value) <= arguments.INT32_MAX:
        raise ValueError(
            f"group_size must lie in [1, 2**31), but got {value}. Pass the number of rows that "
            "share a scale, or K for one scale a column."
        )
    return int(value)


def checked_leaves(name: str, weight: Any) -> dict[str, Any]:
    """`values` and `scales`, which a transformation may have changed since construction."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"{name} must be a QuantizedWeight, but got {type(weight).__name__}. Make one with "
            "jaxkern.quantize."
        )
    leaves = {x: arguments.array(x, getattr(weight, x)) for x in ("values", "scales")}
    _check_leaves(leaves["values"], leaves["scales"], weight.group_size)
    return leaves


def count_groups(rows: int, group_size: int) -> int:
    return (rows + group_size - 1) // group_size


def _check_leaves(values: Any, scales: Any, group_size: int) -> None:
    for name, leaf, dtype in (("values", values, "int8"), ("scales", scales, "float32")):
        if leaf.dtype != dtype:
            raise TypeError(
                f"a QuantizedWeight's {name} must be {dtype}, but got {leaf.dtype}. Convert them "
                "with .astype."
            )
    arguments.require_axes("values", values, 2, "[..., K, N]")
    *leading, rows, columns = values.shape
    expected = (*leading, count_groups(rows, group_size), columns)
    if scales.shape != expected:
        raise ValueError(
            f"scales must be [..., ceil(K / group_size), N] = {expected} for values of shape "
            f"{values.shape} and group_size={group_size}, but got {scales.shape}. Pass the group "
            "size that the weight was quantized with, and split K only between groups."
        )


def _stored_integer(arrays: Mapping[str, ArrayLike], name: str) -> int:
    value = arguments.integers(name, arrays[name])
    if value.size != 1:
        raise ValueError(
            f"{name} must be one integer, but got the shape {value.shape}. Pass what to_arrays "
            "returned."
        )
    return int(value.item())

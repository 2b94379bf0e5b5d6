"""`QuantizedWeight`: the pytree, and the ways to make and to store one."""

import json
import operator
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.common import arguments
from jaxkern._ops.quantization import blocks, importers, leaves, storage
from jaxkern._ops.quantization.reference.formats import FORMATS

FormatName = Literal["int8", "int4", "mxfp4", "fp8"]

_LEAVES = {name: operator.attrgetter(*x.leaves) for name, x in FORMATS.items()}
# NumPy takes microseconds to find a dtype's name.
_DTYPE_NAMES = {dtype: name for name, dtype in arguments.FLOATS.items()}


@jax.tree_util.register_pytree_with_keys_class
class QuantizedWeight:
    """A matrix `[K, N]` of 4- or 8-bit codes, with a scale for each group of rows in a column.

    | `format` | Element `[k, n]`, for `g = k // group_size` | `values` | `scales` |
    |---|---|---|---|
    | `"int8"` | `code * scales[g, n]` | int8 | float32 |
    | `"int4"` | `(code - zero_points[g, n]) * scales[g, n]` | Packed | 16- or 32-bit floats |
    | `"mxfp4"` | `e2m1(code) * 2 ** (scales[g, n] - 127)` | Packed | uint8 |
    | `"fp8"` | `code * scales[g, n // 128]` | float8_e4m3fn | float32 |

    It is a pytree whose leaves all have any leading axes, so `scan`, `vmap` and `jax.tree.map`
    slice a stack of layers. `quantize` makes one from floats, and the class methods from a
    checkpoint. An int8 weight from another symmetric quantizer needs only this constructor: values
    of -128 and negative scales are valid.

    To shard it, give all leaves but `order` the same `PartitionSpec`. If the last group is short,
    do not split the groups, and split fp8's scales along `N` only between whole blocks. Inside
    `shard_map`, each device must hold whole groups, whole blocks and whole runs of 32 packed rows,
    and all of `K` if there is an `order`.

    Args:
        values: The codes: `[..., K, N]`, or packed as uint32 `[..., ceil(K / 32), N, 4]`.
        scales: `[..., ceil(K / group_size), N]`, or for fp8 `[..., ceil(K / 128), ceil(N / 128)]`.
        group_size: How many rows of a column share a scale: at least 1, and it may exceed `K`. The
            last group may be shorter. mxfp4 fixes it at 32 and fp8 at 128, and None is that or 128.
        dtype: The dtype that was quantized, which `dequantize` gives by default.
        format: One of the table's.
        zero_points: For int4 alone: uint8 from 0 to 15, with the shape of `scales`.
        order: For int4 alone, and optional: an int32 permutation `[..., K]`. Row `i` of the other
            leaves is then row `order[i]` of the weight.
        rows: `K`. Packed values need it unless it is a multiple of 32.

    Example:
        ```python
        # From [N, K] values with one scale for each output channel.
        values, scales = jnp.ones((4, 16), jnp.int8), jnp.full(4, 0.5, jnp.float32)
        w = jk.QuantizedWeight(values.T, scales[None], group_size=16, dtype=jnp.bfloat16)
        assert w.shape == (16, 4) and (jk.dequantize(w) == 0.5).all()
        ```
    """

    __module__ = "jaxkern"

    # An int8 weight's pytree, and so an export or a pickle of one, may leave these out.
    format: str = "int8"
    zero_points: Any = None
    order: Any = None
    # The packed rows past K. Unlike K, it stays true of the shards inside a `shard_map`.
    padding: int = 0

    def __init__(
        self,
        values: Any,
        scales: Any,
        *,
        group_size: int | None = None,
        dtype: DTypeLike,
        format: FormatName = "int8",
        zero_points: Any = None,
        order: Any = None,
        rows: int | None = None,
    ) -> None:
        self.values, self.scales, self.zero_points, self.order = values, scales, zero_points, order
        self.format = arguments.choice("format", format, FORMATS)
        self.group_size = leaves.checked_group_size(group_size, format)
        self.dtype = arguments.stored_float_dtype(
            "dtype", dtype, "Pass the dtype that was quantized"
        )
        if rows is not None:
            self.padding = -arguments.integer("rows", rows) % FORMATS[format].run
        for name in ("zero_points", "order"):
            if getattr(self, name) is not None and name not in FORMATS[format].leaves:
                raise ValueError(f'{format} weights have no {name}. Pass format="int4", or None.')

        # Other leaves, such as shardings, describe a weight and are checked only if used as one.
        if all(hasattr(x, "shape") and hasattr(x, "dtype") for x in (values, scales)):
            if zero_points is None and "zero_points" in FORMATS[format].leaves:
                raise ValueError(f"{format} weights need zero_points. Pass 8s if it is symmetric.")
            leaves.check(_present(self), format, self.group_size, self.padding)
            if rows is not None and (rows != self.shape[-2] or rows < 0):
                raise ValueError(
                    f"rows must be the K of values, but got {rows} for {format} values of shape "
                    f"{values.shape}. Pass the number of rows that were quantized."
                )

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., K, N]`, however the values are packed."""
        *leading, rows, columns = FORMATS[self.format].stored_shape(self.values)
        return (*leading, rows - self.padding, columns)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    def __repr__(self) -> str:
        fields = [repr(self.values), repr(self.scales)]
        fields += [f"group_size={self.group_size}", f"dtype={self.dtype.name}"]
        for name in ("format", "zero_points", "order", "padding"):
            if repr(value := getattr(self, name)) != repr(getattr(QuantizedWeight, name)):
                fields.append(f"{name}={value!r}")
        return f"QuantizedWeight({', '.join(fields)})"

    @classmethod
    def from_gptq(
        cls,
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        g_idx: ArrayLike | None = None,
        *,
        version: int = 1,
        group_size: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "QuantizedWeight":
        """An int4 weight from a 4-bit GPTQ layer: `scales[g, n] * (q - z)`, for `g = g_idx[k]`.

        An unsorted `g_idx` (activation order) becomes the leaf `order`. Unequal groups are cut to
        the largest size that divides all but the last, so there may be a scale for every row.

        Args:
            qweight: int32 `[..., K / 8, N]`, packed along `K`, low nibble first.
            qzeros: int32 `[..., G, N / 8]`, packed along `N`.
            scales: `[..., G, N]`: bfloat16, float16 or float32, which they stay.
            g_idx: Each row's group, `[K]` or `[..., K]`. It cannot be traced.
            version: 1 stores `z - 1` modulo 16, and 2 (`"gptq_v2"`) stores `z`. GPTQModel writes
                version 1 by subtracting from whole words, which differs beside a `z` of 0. For its
                checkpoints, pass `qzeros + 0x11111111` and 2.
            group_size: Without `g_idx`, and needed if the last group is short. By default `K / G`,
                and -1 is `K`.
            dtype: What `dequantize` gives by default.

        Example:
            ```python
            qweight = jnp.full((1, 8), 0x76543210, jnp.int32)  # Row k has the code k.
            qzeros, scales = jnp.full((1, 1), 0x11111111, jnp.int32), jnp.ones((1, 8), jnp.float16)
            w = jk.QuantizedWeight.from_gptq(qweight, qzeros, scales)
            assert jk.dequantize(w)[:, 0].tolist() == [-2, -1, 0, 1, 2, 3, 4, 5]
            ```
        """
        fields = importers.gptq(qweight, qzeros, scales, g_idx, version, group_size)
        return cls(**fields, dtype=dtype)

    @classmethod
    def from_awq(
        cls,
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        *,
        group_size: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "QuantizedWeight":
        """An int4 weight from an AWQ layer of the version `"gemm"`: `scales * (q - z)`.

        Args:
            qweight: int32 `[..., K, N / 8]`. Nibble `i` of word `c` is column
                `8 * c + (0, 2, 4, 6, 1, 3, 5, 7)[i]`.
            qzeros: int32 `[..., G, N / 8]`, packed alike.
            scales: `[..., G, N]`: bfloat16, float16 or float32, which they stay.
            group_size: Needed if the last group is short. By default `K / G`, and -1 is `K`.
            dtype: What `dequantize` gives by default.

        Example:
            ```python
            qweight, qzeros = jnp.full((4, 1), 0x76543210, jnp.int32), jnp.zeros((1, 1), jnp.int32)
            w = jk.QuantizedWeight.from_awq(qweight, qzeros, jnp.ones((1, 8), jnp.float16))
            assert jk.dequantize(w)[0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
            ```
        """
        return cls(**importers.awq(qweight, qzeros, scales, group_size), dtype=dtype)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: ArrayLike,
        weight_scale: ArrayLike,
        weight_zero_point: ArrayLike | None = None,
        weight_g_idx: ArrayLike | None = None,
        *,
        weight_shape: ArrayLike | None = None,
        group_size: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "QuantizedWeight":
        """An int4 weight from a 4-bit `"pack-quantized"` layer: `scale * (q - z)`.

        Args:
            weight_packed: int32 `[..., N, K / 8]`, low nibble first.
            weight_scale: `[..., N, G]`: bfloat16, float16 or float32, which they stay.
            weight_zero_point: int32 `[..., N / 8, G]`, packed along `N`. Without it, `z` is 8.
            weight_g_idx: As `from_gptq`'s `g_idx`. If it is all -1, it counts as absent.
            weight_shape: The layer's `[N, K]`. It is needed unless `K` is a multiple of 8, and
                tells a layer of 8 bits from one of 4 that is twice as long. It cannot be traced.
            group_size: As in `from_gptq`.
            dtype: What `dequantize` gives by default.

        Example:
            ```python
            packed, scale = jnp.full((2, 1), 0x76543210, jnp.int32), jnp.ones((2, 1), jnp.bfloat16)
            w = jk.QuantizedWeight.from_compressed_tensors(packed, scale)
            assert jk.dequantize(w)[:, 0].tolist() == [-8, -7, -6, -5, -4, -3, -2, -1]
            ```
        """
        tensors = weight_packed, weight_scale, weight_zero_point, weight_g_idx, weight_shape
        return cls(**importers.compressed_tensors(*tensors, group_size), dtype=dtype)

    @classmethod
    def from_mxfp4(
        cls, blocks: ArrayLike, scales: ArrayLike, *, dtype: DTypeLike = jnp.bfloat16
    ) -> "QuantizedWeight":
        """An mxfp4 weight from tensors as gpt-oss has them.

        An element is `(0, 0.5, 1, 1.5, 2, 3, 4, 6)[q & 7] * 2 ** (scale - 127)`, and negative if
        `q & 8`. A scale of 255 means NaN.

        Args:
            blocks: uint8 `[..., N, K / 32, 16]`, low nibble first.
            scales: uint8 `[..., N, K / 32]`.
            dtype: What `dequantize` gives by default.

        Example:
            ```python
            blocks, scales = jnp.full((1, 1, 16), 0xF1, jnp.uint8), jnp.full((1, 1), 128, jnp.uint8)
            w = jk.QuantizedWeight.from_mxfp4(blocks, scales)
            assert jk.dequantize(w)[:2, 0].tolist() == [1, -12]
            ```
        """
        return cls(**importers.mxfp4(blocks, scales), dtype=dtype)

    @classmethod
    def from_fp8_blocks(
        cls, weight: ArrayLike, weight_scale_inv: ArrayLike, *, dtype: DTypeLike = jnp.bfloat16
    ) -> "QuantizedWeight":
        """An fp8 weight from a layer with a scale for each 128 x 128 block, as DeepSeek-V3 has.

        Args:
            weight: float8_e4m3fn `[..., N, K]`.
            weight_scale_inv: `[..., ceil(N / 128), ceil(K / 128)]`: bfloat16, float16, float32 or
                float8_e8m0fnu. Despite the name, it multiplies.
            dtype: What `dequantize` gives by default.

        Example:
            ```python
            weight, scales = jnp.full((200, 64), 3, jnp.float8_e4m3fn), jnp.float32([[1], [2]])
            w = jk.QuantizedWeight.from_fp8_blocks(weight, scales)
            assert jk.dequantize(w)[0, 127:129].tolist() == [3, 6]
            ```
        """
        return cls(**importers.fp8_blocks(weight, weight_scale_inv), dtype=dtype)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """All fields and a version as NumPy arrays, which npz and safetensors can hold.

        The version is 1 for int8 and 2 for the other formats. The guide to quantized weights lists
        the keys of each.

        Returns:
            A flat dict, which `from_arrays` reads.

        Example:
            ```python
            arrays = jk.quantize(jnp.ones((8, 4)), group_size=4).to_arrays()
            assert arrays["version"] == 1 and arrays["scales"].shape == (2, 4)
            ```
        """
        return storage.written(self, checked_leaves("the weight", self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "QuantizedWeight":
        """Reads what `to_arrays` gave.

        Args:
            arrays: A mapping, such as an open npz file. A later version, any missing or unknown
                key, and arrays that contradict each other are refused.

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
        weight = cls(**storage.read(arrays))
        storage.check_contents(weight)
        return jax.tree.map(jnp.asarray, weight)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        # Each call of a compiled model runs this for every weight, and may wait for it.
        static = self.group_size, _DTYPE_NAMES[self.dtype], self.format, self.padding
        return _LEAVES[self.format](self), static[:2] if self.format == "int8" else static

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, FORMATS[self.format].leaves)
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> "QuantizedWeight":
        # Transformations put gradients, shards and placeholders here, so nothing is checked.
        weight = object.__new__(cls)
        weight.group_size, weight.dtype = static[0], arguments.FLOATS[static[1]]
        if static[2:]:
            weight.format, weight.padding = static[2:]
        vars(weight).update(zip(FORMATS[weight.format].leaves, children, strict=True))
        return weight


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jaxkern.QuantizedWeight",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def _present(weight: QuantizedWeight) -> dict[str, Any]:
    names = FORMATS[weight.format].leaves
    return {x: getattr(weight, x) for x in names if x != "order" or weight.order is not None}


def checked_leaves(name: str, weight: Any) -> dict[str, Any]:
    """Those that the weight has, which a transformation may have changed since construction."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"{name} must be a QuantizedWeight, but got {type(weight).__name__}. Make one with "
            "jaxkern.quantize."
        )
    arrays = {leaf: arguments.array(leaf, x) for leaf, x in _present(weight).items()}
    leaves.check(arrays, weight.format, weight.group_size, weight.padding)
    return arrays


def leaves_as_operands(name: str, weight: Any) -> dict[str, Any]:
    """The checked leaves, with a scale for each column."""
    arrays = checked_leaves(name, weight)
    if (width := FORMATS[weight.format].block_columns) > 1:
        arrays["scales"] = blocks.per_column(arrays["scales"], width, weight.shape[-1])
    return arrays

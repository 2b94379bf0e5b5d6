"""From the tensors of published checkpoints to the arguments of `QuantizedWeight`, without loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.common import arguments
from jaxkern._ops.quantization.leaves import checked_group_size, count_groups
from jaxkern._ops.quantization.reference import nibbles
from jaxkern._ops.quantization.reference.formats import FORMATS

Fields = dict[str, Any]

_WORDS, _SCALES = ("int32", "uint32"), FORMATS["int4"].scale_dtypes
# The nibble that holds each of a word's eight entries.
_IN_TURN, _AWQ = tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)


def gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any, version: Any, group_size: Any
) -> Fields:
    if arguments.integer("version", version) not in (1, 2):
        raise ValueError(
            f"version must be 1 or 2, but got {version}. Pass 2 if the checkpoint_format is "
            '"gptq_v2", and 1 if it is "gptq".'
        )
    qweight = _tensor("qweight", qweight, _WORDS, "K / 8, N")
    *leading, words, columns = qweight.shape
    scales, zero_points = _by_column(qzeros, scales, leading, columns, _IN_TURN)
    if version == 1:
        zero_points = (zero_points + 1) & 15
    groups = _groups("g_idx", g_idx, (*leading, 8 * words), scales.shape[-2], group_size)
    return _int4(_unpacked(qweight.mT, _IN_TURN).mT, scales, zero_points, groups)


def awq(qweight: Any, qzeros: Any, scales: Any, group_size: Any) -> Fields:
    qweight = _tensor("qweight", qweight, _WORDS, "K, N / 8")
    *leading, rows, words = qweight.shape
    scales, zero_points = _by_column(qzeros, scales, leading, 8 * words, _AWQ)
    groups = _in_sequence(rows, scales.shape[-2], group_size)
    return _int4(_unpacked(qweight, _AWQ), scales, zero_points, groups)


def compressed_tensors(
    packed: Any, scales: Any, zeros: Any, g_idx: Any, shape: Any, group_size: Any
) -> Fields:
    packed = _tensor("weight_packed", packed, _WORDS, "N, K / 8")
    *leading, columns, words = packed.shape
    rows = 8 * words if shape is None else _rows_of(shape, packed)
    scales = _tensor("weight_scale", scales, _SCALES, "N, G")
    count = scales.shape[-1]
    _require("weight_scale", scales, (*leading, columns, count), "N, G")
    if zeros is None:
        zero_points = jnp.full(scales.mT.shape, 8, np.uint8)
    else:
        zeros = _tensor("weight_zero_point", zeros, _WORDS, "N / 8, G")
        _require("weight_zero_point", zeros, (*leading, -(-columns // 8), count), "N / 8, G")
        zero_points = _unpacked(zeros.mT, _IN_TURN)[..., :columns]
    # compressed-tensors fills it with -1 until calibration chooses an order.
    if g_idx is not None and (_on_host("weight_g_idx", g_idx) == -1).all():
        g_idx = None
    groups = _groups("weight_g_idx", g_idx, (*leading, rows), count, group_size)
    return _int4(_unpacked(packed, _IN_TURN)[..., :rows].mT, scales.mT, zero_points, groups)


def mxfp4(blocks: Any, scales: Any) -> Fields:
    blocks = _tensor("blocks", blocks, ("uint8",), "N, K / 32, 16")
    _require("blocks", blocks, (*blocks.shape[:-1], 16), "N, K / 32, 16")
    scales = _tensor("scales", scales, ("uint8",), "N, K / 32")
    _require("scales", scales, blocks.shape[:-1], "N, K / 32")
    codes = _unpacked(jax.lax.collapse(blocks, blocks.ndim - 2), (0, 1))
    return {"format": "mxfp4", "values": _packed(codes.mT), "scales": scales.mT}


def fp8_blocks(weight: Any, scales: Any) -> Fields:
    format, layout = FORMATS["fp8"], "ceil(N / 128), ceil(K / 128)"
    weight = _tensor("weight", weight, (format.value_dtype,), "N, K")
    scales = _tensor("weight_scale_inv", scales, (*_SCALES, "float8_e8m0fnu"), layout)
    blocks = (count_groups(size, format.block_columns) for size in weight.shape[-2:])
    _require("weight_scale_inv", scales, (*weight.shape[:-2], *blocks), layout)
    return {"format": "fp8", "values": weight.mT, "scales": scales.mT.astype(np.float32)}


def _tensor(name: str, value: Any, dtypes: tuple[str, ...], layout: str) -> jax.Array:
    value = arguments.array(name, value)
    if not any(value.dtype == dtype for dtype in dtypes):
        raise TypeError(
            f"{name} must be {' or '.join(dtypes)}, but got {value.dtype}. Pass the checkpoint's "
            "tensor as it is, or restore its dtype with .view."
        )
    arguments.require_axes(name, value, len(layout.split(",")), f"[..., {layout}]")
    return jnp.asarray(value)


def _require(name: str, value: jax.Array, shape: tuple[int, ...], layout: str) -> None:
    if value.shape != shape:
        raise ValueError(
            f"{name} must be [..., {layout}] = {shape}, but got {value.shape}. Pass the tensors of "
            "one layer, as they are published. Other bit widths and block sizes are not supported."
        )


def _on_host(name: str, value: Any) -> np.ndarray:
    if isinstance(value := arguments.integers(name, value), jax.core.Tracer):
        raise TypeError(
            f"{name} decides the weight's layout, so it cannot be traced. Import outside jax.jit "
            "and jax.vmap, or close over it."
        )
    return np.asarray(value)


def _rows_of(weight_shape: Any, packed: jax.Array) -> int:
    shape = tuple(_on_host("weight_shape", weight_shape).ravel().tolist())
    if len(shape) < 2 or (shape[-2], -(-shape[-1] // 8)) != packed.shape[-2:]:
        raise ValueError(
            f"weight_packed must be [..., N, ceil(K / 8)] for weight_shape = {shape}, but got "
            f"{packed.shape}. Only weights of 4 bits are supported."
        )
    return shape[-1]


@functools.partial(jax.jit, static_argnums=1)
def _unpacked(words: jax.Array, places: tuple[int, ...]) -> jax.Array:
    """Each word of the last axis becomes its nibbles at these places."""
    codes = jnp.stack([(words >> 4 * place) & 15 for place in places], -1).astype(np.uint8)
    return jax.lax.collapse(codes, words.ndim - 1)


_packed = jax.jit(nibbles.pack)


def _by_column(
    qzeros: Any, scales: Any, leading: list[int], columns: int, places: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The scales and zero points of GPTQ and AWQ."""
    scales = _tensor("scales", scales, _SCALES, "G, N")
    qzeros = _tensor("qzeros", qzeros, _WORDS, "G, N / 8")
    _require("scales", scales, (*leading, scales.shape[-2], columns), "G, N")
    _require("qzeros", qzeros, (*scales.shape[:-1], -(-columns // 8)), "G, N / 8")
    return scales, _unpacked(qzeros, places)[..., :columns]


def _group_size(value: Any, rows: int) -> int | None:
    """Checkpoints write -1 for one group a column."""
    if value is None:
        return None
    is_whole = arguments.integer("group_size", value) == -1
    return checked_group_size(max(rows, 1) if is_whole else value, "int4")


def _in_sequence(rows: int, count: int, group_size: Any) -> np.ndarray:
    """Each row's group, where neighbours share one."""
    group_size = _group_size(group_size, rows)
    size = group_size or max(rows // max(count, 1), 1)
    if count_groups(rows, size) != count:
        groups = "equal groups" if group_size is None else f"groups of {group_size}"
        raise ValueError(
            f"the scales must have one entry for each group, but {rows} rows do not make {count} "
            f"{groups}. Pass the group_size of the checkpoint's quantization_config."
        )
    return np.arange(rows) // size


def _groups(
    name: str, g_idx: Any, shape: tuple[int, ...], count: int, group_size: Any
) -> np.ndarray:
    """Each row's group: `[K]`, or `[..., K]` where the matrices differ."""
    if g_idx is None:
        return _in_sequence(shape[-1], count, group_size)
    _group_size(group_size, shape[-1])  # Unused beside g_idx, but a bad one is still refused.
    groups = _on_host(name, g_idx)
    if groups.shape not in (shape, shape[-1:]):
        raise ValueError(
            f"{name} must be [..., K] = {shape}, but got {groups.shape}. Pass the tensors of one "
            "layer. Only weights of 4 bits are supported."
        )
    if (outside := groups[(groups < 0) | (groups >= count)]).size:
        raise ValueError(
            f"{name} must lie in [0, {count}), the groups of the scales, but holds {outside[0]}. "
            "Pass the tensors of one layer."
        )
    return groups.astype(np.int32)


def _int4(
    codes: jax.Array, scales: jax.Array, zero_points: jax.Array, groups: np.ndarray
) -> Fields:
    """Sorts the rows by group, and cuts the groups to the largest size that none straddles."""
    *leading, rows, _ = codes.shape
    groups = np.broadcast_to(groups, (*leading, rows))
    fields: Fields = {"format": "int4", "rows": rows}
    if (np.diff(groups) < 0).any():
        order = np.argsort(groups, kind="stable").astype(np.int32)
        groups = np.take_along_axis(groups, order, -1)
        codes = jnp.take_along_axis(codes, order[..., None], -2)
        fields["order"] = jnp.asarray(order)
    starts = np.nonzero(np.diff(groups))[-1] + 1
    size = int(np.gcd.reduce(starts)) or max(rows, 1)
    for name, per_group in (("scales", scales), ("zero_points", zero_points)):
        fields[name] = jnp.take_along_axis(per_group, groups[..., ::size, None], -2)
    return fields | {"values": _packed(codes), "group_size": size}

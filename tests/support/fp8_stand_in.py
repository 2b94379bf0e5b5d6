"""Runs fp8 layers as Hopper would, with NumPy in place of the custom calls that pass blocks."""

import contextlib
import functools
from unittest import mock

import jax
import ml_dtypes
import numpy as np

from gemm_oracle import gate_with_slopes
from jaxkern._mechanism import dispatch
from jaxkern._ops.gemm import GemmOptions, parts_of
from jaxkern._ops.pointwise import GATES, activation_code

_ROW, _COLUMN = np.ogrid[:128, :128]
_SWIZZLED = _COLUMN ^ _ROW % 8 * 16
_NAMES = {activation_code(name): name for name in GATES}


def _block(x, axis):
    x = np.pad(np.float32(x), [(0, 128 - size) for size in x.shape])
    scales = np.broadcast_to(abs(x).max(axis, keepdims=True) / np.float32(448), (128, 1))
    codes = (x / np.where(scales == 0, 1, scales)).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return np.vstack([codes[_ROW, _SWIZZLED], scales.ravel().copy().view(np.uint8).reshape(4, 128)])


def _floats(bands, way):
    def of(block):
        codes = block[:128][_ROW, _SWIZZLED].view(ml_dtypes.float8_e4m3fn).astype(float)
        x = codes * block[128:].reshape(-1).view(np.float32)[:, None]
        return x if way == "by_rows" else x.T

    return np.block([[of(block) for block in band] for band in bands])


def _groups(buffers, rows):
    """Each group's matrix, rows and bands."""
    if "group_sizes" not in buffers:
        return [(0, np.arange(rows), np.arange(-(-rows // 128)))]
    sizes, groups = buffers["group_sizes"], []
    for (entry, group), size in np.ndenumerate(sizes):
        first = entry * rows // len(sizes) + sizes[entry, :group].sum()
        band = first // 128 + entry * (sizes.shape[1] + 1) + group
        own = first + np.arange(size), band + np.arange(-(-size // 128))
        groups += [(entry * sizes.shape[1] + group, *own)] * bool(size)
    return groups


def _write(out, name, x, groups, axis=1):
    for _, rows, bands in groups if name in out else ():
        for i, j in np.ndindex(len(bands), out[name].shape[1]):
            part = x[rows[128 * i : 128 * (i + 1)], 128 * j : 128 * (j + 1)]
            out[name][bands[i], j] = _block(part if "by_rows" in name else part.T, axis)


def _quantize(buffers, out):
    if "weight" in buffers:
        (matrices, rows, _), x = buffers["weight"].shape, np.vstack(buffers["weight"])
        each = np.arange(len(x)), np.arange(matrices * -(-rows // 128))
        groups = list(zip(range(matrices), *(np.split(y, matrices) for y in each), strict=True))
    else:
        x = buffers["x"][buffers.get("x_rows", slice(None))]
        groups = _groups(buffers, len(x))
    for way in out:
        _write(out, way, x, groups, None if "weight" in buffers else 1)


def _activation(buffers, out, activation, gated, gate_first):
    rows, dtype = buffers.get("out_rows", slice(None)), buffers["preactivation"].dtype
    parts = [x[rows].astype(float) for x in parts_of(buffers, "preactivation")]
    order = slice(None, None, 1 if gate_first or len(parts) == 2 else -1)
    halves = np.split(np.hstack(parts), 2, 1)[order] if gated else (parts[0], 1)
    hidden, *slopes = gate_with_slopes(_NAMES[activation], *halves)
    groups = _groups(buffers, len(hidden))
    if "out_grad" not in buffers:
        return _write(out, "by_rows", hidden.astype(dtype), groups)

    factors = buffers["factors"][rows, None] if "factors" in buffers else 1
    grad = buffers["out_grad"].astype(float)
    _write(out, "activated", (factors * hidden).astype(dtype), groups)
    grads = np.hstack([factors * grad * x for x in (slopes[order] if gated else slopes[:1])])
    for part, x in zip(("", "_up"), np.split(grads.astype(dtype), len(parts), 1), strict=False):
        _write(out, "by_rows" + part, x, groups)
        _write(out, "by_columns" + part, x, groups)
        out.get("preactivation_grad" + part, x)[:] = x
    if "factors" in buffers:
        out["factors_grad"][:] = 0
        out["factors_grad"][rows, 0] = (grad * hidden).sum(1)


def _gemm(buffers, out, transposed, clears_rest):
    result = np.full(out["out"].shape, 0.0 if clears_rest else np.nan)
    each = -(-result.shape[1] // 128) if transposed else buffers["lhs"].shape[1]
    for matrix, rows, bands in _groups(buffers, len(result)):
        matrix %= len(buffers["rhs"]) // each
        total = 0
        for lhs, rhs in zip(parts_of(buffers, "lhs"), parts_of(buffers, "rhs"), strict=True):
            own = rhs[matrix * each :][:each]
            weight = _floats(own, "by_rows").T if transposed else _floats(own, "by_columns")
            total += (_floats(lhs[bands], "by_rows") @ weight)[: len(rows), : result.shape[1]]
        result[rows] = total + (buffers["bias"][matrix] if "bias" in buffers else 0)
    out["out"][buffers.get("out_rows", slice(None))] = result


def _gemm_activation(buffers, out, rows, columns, half, clears_rest, **activation):
    shared = {x: buffers[x] for x in ("lhs", "group_sizes", "out_rows") if x in buffers}
    parts = {}
    for part in ("", "_up")[: len(parts_of(buffers, "rhs"))]:
        own = {x: buffers[x + part] for x in ("rhs", "bias") if x + part in buffers}
        empty = np.empty((rows, columns), np.float16 if half else ml_dtypes.bfloat16)
        result = parts["preactivation" + part] = out.get("preactivation" + part, empty)
        _gemm(shared | own, {"out": result}, False, clears_rest)
    _activation(shared | parts, out, **activation)


def _weight_grad(buffers, out, rows):
    out["out"][:], (_, features, columns) = 0, out["out"].shape
    for matrix, _, bands in _groups(buffers, rows):
        lhs, rhs = (_floats(buffers[name][bands], "by_columns") for name in ("lhs", "rhs"))
        out["out"][matrix] = (lhs.T @ rhs)[:features, :columns]


_KERNELS = {"quantize": _quantize, "gemm": _gemm, "weight_grad": _weight_grad}
_KERNELS["gemm_activation"] = _gemm_activation
_KERNELS |= dict.fromkeys(("activation", "activation_grad"), _activation)


def _launch(target, attributes, buffers, wanted):
    if target.reference is not None:
        is_sort = "order" in wanted
        options = wanted["sizes"].shape[1] if is_sort else GemmOptions("highest")
        return dispatch.in_plain_jax(target, buffers, wanted, options)

    @np.errstate(invalid="ignore", over="ignore")
    def run(buffers):
        # What a kernel does not write must not show.
        out = {
            k: np.full(x.shape, 255 if x.dtype == "u1" else np.nan, x.dtype)
            for k, x in wanted.items()
        }
        kernel = _KERNELS[target.name.removeprefix("jaxkern_fp8_")]
        kernel(jax.tree.map(np.asarray, buffers), out, **attributes)
        return out

    return jax.pure_callback(run, dict(wanted), buffers)


def with_kernels(function):
    """On a GPU, simply the kernels."""

    @functools.wraps(function)
    def run(*arguments):
        with contextlib.ExitStack() as stack:
            if jax.default_backend() == "cpu":
                stand_ins = {"use_kernel": lambda *_: True, "_launch": _launch}
                stack.enter_context(mock.patch.multiple(dispatch, **stand_ins))
            return jax.block_until_ready(function(*arguments))

    return run

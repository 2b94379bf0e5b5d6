"""The fp8 GEMMs' custom calls, behind the interface of `Gemms`.

Operands travel as blocks of 128 x 128 codes with their scales: `cc/gemm/fp8/fp8.h` has the format.
Any size will do here, since padding outside would move the blocks of a packed gate.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism import dispatch
from jaxkern._mechanism.declaration import Arrays, Attributes, Kernel, Runner
from jaxkern._numerics import wide_dtype
from jaxkern._ops.gemm.kernels import ALIGNMENT, Gemms, aligned, workspace
from jaxkern._ops.gemm.quantized_stack import QuantizedStack
from jaxkern._ops.gemm.reference import kernels as reference
from jaxkern._ops.gemm.reference.e4m3 import RUN
from jaxkern._ops.gemm.reference.kernels import Options, Parts, named, parts_of
from jaxkern._ops.pointwise import activation_code

BY_ROWS, BY_COLUMNS = BOTH_WAYS = "by_rows", "by_columns"
_BLOCK = (RUN + 4, RUN)
_DOTS_PER_BLOCK = 2


def _of_activation(options: Options) -> Attributes:
    flags = {"gated": options.gated, "gate_first": options.gate_first}
    return flags | {"activation": activation_code(options.activation)}


def _kernel(name: str, attributes: Callable[[Any], Attributes]) -> Kernel:
    return Kernel(f"jaxkern_fp8_{name}", attributes=attributes, workspace=workspace)


KERNELS = _QUANTIZE, _ACTIVATION, _ACTIVATION_GRAD, _MATMUL, _MATMUL_ACTIVATION, _WEIGHT_GRAD = (
    _kernel("quantize", lambda _: {}),
    _kernel("activation", _of_activation),
    _kernel("activation_grad", _of_activation),
    _kernel("gemm", lambda x: {"transposed": x.transposed, "clears_rest": x.clears_rest}),
    _kernel("gemm_activation", lambda attributes: attributes),
    _kernel("weight_grad", lambda rows: {"rows": rows}),
)


def gemms_for(
    run: Runner, options: Options, sizes: jax.Array, is_dense: bool = False, trains: bool = False
) -> Gemms:
    if options.fp8 and run is dispatch.on_gpu:
        return Fp8Gemms(run, options, sizes, is_dense, trains)
    return Gemms(run, options, sizes, is_dense)


@dataclasses.dataclass(frozen=True)
class Rounded:
    """Stands in for the floats `[entries, rows, columns]`, which are gathered already."""

    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Arrays
    floats: jax.Array | None = None


def _blocks(bands: int, columns: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((bands, -(-columns // RUN), *_BLOCK), np.uint8)


def _from_codes(stack: QuantizedStack, way: str) -> jax.Array:
    """A weight that is in fp8 already keeps its codes and scales."""
    codes = jax.lax.bitcast_convert_type(stack.leaves["values"], np.uint8)
    _, rows, columns = codes.shape
    codes = jnp.pad(codes, ((0, 0), (0, -rows % RUN), (0, -columns % RUN)))
    codes = codes.reshape(-1, RUN, codes.shape[-1] // RUN, RUN)
    codes = codes.transpose(0, 2, 1, 3) if way == BY_ROWS else codes.transpose(0, 2, 3, 1)
    grid = codes.shape[:2]
    row, piece = np.ogrid[:RUN, :8]
    swizzled = codes.reshape(*grid, RUN, 8, -1)[:, :, row, piece ^ row % 8].reshape(codes.shape)
    scales = jnp.broadcast_to(stack.leaves["scales"][..., ::RUN].reshape(*grid, 1), (*grid, RUN))
    scale_bytes = jax.lax.bitcast_convert_type(scales, np.uint8).reshape(*grid, -1, RUN)
    return jnp.concatenate([swizzled, scale_bytes], 2)


@dataclasses.dataclass(frozen=True)
class Fp8Gemms(Gemms):
    trains: bool = False
    """Whether this is one of a layer's two passes. Each then rounds a weight, or a dense layer's
    input, both ways. The calls are the same, so XLA makes only one where it sees both."""

    def operand(
        self, x: Any, rows: jax.Array | None = None, ways: Collection[str] = BOTH_WAYS
    ) -> Any:
        if isinstance(x, Rounded):
            return x
        count = self._rows(x, {} if rows is None else {"lhs_rows": rows})
        operands = {"x": aligned(jax.lax.collapse(x, 0, 2))} | self._groups(x_rows=rows)
        ways = BOTH_WAYS if self.trains and self.is_dense else ways
        wanted = dict.fromkeys(ways, self._blocks(count, x.shape[-1]))
        blocks = self.run(_QUANTIZE, operands, wanted, None)
        return Rounded((len(self.sizes), count, x.shape[-1]), x.dtype, blocks)

    def floats(self, x: Any) -> jax.Array:
        if not isinstance(x, Rounded):
            return super().floats(x)
        assert x.floats is not None
        return x.floats

    def matmul(
        self, lhs: Parts, rhs: Parts, bias: jax.Array | None = None, dtype: Any = None, **more: Any
    ) -> jax.Array:
        rounded = [self.operand(x, more.get("lhs_rows"), [BY_ROWS]) for x in lhs]
        flags = {x: more[x] for x in ("transposed", "clears_rest") if x in more}
        options = dataclasses.replace(self.options, **flags)
        way, axis = (BY_ROWS, -2) if options.transposed else (BY_COLUMNS, -1)
        operands = named("lhs", [x.blocks[BY_ROWS] for x in rounded])
        operands |= named("rhs", [self._weight(x, way) for x in rhs])
        operands |= self._flat_bias(() if bias is None else (bias,))
        operands |= self._groups(out_rows=more.get("out_rows"))
        (entries, rows, _), columns = rounded[0].shape, rhs[0].shape[axis]
        out = self._product(
            _MATMUL, operands, (entries * rows, columns), dtype or lhs[0].dtype, options
        )
        return out.reshape(entries, rows, columns)

    def weight_grad(
        self, lhs: jax.Array, rhs: jax.Array, dtype: Any = None, **more: Any
    ) -> jax.Array:
        left, right = (
            self.operand(x, more.get(f"{name}_rows"), [BY_COLUMNS])
            for name, x in (("lhs", lhs), ("rhs", rhs))
        )
        operands = {"lhs": left.blocks[BY_COLUMNS], "rhs": right.blocks[BY_COLUMNS]}
        entries, rows, features = left.shape
        shape = self.sizes.size, features, right.shape[-1]
        out = self._product(
            _WEIGHT_GRAD, operands | self._groups(), shape, dtype or left.dtype, entries * rows
        )
        return out.reshape(*self.sizes.shape, *shape[1:])

    def activation(
        self, lhs: jax.Array, rhs: Parts, bias: Parts, keeps: bool, **more: Any
    ) -> tuple[Any, Parts]:
        x, rows = self.operand(lhs, more.pop("lhs_rows", None), [BY_ROWS]), more.get("out_rows")
        if x.dtype.itemsize == 2 and self._can_fuse(rhs):
            return self._activation_in_epilogue(x, rhs, bias, keeps, more)
        biases = bias or [None] * len(rhs)
        parts = tuple(self.matmul((x,), (w,), b, **more) for w, b in zip(rhs, biases, strict=True))
        kept, width = parts if keeps else (), self._width(parts)
        if not self._can_fuse(parts):
            wide = (self._taken(y, rows).astype(wide_dtype(y)) for y in parts)
            return reference.activate(tuple(wide), self.options).astype(x.dtype), kept
        wanted = {BY_ROWS: self._blocks(x.shape[1], width)}
        blocks = self.run(_ACTIVATION, self._preactivation(parts, rows), wanted, self.options)
        return Rounded((*x.shape[:2], width), x.dtype, blocks), kept

    def activation_grad(
        self,
        out_grad: jax.Array,
        weight: jax.Array,
        preactivation: Parts,
        factors: jax.Array | None = None,
        keeps_floats: bool = False,
        **rows: jax.Array,
    ) -> tuple[Any, Any, jax.Array | None]:
        grad = self.matmul((out_grad,), (weight,), transposed=True, lhs_rows=rows.get("lhs_rows"))
        (entries, count, _), order = grad.shape, rows.get("out_rows")
        operands = self._preactivation(preactivation, order)
        operands["out_grad"] = jax.lax.collapse(grad, 0, 2)
        if factors is not None:
            operands["factors"] = factors.ravel()

        if not self._can_fuse(preactivation):
            results = reference.pull_back(operands, operands["out_grad"], self.options)
            grads = tuple(
                dataclasses.replace(self.operand(x), floats=x)
                for y in parts_of(results, "preactivation_grad")
                for x in [y.astype(grad.dtype).reshape(entries, count, -1)]
            )
            hidden: Any = results["activated"].astype(grad.dtype).reshape(grad.shape)
        else:
            results = self._pull_back(operands, grad, preactivation, keeps_floats)
            grads = tuple(
                Rounded(
                    x.shape,
                    x.dtype,
                    {way: results[way + part] for way in BOTH_WAYS},
                    results[f"preactivation_grad{part}"].reshape(x.shape) if keeps_floats else None,
                )
                for part, x in named("", preactivation).items()
            )
            hidden = Rounded(grad.shape, grad.dtype, {BY_COLUMNS: results["activated"]})
        dots = None if factors is None else results["factors_grad"].sum(-1).reshape(factors.shape)
        return grads, hidden, dots

    def _activation_in_epilogue(
        self, x: Rounded, rhs: Parts, bias: Parts, keeps: bool, more: dict[str, Any]
    ) -> tuple[Rounded, Parts]:
        (entries, rows, _), columns, width = x.shape, rhs[0].shape[-1], self._width(rhs)
        weights = [self._weight(w, BY_COLUMNS) for w in rhs]
        operands = {"lhs": x.blocks[BY_ROWS]} | named("rhs", weights)
        operands |= self._flat_bias(bias) | self._groups(out_rows=more.get("out_rows"))
        part = jax.ShapeDtypeStruct((entries * rows, columns), x.dtype)
        wanted = {BY_ROWS: self._blocks(rows, width)}
        wanted |= named("preactivation", [part] * (len(rhs) * keeps))
        attributes = {
            **_of_activation(self.options),
            "rows": entries * rows,
            "columns": columns,
            "half": x.dtype == np.float16,
            "clears_rest": more.get("clears_rest", self.options.clears_rest),
        }
        results = self.run(_MATMUL_ACTIVATION, operands, wanted, attributes)
        kept = tuple(y.reshape(entries, rows, columns) for y in parts_of(results, "preactivation"))
        return Rounded((entries, rows, width), x.dtype, {BY_ROWS: results[BY_ROWS]}), kept

    def _pull_back(
        self, operands: Arrays, grad: jax.Array, preactivation: Parts, keeps_floats: bool
    ) -> Arrays:
        entries, count, width = grad.shape
        wanted = {"activated": self._blocks(count, width)}
        for way in BOTH_WAYS:
            wanted |= named(way, [self._blocks(count, x.shape[-1]) for x in preactivation])
        if keeps_floats:
            flat = parts_of(operands, "preactivation")
            wanted |= named(
                "preactivation_grad", [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in flat]
            )
        if "factors" in operands:
            shape = entries * count, -(-width // RUN) * _DOTS_PER_BLOCK
            wanted["factors_grad"] = jax.ShapeDtypeStruct(shape, np.float32)
        return self.run(_ACTIVATION_GRAD, operands, wanted, self.options)

    def _width(self, parts: Parts) -> int:
        """Of the activation, from the preactivation or its weights."""
        return parts[0].shape[-1] * len(parts) // (1 + self.options.gated)

    def _can_fuse(self, parts: Parts) -> bool:
        """Whether one kernel can activate and round. No block may span a packed gate's halves."""
        width = self._width(parts)
        return width % (ALIGNMENT if width == parts[0].shape[-1] else RUN) == 0

    def _flat_bias(self, parts: Parts) -> Arrays:
        return {name: aligned(jax.lax.collapse(x, 0, 2)) for name, x in self._bias(parts).items()}

    def _preactivation(self, parts: Parts, rows: jax.Array | None) -> Arrays:
        flat = [jax.lax.collapse(x, 0, 2) for x in parts]
        return named("preactivation", flat) | self._groups(out_rows=rows)

    @staticmethod
    def _taken(x: jax.Array, rows: jax.Array | None) -> jax.Array:
        return reference.take(jax.lax.collapse(x, 0, 2), rows).reshape(x.shape)

    def _groups(self, **rows: jax.Array | None) -> Arrays:
        given = {name: x for name, x in rows.items() if x is not None}
        return (
            given if self.is_dense and len(self.sizes) == 1 else given | {"group_sizes": self.sizes}
        )

    def _blocks(self, rows: int, columns: int) -> jax.ShapeDtypeStruct:
        entries, groups = self.sizes.shape
        spare = entries * rows // RUN + entries * (groups + 1)
        return _blocks(spare if "group_sizes" in self._groups() else -(-rows // RUN), columns)

    def _weight(self, weight: jax.Array | QuantizedStack, way: str) -> jax.Array:
        if isinstance(weight, QuantizedStack):
            return _from_codes(weight, way)
        stack = aligned(jax.lax.collapse(weight, 0, 2))
        matrices, rows, columns = stack.shape
        blocks = _blocks(matrices * -(-rows // RUN), columns)
        wanted = dict.fromkeys(BOTH_WAYS if self.trains else [way], blocks)
        return self.run(_QUANTIZE, {"weight": stack}, wanted, None)[way]

    def _product(
        self, kernel: Kernel, operands: Arrays, shape: tuple[int, ...], dtype: Any, options: Any
    ) -> jax.Array:
        out = jax.eval_shape(aligned, jax.ShapeDtypeStruct(shape, dtype))
        return self.run(kernel, operands, {"out": out}, options)["out"][..., : shape[-1]]

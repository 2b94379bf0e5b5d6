"""The grouped GEMM's custom calls, as the passes that build on them use them."""

import dataclasses
import itertools
import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import _extension
from jaxkern._mechanism.declaration import Arrays, Attributes, Kernel, Runner, Shaped
from jaxkern._numerics import padded, wide_dtype
from jaxkern._ops.common import pointwise
from jaxkern._ops.common.matmul import exceeds_tf32
from jaxkern._ops.gemm.quantized_stack import QuantizedStack, floats
from jaxkern._ops.gemm.reference import kernels as reference
from jaxkern._ops.gemm.reference.kernels import SEGMENT, Options, Parts, named, parts_of
from jaxkern._ops.pointwise import activation_code
from jaxkern._ops.quantization import group_attributes

# Rows are copied 16 bytes at a time, and the epilogues work on 8 columns.
ALIGNMENT = 8
_TOO_MANY = 2**30


def workspace(buffers: Shaped) -> int:
    matrices = buffers["weight"].shape[0] if "weight" in buffers else 1
    entries, groups = buffers["group_sizes"].shape if "group_sizes" in buffers else (matrices, 1)
    if entries * groups >= _TOO_MANY:
        raise ValueError(
            f"the kernels take fewer than 2**30 groups in all, but vmap makes {entries} calls with "
            f"{groups} groups each. Map over fewer at a time."
        )
    return _extension.kernels.gemm_workspace(entries, groups)


def _attributes(options: Options) -> Attributes:
    flags = {x: getattr(options, x) for x in ("gated", "gate_first", "transposed", "clears_rest")}
    return flags | {
        "activation": activation_code(options.activation),
        "highest_precision": exceeds_tf32(options.precision),
    }


KERNELS = _MATMUL, _WEIGHT_GRAD, _ACTIVATION, _ACTIVATION_GRAD, _QUANTIZED = (
    Kernel("jaxkern_gemm", reference.matmul, _attributes, workspace),
    Kernel("jaxkern_gemm_weight_grad", reference.weight_grad, _attributes, workspace),
    Kernel("jaxkern_gemm_activation", reference.activation, _attributes, workspace),
    Kernel("jaxkern_gemm_activation_grad", reference.activation_grad, _attributes, workspace),
    Kernel("jaxkern_gemm_quantized", attributes=group_attributes),
)


def on_hopper() -> bool:
    """Whether Hopper's kernels run, which is assumed where there is no GPU."""
    is_hopper = all(gpu.compute_capability == "9.0" for gpu in _extension.local_gpus())
    return is_hopper and os.environ.get("JAXKERN_PORTABLE") != "1"


def rivals_xla(dtype: Any) -> bool:
    """Whether a GEMM runs the Hopper kernel."""
    return dtype.itemsize == 2 and on_hopper()


def aligned(x: jax.Array) -> jax.Array:
    return padded(x, ALIGNMENT)


def uncovered(operands: Shaped, options: Any = None) -> str | None:
    for name, operand in operands.items():
        if max(math.prod(operand.shape[:-1]), *operand.shape) + ALIGNMENT > _TOO_MANY:
            return (
                f"the kernels take fewer than 2**30 rows and columns, but {name} has the shape "
                f"{operand.shape}"
            )
    return pointwise.too_wide_a_dtype(operands)


def _stacks_that_pay(weights: Sequence[Any], rows: int) -> list[QuantizedStack]:
    """All the weights if the weight-only kernel should take them, and else none."""
    pay = all(isinstance(x, QuantizedStack) and x.pays_for(rows) for x in weights)
    return list(weights) if pay else []


@dataclasses.dataclass(frozen=True)
class Gemms:
    """GEMMs over one set of groups. Every array has a leading axis of entries, which weights may
    share, and then rows or groups. `*_rows` are flat, and gather or scatter through all entries."""

    run: Runner
    options: Options
    sizes: jax.Array
    """`[entries, groups]`."""
    is_dense: bool = False
    """Whether one group has all rows."""

    def operand(self, x: Any, rows: jax.Array | None = None, ways: Collection[str] = ()) -> Any:
        """Prepares what several GEMMs take, each with these same `rows`. Only fp8 has any work."""
        return x

    def floats(self, x: Any) -> jax.Array:
        """The array that an operand stands for."""
        array: jax.Array = x
        return array

    def matmul(
        self, lhs: Parts, rhs: Parts, bias: jax.Array | None = None, dtype: Any = None, **more: Any
    ) -> jax.Array:
        """With `transposed=True`, pairs add their products."""
        if stacks := _stacks_that_pay(rhs, lhs[0].shape[1]):
            return self._weight_only(lhs[0], stacks[0], bias, dtype, **more)
        rhs = tuple(map(floats, rhs))
        operands = (
            named("lhs", lhs) | named("rhs", rhs) | self._bias(() if bias is None else (bias,))
        )
        columns = rhs[0].shape[-2 if more.get("transposed") else -1]
        wanted = {"out": ((lhs[0].shape[1], columns), dtype or lhs[0].dtype)}
        return self._call(_MATMUL, operands, wanted, **more)["out"]

    def weight_grad(
        self, lhs: jax.Array, rhs: jax.Array, dtype: Any = None, **more: Any
    ) -> jax.Array:
        shape = self.sizes.shape[1], lhs.shape[-1], rhs.shape[-1]
        operands, wanted = {"lhs": lhs, "rhs": rhs}, {"out": (shape, dtype or lhs.dtype)}
        return self._call(_WEIGHT_GRAD, operands, wanted, **more)["out"]

    def bias_grad(
        self, grad: jax.Array, factors: jax.Array | None = None, **rows: jax.Array
    ) -> jax.Array:
        """Each group's sum of its rows, as the gradient of a weight whose input is the factor."""
        shape = (*(grad.shape[:2] if factors is None else factors.shape), ALIGNMENT)
        lhs = jnp.broadcast_to(1 if factors is None else factors[..., None], shape)
        grad, options = self.floats(grad), dataclasses.replace(self.options, fp8=False)
        rhs = aligned(grad) if self.options.fp8 else grad
        exact = Gemms(self.run, options, self.sizes, self.is_dense)
        sums = exact.weight_grad(lhs.astype(grad.dtype), rhs, wide_dtype(grad), **rows)
        return sums[:, :, 0, : grad.shape[-1]]

    def activation(
        self, lhs: jax.Array, rhs: Parts, bias: Parts, keeps: bool, **more: Any
    ) -> tuple[jax.Array, Parts]:
        """The result and, if it `keeps` that, the preactivation."""
        rows, columns = self._rows(lhs, more), rhs[0].shape[-1]
        if stacks := _stacks_that_pay(rhs, rows):
            return self._weight_only_activation(lhs, stacks, bias, keeps, more)
        rhs = tuple(map(floats, rhs))
        width = columns // 2 if self.options.gated and len(rhs) == 1 else columns
        wanted = {"out": ((rows, width), lhs.dtype)}
        wanted |= named("preactivation", [((rows, columns), lhs.dtype)] * (len(rhs) * keeps))
        operands = {"lhs": lhs} | named("rhs", rhs) | self._bias(bias)
        results = self._call(_ACTIVATION, operands, wanted, **more)
        return results["out"], parts_of(results, "preactivation")

    def activation_grad(
        self,
        out_grad: jax.Array,
        weight: jax.Array,
        preactivation: Parts,
        factors: jax.Array | None = None,
        keeps_floats: bool = False,
        **rows: jax.Array,
    ) -> tuple[Parts, jax.Array, jax.Array | None]:
        """For `factors * activation(preactivation) @ weight`: the preactivation's gradient, the
        weight's input, and the factors' gradient. `floats` takes the first if it `keeps_floats`."""
        count, width, dtype = self._rows(out_grad, rows), weight.shape[-2], out_grad.dtype
        operands = {"lhs": out_grad, "rhs": weight} | named("preactivation", preactivation)
        wanted = named("preactivation_grad", [(x.shape[1:], dtype) for x in preactivation])
        wanted["activated"] = (count, width), dtype
        if factors is not None:
            operands["factors"] = factors
            wanted["factors_grad"] = (count, -(-width // SEGMENT)), factors.dtype
        results = self._call(_ACTIVATION_GRAD, operands, wanted, transposed=True, **rows)
        dots = None if factors is None else results["factors_grad"].sum(-1)
        return parts_of(results, "preactivation_grad"), results["activated"], dots

    def _weight_only(
        self,
        lhs: jax.Array,
        rhs: QuantizedStack,
        bias: jax.Array | None,
        dtype: Any = None,
        **rows: jax.Array,
    ) -> jax.Array:
        """For one entry."""
        x, leaves = lhs[0], dict(rhs.leaves)
        if (order := leaves.pop("order", None)) is not None:
            own = jnp.repeat(order, self.sizes[0], 0, total_repeat_length=len(x))
            x = jnp.take_along_axis(x, own, -1)
        operands = {"lhs": x, **leaves, "group_sizes": self.sizes, **rows}
        operands |= {} if bias is None else {"bias": bias[0]}
        out = jax.ShapeDtypeStruct((len(x), rhs.shape[-1]), dtype or x.dtype)
        return self.run(_QUANTIZED, operands, {"out": out}, rhs.options)["out"][None]

    def _weight_only_activation(
        self,
        lhs: jax.Array,
        rhs: list[QuantizedStack],
        bias: Parts,
        keeps: bool,
        more: dict[str, Any],
    ) -> tuple[jax.Array, Parts]:
        """The rows are so few beside the weights that XLA may gather and activate them."""
        lhs = lhs[:, more["lhs_rows"]] if "lhs_rows" in more else lhs
        parts = [self._weight_only(lhs, *pair) for pair in itertools.zip_longest(rhs, bias)]
        out = reference.activate(tuple(x.astype(wide_dtype(x)) for x in parts), self.options)
        kept = (reference.put(x[0], more.get("out_rows"))[None] for x in parts if keeps)
        return out.astype(lhs.dtype), tuple(kept)

    @staticmethod
    def _bias(parts: Parts) -> Arrays:
        return named("bias", [x.astype(wide_dtype(x)) for x in parts])

    def _rows(self, lhs: jax.Array, more: dict[str, Any]) -> int:
        """Of an entry."""
        if "lhs_rows" not in more:
            return lhs.shape[1]
        return more["lhs_rows"].shape[0] // max(len(self.sizes), 1)

    def _call(self, kernel: Kernel, operands: Arrays, wanted: Any, **more: Any) -> Arrays:
        """`wanted` has one entry's shapes and the dtypes. `more` has row indices and options."""
        entries = len(self.sizes)
        flat = {name: jax.lax.collapse(x, 0, 2) for name, x in operands.items()}
        flat |= {name: more.pop(name) for name in list(more) if name.endswith("_rows")}
        if not self.is_dense or entries != 1:
            flat["group_sizes"] = self.sizes
        shapes = {
            name: jax.ShapeDtypeStruct((entries * shape[0], *shape[1:]), dtype)
            for name, (shape, dtype) in wanted.items()
        }
        results = self.run(kernel, flat, shapes, dataclasses.replace(self.options, **more))
        return {name: results[name].reshape(entries, *shape) for name, (shape, _) in wanted.items()}

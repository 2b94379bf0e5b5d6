"""What a dense MLP and a mixture of experts share: their arguments, and their declaration."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism import primitive
from jaxkern._mechanism.declaration import (
    GRAD,
    Arrays,
    Body,
    Exchange,
    MeshAxes,
    Operation,
    Pass,
    Shaped,
)
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm import kernels, passes
from jaxkern._ops.gemm.fp8 import PRECISION, checked_fp8
from jaxkern._ops.gemm.reference import dense
from jaxkern._ops.gemm.reference.kernels import Options, named
from jaxkern._ops.pointwise import checked_activation, in_halves
from jaxkern._ops.quantization import QuantizedWeight, checked_leaves


@dataclasses.dataclass(frozen=True)
class Layers:
    """Checked weights and biases by their operands' names, and what stands between them."""

    arrays: dict[str, Any]
    options: Options

    @property
    def is_packed(self) -> bool:
        """Whether one matrix holds the gate's columns and up's."""
        return self.options.gated and "weight_in_up" not in self.arrays

    def operands(self, dtype: Any) -> dict[str, Any]:
        """Quantized weights stay as they are, for `with_leaves`."""
        arrays = {
            name: x.astype(dtype) if "weight" in name else x
            for name, x in self.arrays.items()
            if not isinstance(x, QuantizedWeight)
        }
        return self.arrays | {
            name: in_halves(x) if self.is_packed and name.endswith("_in") else x
            for name, x in arrays.items()
        }


def checked_weight(name: str, weight: Any) -> Any:
    if isinstance(weight, QuantizedWeight):
        checked_leaves(name, weight)
        return weight
    return arguments.floats(name, weight)


def checked_bias(name: str, bias: Any, weight_name: str, weight: Any) -> jax.Array:
    bias = arguments.reals(name, bias)
    fix = f"Pass the bias of the same layer as {weight_name}"
    meaning = f"one number for each column of {weight_name}"
    arguments.require_shape(name, bias, (*weight.shape[:-2], weight.shape[-1]), meaning, fix)
    return bias


def _is_pair(value: Any, rank: int) -> bool:
    """Two arrays of at least that rank, as opposed to one array as a nested list."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return all(len(getattr(x, "shape", ())) >= rank for x in value)


def _first_weights(x: jax.Array, weight_in: Any, gated: bool, stack: str) -> list[Any]:
    is_pair = _is_pair(weight_in, 2)
    if is_pair and not gated:
        raise ValueError(
            "weight_in may be a pair (gate, up) only in a gated MLP, but gated is False. Pass "
            "gated=True, or one matrix."
        )
    weights = [checked_weight("weight_in", w) for w in (weight_in if is_pair else [weight_in])]
    shape = weights[0].shape
    if len(shape) != 2 + bool(stack) or shape[-2] != x.shape[-1]:
        raise ValueError(
            f"weight_in must be [{stack}K, N] for an input of shape [..., K], but got {shape} and "
            f"{x.shape}. Swap the last axes of a weight that is laid out as [N, K], and take one "
            "layer of a stack with jax.lax.scan, jax.vmap or jax.tree.map."
        )
    if weights[-1].shape != shape:
        raise ValueError(
            f"The gate and up of weight_in must have one shape, but got {shape} and "
            f"{weights[-1].shape}. Pass the two matrices of the same layer."
        )
    if gated and not is_pair and shape[-1] % 2:
        raise ValueError(
            f"weight_in of a gated MLP must be [{stack}K, 2 * W], but got {shape}. Concatenate the "
            "up and gate weights along their columns, or pass the pair (gate, up)."
        )
    return weights


def checked_layers(
    x: jax.Array,
    given: Sequence[Any],
    activation: Any,
    gated: Any,
    gate_first: Any,
    precision: Any,
    fp8: Any,
    stack: str = "",
) -> Layers:
    """`given` is both weights with their biases. `stack` names any leading axis, as in `"E, "`."""
    weight_in, bias_in, weight_out, bias_out = given
    gated, gate_first = arguments.flag("gated", gated), arguments.flag("gate_first", gate_first)
    activation = checked_activation(activation, gated)
    if gate_first and not gated:
        raise ValueError(
            "gate_first applies only to a gated MLP, but gated is False. Pass gated=True, or leave "
            "gate_first out."
        )
    arguments.require_axes("x", x, 1, "[..., K]")
    first, second = (
        _first_weights(x, weight_in, gated, stack),
        checked_weight("weight_out", weight_out),
    )
    *leading, _, columns = first[0].shape
    width = columns // 2 if gated and len(first) == 1 else columns
    if second.shape[:-1] != (*leading, width):
        raise ValueError(
            f"weight_out must be [{stack}W, N] with [{stack}W] = {[*leading, width]}, but got "
            f"{second.shape}. Swap the last axes of a weight that is laid out as [N, W]. A gate "
            "halves the columns of one weight_in."
        )

    arrays = named("weight_in", first) | {"weight_out": second}
    if bias_in is not None:
        if _is_pair(bias_in, 1 + len(leading)) != (len(first) == 2):
            raise ValueError(
                "bias_in must be a pair (gate, up) if and only if weight_in is one. Pass it in the "
                "same form, as arrays, with zeros and not None for a half that has no bias."
            )
        biases = bias_in if len(first) == 2 else [bias_in]
        arrays |= named(
            "bias_in", [checked_bias("bias_in", b, "weight_in", first[0]) for b in biases]
        )
    if bias_out is not None:
        arrays["bias_out"] = checked_bias("bias_out", bias_out, "weight_out", second)
    fp8 = checked_fp8(fp8, precision, {"x": x} | arrays)
    precision = PRECISION if fp8 else arguments.precision(precision, x.dtype)
    return Layers(arrays, Options(precision, activation, gated, gate_first, fp8=fp8))


def with_one_bias(body: Body, bias: str, mesh_axes: MeshAxes) -> Body:
    """Under tensor parallelism the devices' results are summed, so only the first adds a bias."""

    def once(arrays: Arrays, name: str) -> Arrays:
        if name not in arrays:
            return arrays
        return arrays | {name: jnp.where(jax.lax.axis_index(mesh_axes) == 0, arrays[name], 0)}

    return lambda operands, options: once(body(once(operands, bias), options), bias + GRAD)


def declare(
    name: str,
    compositions: Sequence[passes.Composition],
    is_packed: bool,
    inputs: dict[str, str],
    stack: str = "",
    choices: str = "",
    **fields: Any,
) -> Operation:
    """`inputs` has the axes of all operands but the layers'. `stack` is any leading axis of those,
    and `choices` one of the preactivation, after the tokens."""
    hidden = "halves hidden" if is_packed else "hidden"
    layers = (
        named("weight_in", [f"features {hidden}"] * 2)
        | named("bias_in", [hidden] * 2)
        | {"weight_out": "hidden outputs", "bias_out": "outputs"}
    )
    axes = inputs | {array: f"{stack} {own}" for array, own in layers.items()}
    weights = {array for array, own in axes.items() if "tokens" not in own}
    axes |= {"out": "tokens outputs"} | named("preactivation", [f"tokens {choices} {hidden}"] * 2)
    forward, backward = pairs = [passes.bodies(x, axes, weights) for x in compositions]

    def tensor_parallel(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
        wrap = functools.partial(with_one_bias, bias="bias_out", mesh_axes=mesh_axes)
        return [(wrap(plain), wrap(composite)) for plain, composite in pairs]

    def results(operands: Shaped, options: Any) -> dict[str, Any]:
        return dict.fromkeys(("out", *kept_names(operands)), operands["x"].dtype)

    usual: dict[str, Any] = {
        "saved": lambda operands, options: kept_names(operands),
        "uncovered": kernels.uncovered,
        "kernels": passes.KERNELS,
    }
    return primitive.register(
        Operation(
            name=name,
            forward=Pass(f"jaxkern_{name}_forward", forward[0], composite=forward[1]),
            backward=Pass(f"jaxkern_{name}_backward", backward[0], composite=backward[1]),
            axes=axes,
            independent={"tokens", *stack.split()},
            exchange=Exchange("hidden", tensor_parallel),
            hands_on={"halves": "hidden"} if is_packed else {},
            pools="tokens",
            broadcast=weights,
            results=results,
            required={"out_grad"},
            narrowed=dense.narrowed,
            **usual | fields,
        )
    )


def kept_names(operands: Shaped) -> tuple[str, ...]:
    return ("preactivation", "preactivation_up")[: 1 + ("weight_in_up" in operands)]

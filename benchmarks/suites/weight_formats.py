"""int4, MXFP4 and fp8 weights, in one GEMM and in experts, beside bfloat16 weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from harness.case import Case, Function, array
from harness.results import DENSE_WEIGHTS, FORWARD, OURS
from suites.quantization import SHAPE

FORMATS = ("int4", "mxfp4", "fp8")


def _random_weight(format: Any, shape: tuple[int, ...]) -> jk.QuantizedWeight:
    floats = jax.random.normal(jax.random.key(1234), shape, jnp.bfloat16) / 64
    return jk.quantize(floats, format=format, implementation="xla")


class _Weight:
    """A case's inputs for one weight: its leaves, and then the floats that they stand for."""

    def __init__(self, name: str, format: str, shape: tuple[int, ...]) -> None:
        make = functools.partial(_random_weight, format, shape)
        leaves, self._tree = jax.tree.flatten(jax.eval_shape(make))
        self.bytes = sum(x.size * x.dtype.itemsize for x in leaves)
        self.inputs = {f"{name} leaf {i}": array(x.shape, x.dtype) for i, x in enumerate(leaves)}
        # All must be of one weight, so each ignores the numbers that were drawn for it.
        self.draws: dict[str, Function] = {
            leaf: functools.partial(lambda i, _: jax.tree.leaves(make())[i], i)
            for i, leaf in enumerate(self.inputs)
        }
        self.inputs[name] = array(shape)
        self.draws[name] = lambda _: jk.dequantize(make(), implementation="xla")

    def quantized(self, inputs: tuple[jax.Array, ...]) -> jk.QuantizedWeight:
        weight: jk.QuantizedWeight = self._tree.unflatten(inputs[:-1])
        return weight


_weight = functools.cache(_Weight)


def matmul(format: str, tokens: int, shape: tuple[int, int] = SHAPE) -> Case:
    weight = _weight("weight", format, shape)

    def ours(x: jax.Array, *inputs: jax.Array) -> jax.Array:
        return jk.quantized_matmul(x, weight.quantized(inputs), implementation="cuda")

    def dense(x: jax.Array, *inputs: jax.Array) -> jax.Array:
        return x @ inputs[-1]

    return Case(
        group=format,
        label=f"M {tokens}, {shape[0]} x {shape[1]}",
        inputs={"x": array((tokens, shape[0])), **weight.inputs},
        outputs={"out": array((tokens, shape[1]))},
        contenders={OURS: ours, DENSE_WEIGHTS: dense},
        oracle=dense,
        work={FORWARD: weight.bytes},
        unit="ms",
        from_normal=weight.draws,
        passes=(FORWARD,),
    )


def experts(format: str, rows: int = 64, shape: tuple[int, int, int] = (32, 2880, 5760)) -> Case:
    """The first layer of gpt-oss-20b's experts, for 16 tokens. Both sides are `jk.ragged_dot`."""
    weight, (groups, features, columns) = _weight("rhs", format, shape), shape
    sizes = np.random.default_rng(0).multinomial(rows, np.full(groups, 1 / groups))

    def ours(lhs: jax.Array, sizes: jax.Array, *inputs: jax.Array) -> jax.Array:
        return jk.ragged_dot(lhs, weight.quantized(inputs), sizes, implementation="cuda")

    def dense(lhs: jax.Array, sizes: jax.Array, *inputs: jax.Array) -> jax.Array:
        return jk.ragged_dot(lhs, inputs[-1], sizes, implementation="cuda")

    def oracle(lhs: jax.Array, _: jax.Array, *inputs: jax.Array) -> jax.Array:
        return (lhs @ inputs[-1])[np.repeat(np.arange(groups), sizes), np.arange(rows)]

    return Case(
        group=format,
        label=f"{rows} rows in {groups} experts, {features} x {columns}",
        inputs={
            "lhs": array((rows, features)),
            "sizes": array((groups,), "int32"),
            **weight.inputs,
        },
        outputs={"out": array((rows, columns))},
        contenders={OURS: ours, DENSE_WEIGHTS: dense},
        oracle=oracle,
        work={FORWARD: weight.bytes * np.count_nonzero(sizes) / groups},
        unit="ms",
        from_normal=weight.draws,
        given={"sizes": sizes.astype(np.int32)},
        passes=(FORWARD,),
    )


def formats() -> list[Case]:
    return [*(matmul(x, tokens) for x in FORMATS for tokens in (1, 16, 64)), experts("mxfp4")]


def more_tokens() -> list[Case]:
    return [matmul(x, tokens) for x in FORMATS for tokens in (128, 256, 512, 4096)]


SUITES = {"weight-formats": formats, "weight-formats-prefill": more_tokens}

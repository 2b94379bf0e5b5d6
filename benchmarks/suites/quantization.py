"""The weight-only int8 GEMM beside the one with bfloat16 weights, and both conversions."""

import functools

import jax
import jax.numpy as jnp

import jaxkern as jk
from harness.case import Case, Function
from harness.results import DENSE_WEIGHTS, FORWARD, OURS
from peers import quantization as plain

# Every weight is several times the L2 cache, which would otherwise serve the repeated runs.
SHAPE = (8192, 28672)
GROUP_SIZE = 128


def _bytes(*arrays: jax.ShapeDtypeStruct) -> dict[str, float]:
    return {FORWARD: sum(x.size * x.dtype.itemsize for x in arrays)}


def _forms(shape: tuple[int, int], group_size: int) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        "values": jax.ShapeDtypeStruct(shape, "int8"),
        "scales": jax.ShapeDtypeStruct((shape[0] // group_size, shape[1]), "float32"),
        "weight": jax.ShapeDtypeStruct(shape, "bfloat16"),
    }


def _weight(values: jax.Array, scales: jax.Array) -> jk.QuantizedWeight:
    group_size = len(values) // len(scales)
    return jk.QuantizedWeight(values, scales, group_size=group_size, dtype=jnp.bfloat16)


@functools.cache
def _draws(shape: tuple[int, int], group_size: int) -> dict[str, Function]:
    """All forms must be of one weight, so each ignores the numbers that were drawn for it."""

    def leaves() -> tuple[jax.Array, jax.Array]:
        return plain.quantize(jax.random.normal(jax.random.key(1234), shape) / 64, group_size)

    return {
        "values": lambda _: leaves()[0],
        "scales": lambda _: leaves()[1],
        "weight": lambda _: plain.dequantize(*leaves()),
    }


def matmul(tokens: int, shape: tuple[int, int] = SHAPE, group_size: int = GROUP_SIZE) -> Case:
    def ours(x: jax.Array, values: jax.Array, scales: jax.Array, _: jax.Array) -> jax.Array:
        return jk.quantized_matmul(x, _weight(values, scales), implementation="cuda")

    def xla(x: jax.Array, values: jax.Array, scales: jax.Array, _: jax.Array) -> jax.Array:
        return x @ plain.dequantize(values, scales).astype(x.dtype)

    x, out = (jax.ShapeDtypeStruct((tokens, size), "bfloat16") for size in shape)
    forms = _forms(shape, group_size)
    return Case(
        group="quantized_matmul",
        label=f"M {tokens}, {shape[0]} x {shape[1]}, groups of {group_size}",
        inputs={"x": x, **forms},
        outputs={"out": out},
        contenders={OURS: ours, "XLA": xla, DENSE_WEIGHTS: lambda x, *forms: x @ forms[-1]},
        oracle=xla,
        work=_bytes(x, forms["values"], forms["scales"], out),
        unit="ms",
        from_normal=_draws(shape, group_size),
        passes=(FORWARD,),
    )


def quantize(shape: tuple[int, int] = SHAPE) -> Case:
    forms = _forms(shape, GROUP_SIZE)
    xla = functools.partial(plain.quantize, group_size=GROUP_SIZE)
    ours = functools.partial(jk.quantize, group_size=GROUP_SIZE, implementation="cuda")
    return Case(
        group="quantize",
        label=str(shape),
        inputs={"weight": forms["weight"]},
        outputs={name: forms[name] for name in ("values", "scales")},
        contenders={OURS: ours, "XLA": xla},
        oracle=xla,
        work=_bytes(*forms.values()),
        unit="ms",
        passes=(FORWARD,),
    )


def dequantize(shape: tuple[int, int] = SHAPE) -> Case:
    forms = _forms(shape, GROUP_SIZE)
    return Case(
        group="dequantize",
        label=str(shape),
        inputs={name: forms[name] for name in ("scales", "values")},
        outputs={"weight": forms["weight"]},
        contenders={
            OURS: lambda scales, values: jk.dequantize(
                _weight(values, scales), implementation="cuda"
            ),
            "XLA": lambda scales, values: plain.dequantize(values, scales).astype(jnp.bfloat16),
        },
        oracle=lambda scales, values: plain.dequantize(values, scales),
        work=_bytes(*forms.values()),
        unit="ms",
        from_normal=_draws(shape, GROUP_SIZE),
        tolerance=float(jnp.finfo(jnp.bfloat16).eps),
        passes=(FORWARD,),
    )


def matmuls() -> list[Case]:
    return [matmul(tokens) for tokens in (1, 16, 64)]


def other_shapes() -> list[Case]:
    return [
        # 256 is the most that the kernel takes.
        *(matmul(tokens) for tokens in (32, 256, 272, 4096)),
        matmul(16, group_size=32),
        matmul(16, SHAPE[::-1]),
        matmul(16, (4096, 50_257)),
        quantize(),
        dequantize(),
    ]


SUITES = {"quantized": matmuls, "quantized-shapes": other_shapes}

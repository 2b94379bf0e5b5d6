"""What is checked: a call or more of each family, each in about 1 GiB of the GPU."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern._check import plain
from jaxkern._mechanism.declaration import Shape
from jaxkern._ops.gemm import on_hopper

Function = Callable[..., Any]
# A prime, so that no two rows of an array are the same.
_DISTINCT_VALUES = 1_000_003


class Draw:
    """Seeded inputs, from NumPy because `jax.random` would compile a program for each shape."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, shape: Shape, deviation: float = 1, dtype: Any = jnp.bfloat16) -> jax.Array:
        values = deviation * self._rng.standard_normal(_DISTINCT_VALUES, np.float32)
        return jnp.asarray(np.resize(values.astype(dtype), shape))

    def weight(self, *shape: int) -> jax.Array:
        return self.normal(shape, shape[-2] ** -0.5)

    def integers(self, shape: Shape, low: int, high: int, dtype: Any = np.int32) -> jax.Array:
        return jnp.asarray(self._rng.integers(low, high, shape, dtype))


@dataclasses.dataclass(frozen=True)
class Case:
    """The functions take the same arguments, and give one array."""

    name: str
    arguments: Callable[[Draw], Sequence[Any]]
    ours: Function
    xla: Function | None = None
    cudnn: Function | None = None
    gradients: int = 0
    """How many of the first arguments get one."""


def cases(k: int = 1024) -> list[Case]:
    """Large sizes are multiples of `k`, which is one of 128."""
    families = _attention(k), _layers(k), _rows(k), _serving(k), _quantized(k)
    return [case for family in families for case in family]


def _attention(k: int) -> list[Case]:
    def attention(name: str, shape: Shape, key_heads: int, is_causal: bool) -> Case:
        cached = (*shape[:2], key_heads, shape[3])
        peer = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
        return Case(
            f"{name} {shape}",
            lambda draw: [draw.normal(x) for x in (shape, cached, cached)],
            functools.partial(jk.dot_product_attention, is_causal=is_causal),
            functools.partial(peer, implementation="xla"),
            functools.partial(peer, implementation="cudnn"),
            gradients=3,
        )

    return [
        attention("Attention, causal, GQA", (1, 2 * k, 16, 128), 4, True),
        attention("Attention", (4, k, 16, 64), 16, False),
        Case(
            f"interleaved.selfatt_qk {k // 2} x 16",
            lambda draw: [draw.normal((k // 2, 16, 16 * 3 * 64))],
            functools.partial(jk.interleaved.selfatt_qk, heads=16),
            functools.partial(plain.selfatt_qk, heads=16),
            gradients=1,
        ),
    ]


def _layers(k: int) -> list[Case]:
    def matrices(draw: Draw, width: int, hidden: int, *experts: int) -> list[jax.Array]:
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return [draw.weight(*experts, *shape) for shape in shapes]

    def routing(draw: Draw) -> list[jax.Array]:
        return [draw.normal((4 * k, 2)), draw.integers((4 * k, 2), 0, 8)]

    swiglu: dict[str, Any] = {"activation": "silu", "gated": True}
    fp8 = Case(
        f"linear, fp8 {4 * k} x {4 * k} x {4 * k}",
        lambda draw: [draw.normal((4 * k, 4 * k)), draw.weight(4 * k, 4 * k)],
        functools.partial(jk.linear, fp8=True),
        jnp.matmul,
        gradients=2,
    )
    return [
        Case(
            f"mlp, gated {4 * k} x {k} x {4 * k}",
            lambda draw: [draw.normal((4 * k, k)), *matrices(draw, k, 4 * k)],
            lambda x, gate, up, down: jk.mlp(x, (gate, up), None, down, **swiglu),
            plain.mlp,
            gradients=4,
        ),
        *([fp8] if on_hopper() else []),
        Case(
            f"moe_mlp, 2 of 8, {4 * k} x {k} x {k}",
            lambda draw: [draw.normal((4 * k, k)), *matrices(draw, k, k, 8), *routing(draw)],
            lambda x, gate, up, down, weights, experts: jk.moe_mlp(
                x, experts, weights, (gate, up), None, down, **swiglu
            ),
            plain.moe_mlp,
            gradients=5,
        ),
        Case(
            f"linear_cross_entropy {2 * k} x {k} x {32 * k}",
            lambda draw: [
                draw.normal((2 * k, k)),
                draw.normal((32 * k, k), k**-0.5),
                draw.integers((2 * k,), 0, 32 * k),
            ],
            jk.linear_cross_entropy,
            plain.linear_cross_entropy,
            gradients=2,
        ),
    ]


def _rows(k: int) -> list[Case]:
    rows, heads = (8 * k, 4 * k), (8 * k, k // 32, 128)
    return [
        Case(
            f"layer_norm {rows}",
            lambda draw: [draw.normal(x) for x in (rows, rows[1:], rows[1:])],
            jk.layer_norm,
            plain.layer_norm,
            gradients=3,
        ),
        Case(
            f"softmax {(k, 32 * k)}",
            lambda draw: [draw.normal((k, 32 * k))],
            jk.softmax,
            plain.softmax,
            gradients=1,
        ),
        Case(
            f"cross_entropy {(k, 32 * k)}",
            lambda draw: [draw.normal((k, 32 * k)), draw.integers((k,), 0, 32 * k)],
            jk.cross_entropy,
            plain.cross_entropy,
            gradients=1,
        ),
        Case(
            f"gated_activation {rows}",
            lambda draw: [draw.normal(rows), draw.normal(rows)],
            functools.partial(jk.gated_activation, activation="silu"),
            plain.swiglu,
            gradients=2,
        ),
        Case(
            f"rope {heads}",
            lambda draw: [draw.normal(heads), jnp.arange(heads[0])],
            jk.rope,
            plain.rope,
            gradients=1,
        ),
    ]


def _serving(k: int) -> list[Case]:
    cache, pool = (16, 4 * k, 8, 128), (k // 2, 16, 8, 128)

    def pages(draw: Draw, dtype: Any) -> list[jax.Array]:
        """Four sequences' caches, and a table that takes the pages in reverse."""
        table = jnp.asarray(np.arange(pool[0], dtype=np.int32)[::-1].reshape(4, -1))
        return [draw.normal(pool, dtype=dtype), draw.normal(pool, dtype=dtype), table]

    def prefill(qkv: jax.Array, keys: jax.Array, values: jax.Array, table: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"heads": 32, "rotary_dim": 128, "page_table": table}
        return jk.inference.cached_attention(qkv, keys, values, k, **options)[0]

    def chained(x: jax.Array, weight_in: jax.Array, weight_out: jax.Array) -> jax.Array:
        return jk.mlp(jk.rms_norm(x), weight_in, None, weight_out, activation="silu", gated=True)

    return [
        Case(
            f"chain, a norm and an mlp 4 x {4 * k} x {8 * k}",
            lambda draw: [
                draw.normal((4, 4 * k)),
                draw.weight(4 * k, 16 * k),
                draw.weight(8 * k, 4 * k),
            ],
            jk.inference.chain(chained),
        ),
        Case(
            f"cached_attention, paged 4 x {k // 4}",
            lambda draw: [draw.normal((4, k // 4, 48 * 128)), *pages(draw, jnp.bfloat16)],
            prefill,
        ),
        Case(
            f"decode_attention {cache}",
            lambda draw: [
                draw.normal((16, 1, 32, 128)),
                draw.normal(cache),
                draw.normal(cache),
                draw.integers((16,), 3 * k, 4 * k),
            ],
            jk.decode_attention,
            functools.partial(plain.decode, implementation="xla"),
            functools.partial(plain.decode, implementation="cudnn"),
        ),
        Case(
            f"decode_attention, paged fp8 4 x {2 * k}",
            lambda draw: [draw.normal((4, 1, 32, 128)), *pages(draw, jnp.float8_e4m3fn)],
            lambda query, keys, values, table: jk.decode_attention(
                query, keys, values, 2 * k, page_table=table
            ),
        ),
        Case(
            f"sample, top-p {(k // 8, 128 * k)}",
            lambda draw: [
                draw.normal((k // 8, 128 * k), 3, np.float32),
                draw.integers((k // 8, 2), 0, 2**32, np.uint32),
            ],
            lambda logits, keys: jk.sample(logits, keys, top_p=0.9)[0],
            functools.partial(plain.sample, top_p=0.9),
        ),
    ]


def _quantized(k: int) -> list[Case]:
    matrix, stack = (4 * k, 28 * k), (8, 2 * k, 4 * k)

    def both_forms(draw: Draw, shape: Shape, format: Any) -> list[Any]:
        weight = jk.quantize(draw.weight(*shape), format=format, implementation="xla")
        return [weight, jk.dequantize(weight, implementation="xla")]

    return [
        Case(
            f"quantized_matmul, int4 16 x {4 * k} x {28 * k}",
            lambda draw: [draw.normal((16, 4 * k)), *both_forms(draw, matrix, "int4")],
            lambda x, weight, _: jk.quantized_matmul(x, weight),
            lambda x, _, floats: x @ floats,
        ),
        Case(
            f"ragged_dot, mxfp4 32 x {2 * k} x {4 * k}",
            lambda draw: [
                draw.normal((32, 2 * k)),
                draw.integers((8,), 0, 5),
                *both_forms(draw, stack, "mxfp4"),
            ],
            lambda x, sizes, weight, _: jk.ragged_dot(x, weight, sizes),
            lambda x, sizes, _, floats: jax.lax.ragged_dot(x, floats, sizes),
        ),
        Case(
            f"quantize and dequantize, int8 {stack}",
            lambda draw: [draw.weight(*stack)],
            lambda weight: jk.dequantize(jk.quantize(weight)),
        ),
    ]

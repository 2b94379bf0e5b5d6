"""The grouped GEMM, mixtures of experts and the gated MLP."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from harness.case import Case, Function, K, array
from harness.results import FORWARD, OURS, PASSES, TRAINING, WITHOUT_FP8
from peers import experts as plain


def _flops(forward: float) -> dict[str, float]:
    return {FORWARD: forward, TRAINING: 3 * forward}


def _shares(rng: np.random.Generator, groups: int) -> np.ndarray:
    """Uneven, as a trained router's are."""
    return rng.dirichlet(np.full(groups, 8))


def _unit_gain(*names: str) -> dict[str, Function]:
    return dict.fromkeys(names, lambda normal: normal * normal.shape[-2] ** -0.5)


def _by_group(group_of_row: np.ndarray, groups: int) -> np.ndarray:
    """For the oracles: each group's rows, padded with an index past the last."""
    rows = [np.nonzero(group_of_row == group)[0] for group in range(groups)]
    most = max(map(len, rows))
    return np.stack(
        [np.pad(x, (0, most - len(x)), constant_values=len(group_of_row)) for x in rows]
    )


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _swiglu(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def ragged_dot(label: str, rows: int, depth: int, columns: int, groups: int) -> Case:
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(rows, _shares(rng, groups)).astype(np.int32)
    index = _by_group(np.repeat(np.arange(groups), sizes), groups)

    def oracle(lhs: jax.Array, rhs: jax.Array, _: jax.Array) -> jax.Array:
        return (
            jnp.zeros((rows, columns), lhs.dtype)
            .at[index]
            .add(_take(lhs, index) @ rhs, mode="drop")
        )

    return Case(
        group="ragged_dot",
        label=f"{label}: {rows:,} x {depth:,} x {columns:,} in {groups} groups",
        inputs={
            "lhs": array((rows, depth)),
            "rhs": array((groups, depth, columns)),
            "sizes": array((groups,), "int32"),
        },
        outputs={"out": array((rows, columns))},
        contenders={OURS: jk.ragged_dot} | plain.tokamax(),
        oracle=oracle,
        work=_flops(2 * rows * depth * columns),
        unit="TFLOP/s",
        no_gradient={"sizes"},
        from_normal=_unit_gain("rhs"),
        given={"sizes": sizes},
    )


def one_gemm(label: str, rows: int, depth: int, columns: int) -> Case:
    """The ceiling for `ragged_dot`: as many operations with one matrix."""
    return Case(
        group="one dense GEMM",
        label=f"{label}: {rows:,} x {depth:,} x {columns:,}",
        inputs={"lhs": array((rows, depth)), "rhs": array((depth, columns))},
        outputs={"out": array((rows, columns))},
        contenders={"XLA": jnp.dot},
        oracle=jnp.dot,
        work=_flops(2 * rows * depth * columns),
        unit="TFLOP/s",
        from_normal=_unit_gain("rhs"),
    )


def moe_mlp(label: str, tokens: int, width: int, hidden: int, count: int, choices: int) -> Case:
    rng = np.random.default_rng(0)
    scores = np.log(_shares(rng, count)) + rng.gumbel(size=(tokens, count))
    chosen = np.argsort(-scores)[:, :choices].astype(np.int32)
    index = _by_group(chosen.ravel(), count)

    def ours(
        x: jax.Array, experts: jax.Array, weights: jax.Array, *layers: jax.Array, fp8: bool = False
    ) -> jax.Array:
        gate, up, down = layers
        return jk.moe_mlp(
            x, experts, weights, (gate, up), None, down, activation="silu", gated=True, fp8=fp8
        )

    def oracle(x: jax.Array, _: jax.Array, weights: jax.Array, *layers: jax.Array) -> jax.Array:
        def add_expert(total: jax.Array, own: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            places, *matrices = own
            rows = _swiglu(_take(x, places // choices), *matrices)
            rows *= _take(weights.ravel(), places)[:, None]
            return total.at[places // choices].add(rows, mode="drop"), None

        return jax.lax.scan(jax.checkpoint(add_expert), jnp.zeros_like(x), (index, *layers))[0]

    is_decoding = tokens * choices <= count
    weight_bytes = 6 * len(np.unique(chosen)) * width * hidden
    return Case(
        group="moe_mlp",
        label=f"{label}: {tokens:,} x {width:,} x {hidden:,}, {choices} of {count}",
        inputs={
            "x": array((tokens, width)),
            "experts": array(chosen.shape, "int32"),
            "weights": array(chosen.shape, "float32"),
            "gate": array((count, width, hidden)),
            "up": array((count, width, hidden)),
            "down": array((count, hidden, width)),
        },
        outputs={"out": array((tokens, width))},
        contenders={OURS: ours}
        | {k: functools.partial(plain.swiglu_experts, x) for k, x in plain.tokamax().items()},
        oracle=oracle,
        work={FORWARD: weight_bytes} if is_decoding else _flops(6 * chosen.size * width * hidden),
        unit="ms" if is_decoding else "TFLOP/s",
        no_gradient={"experts"},
        from_normal=_unit_gain("gate", "up", "down") | {"weights": jax.nn.softmax},
        given={"experts": chosen},
        passes=(FORWARD,) if is_decoding else PASSES,
    )


def mlp(tokens: int, width: int, hidden: int) -> Case:
    def ours(
        x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, fp8: bool = False
    ) -> jax.Array:
        return jk.mlp(x, (gate, up), None, down, activation="silu", gated=True, fp8=fp8)

    return Case(
        group="gated mlp",
        label=f"{tokens:,} x {width:,} x {hidden:,}",
        inputs={
            "x": array((tokens, width)),
            "gate": array((width, hidden)),
            "up": array((width, hidden)),
            "down": array((hidden, width)),
        },
        outputs={"out": array((tokens, width))},
        contenders={OURS: ours, "XLA": _swiglu},
        oracle=_swiglu,
        work=_flops(6 * tokens * width * hidden),
        unit="ms",
        from_normal=_unit_gain("gate", "up", "down"),
    )


def in_fp8(case: Case) -> Case:
    """Against plain JAX where that has the layer, and else against ourselves in bfloat16."""
    ours = case.contenders[OURS]
    other = {"XLA": case.contenders["XLA"]} if "XLA" in case.contenders else {WITHOUT_FP8: ours}
    contenders = {OURS: functools.partial(ours, fp8=True)} | other
    # Each product is 3.7% off, and a gradient of the first layer's has been through three.
    return dataclasses.replace(case, contenders=contenders, unit="ms", tolerance=0.09)


def grouped() -> list[Case]:
    """The experts of Qwen3-30B-A3B and of Mixtral."""
    return [
        ragged_dot("small experts", 128 * K, 2048, 768, 128),
        one_gemm("small experts", 128 * K, 2048, 768),
        ragged_dot("large experts", 16 * K, 4096, 14336, 8),
        one_gemm("large experts", 16 * K, 4096, 14336),
        moe_mlp("small experts", 16 * K, 2048, 768, 128, 8),
        moe_mlp("large experts", 8 * K, 4096, 14336, 8, 2),
    ]


def decoding() -> list[Case]:
    return [moe_mlp("decoding", 16, 2048, 768, 128, 8)]


def dense() -> list[Case]:
    """Llama-3.2-1B's and Llama-3-8B's."""
    return [mlp(16 * K, 2048, 8192), mlp(8 * K, 4096, 14336)]


def fp8() -> list[Case]:
    return [in_fp8(x) for x in (*dense(), *grouped()) if x.group in ("gated mlp", "moe_mlp")]


SUITES = {"fp8": fp8, "experts": grouped, "experts-decoding": decoding, "mlp": dense}

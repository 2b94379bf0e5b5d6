"""Attention under a `BlockMask`, and the time to build one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from harness.case import Case, Function, K, array
from harness.results import CAUSAL_FLAG, DENSE_MASK, FORWARD, OURS, PLAIN
from jaxkern._ops.attention.reference.block_mask import BLOCK, EMPTY, FULL
from peers import attention as plain
from peers.libraries import flex_attention
from suites import attention
from suites.attention import Shape
from suites.attention_options import by_name, causal_kernel, traced_window, with_options


def by_rule(group: str, rule: Function, length: int, peers: dict[str, Function]) -> Case:
    """With a `BlockMask` that is built beforehand, beside the same mask as an array."""
    mask = jk.block_mask(rule, length, length)
    dense = np.asarray(jax.jit(jk.BlockMask.to_dense)(mask))
    given = {"mask": dense, "blocks": np.asarray(mask.blocks), "bits": np.asarray(mask.bits)}
    case = with_options(group, (1, length, 16, 128), peers, given=given)

    def ours(query: jax.Array, key: jax.Array, value: jax.Array, *arrays: jax.Array) -> jax.Array:
        _, blocks, bits = arrays
        return attention.OUR_CALL(
            query, key, value, mask=jk.BlockMask(blocks, bits, length, length)
        )

    with_dense = by_name(attention.OUR_CALL, list(given), ["mask"])
    return dataclasses.replace(
        case,
        contenders=case.contenders | {OURS: ours, DENSE_MASK: with_dense} | flex_attention(rule),
        oracle=by_name(plain.attention, list(given), ["mask"]),
    )


def rules(side: int = 128) -> list[Case]:
    """Each rule takes JAX's arrays and PyTorch's tensors alike."""
    length = side * side

    def is_near(query: Any, key: Any) -> Any:
        first = (query - 6).clip(0, side - 13)
        return (first <= key) & (key < first + 13)

    def neighbourhood(b: Any, h: Any, i: Any, j: Any) -> Any:
        return is_near(i // side, j // side) & is_near(i % side, j % side)

    return [
        by_rule("prefix of a quarter", lambda b, h, i, j: (j < length // 4) | (j <= i), length, {}),
        by_rule("neighbourhood of 13 x 13", neighbourhood, length, {}),
        by_rule("causal rule", lambda b, h, i, j: j <= i, length, {CAUSAL_FLAG: causal_kernel}),
        traced_window((1, length, 16, 128), K),
    ]


def building(shape: Shape = (1, 128 * K, 16, 128)) -> list[Case]:
    """A prefix mask under `jit`, beside one causal forward pass, which does less than its own."""
    length = shape[1]
    side = length // BLOCK

    def pairs_by_block(_: jax.Array, prefix: jax.Array) -> jax.Array:
        def rule(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
            return (j < prefix) | (j <= i)

        mask = jk.block_mask(rule, length, length, max_partial_blocks=2 * side)
        blocks, pairs = mask.blocks[0, 0], jnp.bitwise_count(mask.bits).sum((1, 2, 3), jnp.float32)
        return jnp.select([blocks == FULL, blocks == EMPTY], [BLOCK**2, 0], pairs[blocks])

    def oracle(_: jax.Array, prefix: jax.Array) -> jax.Array:
        keys = jnp.maximum(jnp.arange(length) + 1, prefix).reshape(side, BLOCK, 1)
        return jnp.clip(keys - BLOCK * jnp.arange(side), 0, BLOCK).sum(1)

    case = Case(
        group="building a prefix mask",
        label=f"{length:,} tokens",
        inputs={"query": array(shape), "prefix": array((), "int32")},
        outputs={"pairs": array((side, side), "float32")},
        contenders={OURS: pairs_by_block, PLAIN: lambda x, _: causal_kernel(x, x, x)},
        oracle=oracle,
        work=None,
        unit="ms",
        given={"prefix": np.array(length // 4 + 1, np.int32)},
        tolerance=2.0**-24,
        passes=(FORWARD,),
    )
    return [case]


SUITES = {"attention-rules": rules, "building-masks": building}

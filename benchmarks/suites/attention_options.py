"""Attention with options: as models use it, and each option beside the plain kernel."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.case import Case, Function, K
from harness.results import CAUSAL_FLAG, OURS, PLAIN, STATIC_WINDOW
from peers import attention as plain
from peers.libraries import PEER_CALLS, flash_attention_3
from suites import attention
from suites.attention import Shape

DOCUMENTS = (700, 1200, 300, 1900, 600, 1200, 1700, 592)
# Two epsilons of TF32, and a bound that float32's long sums meet but TF32 misses tenfold.
TF32_TOLERANCE, FLOAT32_TOLERANCE = 2.0**-9, 2.0**-15


def by_name(
    function: Function, names: Sequence[str], used: Collection[str], **options: Any
) -> Function:
    """Passes on those of a case's inputs after the first three that are `used`, as keywords."""

    def call(query: jax.Array, key: jax.Array, value: jax.Array, *others: jax.Array) -> jax.Array:
        arrays = {name: array for name, array in zip(names, others, strict=True) if name in used}
        return function(query, key, value, **arrays, **options)

    return call


def with_options(
    group: str,
    shape: Shape,
    peers: dict[str, Function],
    *,
    learned: dict[str, jax.ShapeDtypeStruct] | None = None,
    given: dict[str, np.ndarray] | None = None,
    for_peers: dict[str, np.ndarray] | None = None,
    key_heads: int | None = None,
    dtype: str = "bfloat16",
    **options: Any,
) -> Case:
    """Array arguments are `learned`, and so drawn and differentiated, or `given`.

    Peers get those too, or `for_peers` in their place. `options` are Python values for jaxkern.
    """
    batch, length, heads, size = shape
    query = jax.ShapeDtypeStruct(shape, dtype)
    key = jax.ShapeDtypeStruct((batch, length, key_heads or heads, size), dtype)
    ours = {**(learned or {}), **(given or {})}
    fixed = {**(given or {}), **(for_peers or {})}
    others = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in (ours | fixed).items()}
    names = list(others)
    # These two say how to compute, not what.
    meaning = {name: x for name, x in options.items() if name not in ("precision", "reproducible")}
    return Case(
        group=group,
        label=f"({batch}, {length}, {heads}{f' over {key_heads}' if key_heads else ''}, {size})",
        inputs={"query": query, "key": key, "value": key, **others},
        outputs={"output": query},
        contenders={
            OURS: by_name(attention.OUR_CALL, names, ours, **options),
            **{name: by_name(peer, names, for_peers or ours) for name, peer in peers.items()},
        },
        oracle=by_name(plain.attention, names, ours, **meaning),
        work=None,
        unit="ms",
        no_gradient=fixed.keys(),
        given=fixed,
    )


def _peer(name: str, **options: Any) -> dict[str, Function]:
    return {name: functools.partial(PEER_CALLS[name], **options)}


def causal_kernel(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    return attention.OUR_CALL(query, key, value, is_causal=True)


def unmasked(group: str, shape: Shape) -> Case:
    return with_options(group, shape, _peer("XLA"))


def float32(shape: Shape, precision: str | None = None) -> Case:
    def xla(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        with jax.default_matmul_precision(precision):
            return PEER_CALLS["XLA"](query, key, value, is_causal=True)

    group = f"float32 causal, {precision or 'TF32'}"
    case = with_options(
        group, shape, {"XLA": xla}, dtype="float32", is_causal=True, precision=precision
    )
    return dataclasses.replace(case, tolerance=FLOAT32_TOLERANCE if precision else TF32_TOLERANCE)


def _draw_lengths(shape: Shape) -> np.ndarray:
    batch, length, *_ = shape
    return np.random.default_rng(0).integers(length // 8, length, batch, np.int32, endpoint=True)


def varlen(shape: Shape) -> Case:
    given = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), _draw_lengths(shape))
    return with_options("BERT lengths", shape, _peer("cuDNN"), given=given)


def padding_mask(shape: Shape) -> Case:
    def cudnn(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
        # It refuses a mask that is broadcast along the queries.
        mask = jnp.repeat(mask, query.shape[1], axis=2)
        return PEER_CALLS["cuDNN"](query, key, value, mask=mask)

    mask = np.arange(shape[1]) < _draw_lengths(shape)[:, None, None, None]
    return with_options("padding mask", shape, {"cuDNN": cudnn}, given={"mask": mask})


def learned_bias(group: str, shape: Shape, *, shared: bool) -> Case:
    batch, length, heads, _ = shape
    bias = jax.ShapeDtypeStruct((1 if shared else batch, heads, length, length), "bfloat16")
    return with_options(group, shape, _peer("cuDNN"), learned={"bias": bias})


def sliding_window(shape: Shape, key_heads: int, visible_keys: int) -> Case:
    # All three libraries count the keys on each side of the query's own.
    sides = (visible_keys - 1, 0)
    options = {"is_causal": True, "local_window_size": sides}
    peers = _peer("cuDNN", **options)
    if flash := flash_attention_3(shape[-1]):
        peers["FA3"] = functools.partial(flash.flash_mha, is_causal=True, window_size=sides)
    return with_options(
        f"causal window of {visible_keys:,}", shape, peers, key_heads=key_heads, **options
    )


def _segment_ids(documents: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(documents), dtype=np.int32), documents)[None]


def _packed_mask(documents: Sequence[int]) -> np.ndarray:
    ids = _segment_ids(documents)
    return np.tril(ids == ids.T)[None, None]


def causal_mask(length: int, heads: int, size: int) -> Case:
    peers = _peer("cuDNN") | {CAUSAL_FLAG: causal_kernel}
    given = {"mask": np.tri(length, dtype=bool)[None, None]}
    return with_options("dense causal mask", (1, length, heads, size), peers, given=given)


def packed_mask(documents: Sequence[int], heads: int, size: int) -> Case:
    shape, given = (1, sum(documents), heads, size), {"mask": _packed_mask(documents)}
    return with_options("dense packed mask", shape, _peer("cuDNN"), given=given)


def segments(documents: Sequence[int], heads: int, size: int) -> Case:
    """Against FlashAttention-3's varlen kernel where it runs, or else cuDNN with a dense mask."""
    if flash := flash_attention_3(size):

        def flash_varlen(
            query: jax.Array, key: jax.Array, value: jax.Array, offsets: jax.Array
        ) -> jax.Array:
            longest = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(documents))
            tokens = (array[0] for array in (query, key, value))
            return flash.flash_mha_varlen(*tokens, offsets, is_causal=True, **longest)[None]

        peers, for_peers = (
            {"FA3": flash_varlen},
            {"offsets": np.cumsum([0, *documents], dtype=np.int32)},
        )
    else:
        peers, for_peers = _peer("cuDNN"), {"mask": _packed_mask(documents)}
    shape, given = (1, sum(documents), heads, size), {"segment_ids": _segment_ids(documents)}
    return with_options(
        "packed segments", shape, peers, given=given, for_peers=for_peers, is_causal=True
    )


def models() -> list[Case]:
    return [
        unmasked("ViT", (256, 197, 12, 64)),
        unmasked("SigLIP", (32, 729, 16, 72)),
        float32((4, 2 * K, 16, 64)),
        float32((4, 2 * K, 16, 64), "highest"),
        varlen((64, 512, 16, 64)),
        padding_mask((64, 512, 16, 64)),
        learned_bias("T5 bias", (8, 2 * K, 16, 64), shared=True),
        learned_bias("full-size bias", (8, K, 16, 64), shared=False),
        sliding_window((1, 8 * K, 16, 128), key_heads=4, visible_keys=K),
        causal_mask(8 * K, 16, 128),
        packed_mask(DOCUMENTS, 16, 128),
        segments(DOCUMENTS, 16, 128),
        segments(DOCUMENTS, 32, 64),
    ]


def single_options(shape: Shape = (4, 4 * K, 16, 128)) -> list[Case]:
    heads = shape[2]
    slopes = 2 ** (-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)
    arguments = {
        "softcap": {"softcap": 30.0},
        "ALiBi": {"given": {"alibi_slopes": slopes}},
        "sinks": {"learned": {"sinks": jax.ShapeDtypeStruct((heads,), "float32")}},
        "dropout": {"dropout_rate": 0.1, "given": {"dropout_rng": np.uint32([0, 1])}},
        "reproducible": {"reproducible": True},
    }
    return [
        with_options(group, shape, {PLAIN: causal_kernel}, is_causal=True, **options)
        for group, options in arguments.items()
    ]


def traced_window(shape: Shape, visible_keys: int) -> Case:
    sides = (visible_keys - 1, 0)

    def static(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
        return attention.OUR_CALL(query, key, value, is_causal=True, local_window_size=sides)

    given = {"local_window_size": np.int32(sides)}
    group = f"traced window of {visible_keys:,}"
    return with_options(group, shape, {STATIC_WINDOW: static}, given=given, is_causal=True)


SUITES = {"attention-models": models, "attention-options": single_options}

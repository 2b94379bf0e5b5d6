"""Decoding from contiguous and paged caches, and prefill through `cached_attention`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from harness.case import Case, Function, K, array
from harness.results import CONTIGUOUS, DEFAULT, FORWARD, OURS, PLAIN, WIDE_CACHE
from peers import attention as plain
from peers import rope
from peers.libraries import PEER_CALLS, flash_attention_3
from suites.attention import OUR_CALL

OUR_DECODE = functools.partial(jk.decode_attention, implementation="cuda")


class Heads(NamedTuple):
    queries: int = 32
    keys: int = 8
    size: int = 128
    dtype: str = "bfloat16"

    def array(self, batch: int, tokens: int, heads: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, tokens, heads, self.size), self.dtype)


LLAMA = Heads()


def _peers(heads: Heads, batch: int) -> dict[str, Function]:
    def with_lengths(attend: Function) -> Function:
        return lambda *arrays: attend(*arrays[:3], key_value_seq_lengths=arrays[3])

    peers = {name: with_lengths(attend) for name, attend in PEER_CALLS.items()}
    if flash := flash_attention_3(heads.size):
        # Its split-KV is off by default. These many splits fill an H100's 132 SMs.
        splits = max(132 // (batch * heads.keys), 1)
        peers["FA3"] = lambda *arrays: flash.flash_mha_with_kvcache(
            *arrays[:3], cache_seqlens=arrays[3], num_splits=splits
        )
    return peers


def decode(
    label: str, lengths: Sequence[int], capacity: int, heads: Heads = LLAMA, tokens: int = 1
) -> Case:
    """The work is the live part of both caches. The peers have no way to place several tokens."""
    batch = len(lengths)
    query, cache = (
        heads.array(batch, tokens, heads.queries),
        heads.array(batch, capacity, heads.keys),
    )
    peers = _peers(heads, batch) if tokens == 1 else {}
    return Case(
        group="contiguous",
        label=label,
        inputs={"query": query, "key_cache": cache, "value_cache": cache}
        | {"lengths": jax.ShapeDtypeStruct((batch,), "int32")},
        outputs={"out": query},
        contenders={OURS: OUR_DECODE, **peers},
        oracle=plain.decode,
        work={FORWARD: 2 * sum(lengths) * heads.keys * heads.size * cache.dtype.itemsize},
        unit="TB/s",
        given={"lengths": np.array(lengths, np.int32)},
        # Two epsilons of float32 would leave no room for sums this long.
        tolerance=1e-5 if heads.dtype == "float32" else None,
        passes=(FORWARD,),
        copies_inputs=True,
    )


def paged(case: Case, page_size: int = 16) -> Case:
    """The same keys and values, in pages that are shuffled over the whole pool."""
    cache = case.inputs["key_cache"]
    pages = cache.shape[0] * cache.shape[1] // page_size
    pool = jax.ShapeDtypeStruct((pages, page_size, *cache.shape[2:]), cache.dtype)
    table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(cache.shape[0], -1)

    # Both forms must hold the same numbers, so each ignores those that were drawn for it.
    def draws(name: str, seed: int) -> dict[str, Function]:
        def dense(_: jax.Array) -> jax.Array:
            return jax.random.normal(jax.random.key(seed), cache.shape)

        order = np.argsort(table.ravel())
        return {
            f"{name}_cache": dense,
            f"{name}_pages": lambda x: dense(x).reshape(pool.shape)[order],
        }

    def from_pages(query: jax.Array, *arrays: jax.Array) -> jax.Array:
        *_, lengths, keys, values, page_table = arrays
        return OUR_DECODE(query, keys, values, lengths, page_table=page_table)

    return dataclasses.replace(
        case,
        group=f"pages of {page_size}",
        inputs=case.inputs
        | {"key_pages": pool, "value_pages": pool}
        | {"page_table": jax.ShapeDtypeStruct(table.shape, "int32")},
        contenders={OURS: from_pages, CONTIGUOUS: lambda *arrays: OUR_DECODE(*arrays[:4])},
        oracle=lambda *arrays: plain.decode(*arrays[:4]),
        from_normal=draws("key", 1234) | draws("value", 5678),
        given=case.given | {"page_table": table},
    )


def prefill(length: int, heads: Heads = LLAMA, page_size: int | None = None) -> Case:
    """Beside causal attention alone, on queries and keys that are already split and rotated."""
    query, key = (heads.array(1, length, count) for count in (heads.queries, heads.keys))
    width = (heads.queries + 2 * heads.keys) * heads.size
    table = np.arange(2 * length // page_size)[None, ::-1] if page_size else None
    slots = (2 * length // page_size, page_size) if page_size else (1, 2 * length)
    cache = heads.array(*slots, heads.keys)

    def ours(qkv: jax.Array, past: jax.Array, *_: jax.Array) -> jax.Array:
        # A server donates its caches. The harness keeps its arguments, so XLA would copy those.
        # The second has another shape, so that no compiler takes the two for one.
        keys = jax.lax.empty(cache.shape, cache.dtype)
        values = jax.lax.empty((cache.size,), cache.dtype).reshape(cache.shape)
        options = {"heads": heads.queries, "rotary_dim": heads.size, "page_table": table}
        out, *_ = jk.inference.cached_attention(
            qkv, keys, values, past, **options, implementation="cuda"
        )
        return out.reshape(query.shape)

    def oracle(qkv: jax.Array, *_: jax.Array) -> jax.Array:
        rotate = functools.partial(rope.rope, base=1e4)
        counts = {"heads": heads.queries, "key_heads": heads.keys}
        return plain.attention(
            *rope.rope_qkv(rotate, qkv, jnp.arange(length), **counts), is_causal=True
        )

    return Case(
        group="cached_attention",
        label=f"prompt of {length:,}" + (f", pages of {page_size}" if page_size else ""),
        inputs={"qkv": jax.ShapeDtypeStruct((1, length, width), heads.dtype)}
        | {"past": jax.ShapeDtypeStruct((1,), "int32")}
        | {"query": query, "key": key, "value": key},
        outputs={"out": query},
        contenders={OURS: ours, PLAIN: lambda *arrays: OUR_CALL(*arrays[2:], is_causal=True)},
        oracle=oracle,
        work=None,
        unit="ms",
        given={"past": np.zeros(1, np.int32)},
        passes=(FORWARD,),
    )


def mixed_batch(
    chunk: int = 2 * K, others: int = 63, context: int = 4 * K, heads: Heads = LLAMA
) -> Case:
    """A chunk of a prompt beside single tokens, against dense attention and paged decoding."""
    case = paged(decode("", [context] * (1 + others), context, heads))
    query = array((chunk + others, heads.queries, heads.size))

    def packed(query: jax.Array, *arrays: jax.Array) -> jax.Array:
        *_, lengths, keys, values, page_table, counts = arrays
        options = {"page_table": page_table, "new_lengths": counts, "packed": True}
        return OUR_DECODE(query, keys, values, lengths, **options)

    def apart(*arrays: jax.Array) -> list[jax.Array]:
        _, _, _, lengths, keys, values, page_table, _, *own = arrays
        first = OUR_CALL(*own[:3], is_causal=True, query_offset=context - chunk)
        return [first, OUR_DECODE(own[3], keys, values, lengths[1:], page_table=page_table[1:])]

    def oracle(query: jax.Array, keys: jax.Array, values: jax.Array, *rest: jax.Array) -> jax.Array:
        first = plain.decode(query[None, :chunk], keys[:1], values[:1], rest[0][:1])
        later = plain.decode(query[chunk:, None], keys[1:], values[1:], rest[0][1:])
        return jnp.concatenate([first[0], later[:, 0]])

    # The calls apart get arrays of their own, so that nothing is sliced on the way to them.
    key = heads.array(1, context, heads.keys)
    own = {"chunk": heads.array(1, chunk, heads.queries), "key": key, "value": key}
    own["singles"] = heads.array(others, 1, heads.queries)
    return dataclasses.replace(
        case,
        group="packed",
        label=f"a chunk of {chunk:,} and {others} single tokens, pages of 16",
        inputs=case.inputs | {"query": query, "counts": array((1 + others,), "int32")} | own,
        outputs={"out": query},
        contenders={OURS: lambda *arrays: packed(*arrays[:-4]), PLAIN: apart},
        oracle=oracle,
        work=None,
        unit="ms",
        given=case.given | {"counts": np.int32([chunk] + [1] * others)},
    )


def in_fp8(case: Case) -> Case:
    """Beside the same numbers in bfloat16."""
    narrow = array(case.inputs["key_cache"].shape, "float8_e4m3fn")

    def draw(seed: int) -> Function:
        return lambda _: jax.lax.reduce_precision(
            jax.random.normal(jax.random.key(seed), narrow.shape), 4, 3
        )

    return dataclasses.replace(
        case,
        group="fp8 cache",
        inputs=case.inputs | {"narrow_keys": narrow, "narrow_values": narrow},
        contenders={
            OURS: lambda query, *rest: OUR_DECODE(query, *rest[3:], rest[2]),
            WIDE_CACHE: lambda *arrays: OUR_DECODE(*arrays[:4]),
        },
        oracle=lambda *arrays: plain.decode(*arrays[:4]),
        from_normal=dict.fromkeys(("key_cache", "narrow_keys"), draw(1))
        | dict.fromkeys(("value_cache", "narrow_values"), draw(2)),
        work=None,
        unit="ms",
    )


def batch_invariant(case: Case) -> Case:
    ours = functools.partial(OUR_DECODE, batch_invariant=True)
    contenders = {OURS: ours, DEFAULT: OUR_DECODE}
    return dataclasses.replace(case, group="batch_invariant", contenders=contenders, unit="ms")


def latent(heads: int, batch: int = 64, context: int = 4 * K) -> Case:
    """DeepSeek-V3's MLA, with the projections absorbed into the queries."""
    scale = 192**-0.5

    def attend(query: jax.Array, cache: jax.Array) -> jax.Array:
        scores = jnp.einsum(
            "bthd,bsd->bths",
            query,
            cache[:, :, 0],
            preferred_element_type=jnp.promote_types(query.dtype, "float32"),
        )
        weights = jax.nn.softmax(scale * scores).astype(cache.dtype)
        return jnp.einsum("bths,bse->bthe", weights, cache[:, :, 0, :512])

    def ours(query: jax.Array, cache: jax.Array) -> jax.Array:
        return OUR_DECODE(query, cache, None, context, value_size=512, scale=scale)

    return Case(
        group="latent cache",
        label=f"B {batch}, {context // K}k, {heads} heads",
        inputs={"query": array((batch, 1, heads, 576)), "cache": array((batch, context, 1, 576))},
        outputs={"out": array((batch, 1, heads, 512))},
        contenders={OURS: ours, "XLA": attend},
        oracle=attend,
        work=None,
        unit="ms",
        passes=(FORWARD,),
    )


def serving() -> list[Case]:
    shapes = llama_shapes()
    return [
        mixed_batch(),
        in_fp8(shapes[2]),
        *map(batch_invariant, shapes),
        latent(16),
        latent(128),
    ]


def llama_shapes() -> list[Case]:
    return [
        decode("B 1, 32k", [32 * K], 32 * K),
        decode("B 8, 8k", [8 * K] * 8, 8 * K),
        decode("B 64, 4k", [4 * K] * 64, 4 * K),
        decode("B 64, 4k, a quarter full", [K] * 64, 4 * K),
    ]


def other_shapes() -> list[Case]:
    uneven = np.random.default_rng(0).integers(1, 8 * K, 32).tolist()
    full = ([8 * K] * 8, 8 * K)
    return [
        decode("B 32, uneven up to 8k", uneven, 8 * K),
        decode("B 512, 256", [256] * 512, 256),
        decode("B 8, 8k, 4 new tokens", *full, tokens=4),
        decode("B 8, 8k, 8 new tokens", *full, tokens=8),
        decode("B 8, 8k, 12 heads of 64", *full, Heads(12, 12, 64)),
        decode("B 8, 8k, 16 over 8 heads of 256", *full, Heads(16, 8, 256)),
        decode("B 8, 8k, float32", *full, Heads(dtype="float32")),
        decode("B 8, 64k, 8 over 1 head", [64 * K] * 8, 64 * K, Heads(8, 1)),
    ]


SUITES = {
    "decode": llama_shapes,
    "decode-paged": lambda: [paged(case) for case in llama_shapes()],
    "decode-shapes": other_shapes,
    "serving": serving,
    "prompt": lambda: [prefill(4 * K), prefill(4 * K, page_size=16)],
}

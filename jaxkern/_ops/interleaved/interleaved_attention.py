"""Fused attention over MXNet's interleaved projections: the functions and their declarations."""

import functools
import inspect
from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jaxkern._mechanism.declaration import Arrays, Operation
from jaxkern._ops.attention import adapt_time_first, attend, declare_attention
from jaxkern._ops.interleaved import packed
from jaxkern._ops.interleaved.reference import interleaved_attention as reference

_QUERY_AXES = "queries sequences heads head_size"
_OPTIONS = inspect.getfullargspec(attend).kwonlyargs

_declare = functools.partial(
    declare_attention,
    forward=reference.forward,
    backward=reference.backward,
    adapter=adapt_time_first,
    out=_QUERY_AXES,
    batch_axis="sequences",
)

SELF_ATTENTION = _declare(
    "interleaved.self_attention", inputs={"qkv": "queries sequences heads parts head_size"}
)
CROSS_ATTENTION = _declare(
    "interleaved.cross_attention",
    inputs={"query": _QUERY_AXES, "kv": "keys sequences heads parts head_size"},
)


@overload
def self_attention(
    qkv: ArrayLike, *, heads: int, return_residual: Literal[False] = False, **options: Any
) -> jax.Array: ...


@overload
def self_attention(
    qkv: ArrayLike, *, heads: int, return_residual: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...


def self_attention(
    qkv: ArrayLike, *, heads: int, **options: Any
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Fused self-attention over one packed, time-first QKV projection.

    It runs on the kernels of `jaxkern.dot_product_attention`, with their limits, and never holds
    the scores. They read `qkv`, and write its gradient, with no transposed copy. A copy is made
    only if `D` is no multiple of 8, or if there are axes before time, as under `vmap`.

    For `merge_attention`, reshape the output to `[..., S, B, H, D]`, and swap `S` and `B` in it or
    in the log-sum-exp (LSE).

    Args:
        qkv: `[..., S, B, H*3*D]`, with the last axis ordered `(H, 3, D)`.
        heads: `H`.
        **options: Every option of `jaxkern.dot_product_attention`, with `bias`, `mask` and
            `implementation`. Their arrays stay batch-first, with the batch axes `[..., B]`, so a
            mask broadcasts to `[..., B, H, S, S]`.

    Returns:
        The output, `[..., S, B, H*D]`. With `return_residual`, a pair of that and the LSE,
            `[..., B, S, H]`.

    Example:
        ```python
        qkv = jax.random.normal(jax.random.key(0), (10, 2, 4 * 3 * 16))  # S=10, B=2, H=4, D=16
        out = jk.interleaved.self_attention(qkv, heads=4)
        weights = jk.softmax(jk.interleaved.selfatt_qk(qkv, heads=4))
        assert jnp.allclose(out, jk.interleaved.selfatt_valatt(qkv, weights, heads=4), atol=1e-2)
        ```
    """
    qkv = packed.split_heads("qkv", qkv, heads, 3)
    return _attend(SELF_ATTENTION, {"qkv": qkv}, qkv.shape[-5], qkv, options)


@overload
def cross_attention(
    q: ArrayLike,
    kv: ArrayLike,
    *,
    heads: int,
    return_residual: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def cross_attention(
    q: ArrayLike, kv: ArrayLike, *, heads: int, return_residual: Literal[True], **options: Any
) -> tuple[jax.Array, jax.Array]: ...


def cross_attention(
    q: ArrayLike, kv: ArrayLike, *, heads: int, **options: Any
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Fused attention of time-first queries over packed keys and values.

    What `self_attention` says of kernels, copies and `merge_attention` holds here too.

    Args:
        q: `[..., T, B, H*D]`, with the last axis ordered `(H, D)`.
        kv: `[..., S, B, H*2*D]`, with the last axis ordered `(H, 2, D)`, in the dtype of `q`.
        heads: `H`.
        **options: Every option of `jaxkern.dot_product_attention`, with `bias`, `mask` and
            `implementation`. Their arrays stay batch-first, with the batch axes `[..., B]`, so a
            mask broadcasts to `[..., B, H, T, S]`.

    Returns:
        The output, `[..., T, B, H*D]`. With `return_residual`, a pair of that and the log-sum-exp
            (LSE), `[..., B, T, H]`.

    Example:
        ```python
        q = jax.random.normal(jax.random.key(0), (6, 2, 4 * 16))  # T=6, B=2, H=4, D=16
        kv = jax.random.normal(jax.random.key(1), (10, 2, 4 * 2 * 16))  # S=10
        out = jk.interleaved.cross_attention(q, kv, heads=4, key_value_seq_lengths=jnp.full(2, 7))
        assert jnp.allclose(out, jk.interleaved.cross_attention(q, kv[:7], heads=4), atol=1e-2)
        ```
    """
    query, kv = packed.query_and_kv(q, kv, heads)
    return _attend(CROSS_ATTENTION, {"query": query, "kv": kv}, query.shape[-4], kv, options)


def _attend(
    operation: Operation, inputs: Arrays, queries: int, source: jax.Array, options: dict[str, Any]
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`source` is the input that holds the keys."""
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(
            f"{operation.name} has no option {unknown[0]!r}. It takes {', '.join(_OPTIONS)}."
        )
    *leading, keys, batch, heads, _, head_size = source.shape
    query = jax.ShapeDtypeStruct((*leading, batch, queries, heads, head_size), source.dtype)
    out, lse = attend(operation, inputs, query, keys, **options)
    out = out.reshape(*leading, queries, batch, heads * head_size)
    return out if lse is None else (out, lse)

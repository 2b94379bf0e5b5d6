"""MXNet's four interleaved matmuls: the functions and the declaration of their primitives."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Operation, Pass, Shape, Shaped
from jaxkern._mechanism.partitioning import explicit_axes
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.common.matmul import exceeds_tf32
from jaxkern._ops.interleaved import packed
from jaxkern._ops.interleaved.reference import interleaved_matmul as reference

_AXES = {
    "packed": "keys sequences heads parts head_size",
    "query": "queries sequences heads head_size",
    "weights": "sequences heads queries keys",
    "scores": "sequences heads queries keys",
    "out": "queries sequences heads head_size",
}


class _Matmul(Operation):
    def axis_sizes(self, operands: Shaped) -> dict[str, int]:
        # `selfatt_qk` has no operand with an axis of queries, and no array may name an axis twice.
        sizes = super().axis_sizes(operands)
        sizes.setdefault("queries", sizes["keys"])
        return sizes


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    if operands["packed"].dtype == np.float64:
        return "the kernels take 16 or 32 bits, but the inputs are float64"
    sizes = _SELFATT_QK.axis_sizes(operands)
    return rows.too_long(sizes["queries"], sizes["keys"], sizes["head_size"])


def _attributes(options: reference.Options) -> dict[str, bool]:
    return {"highest_precision": exceeds_tf32(options.precision)}


_SELFATT_QK = _Matmul(
    name="interleaved.selfatt_qk",
    forward=Pass("jaxkern_interleaved_scores_forward", reference.scores_forward),
    backward=Pass("jaxkern_interleaved_scores_backward", reference.scores_backward),
    axes=_AXES,
    independent={"sequences", "heads"},
    results=lambda operands, options: dict.fromkeys(("scores", "out"), operands["packed"].dtype),
    saved=lambda operands, options: tuple(operands),
    recomputes=True,
    required={"scores_grad", "out_grad"},
    uncovered=_uncovered,
    attributes=_attributes,
)
_SELFATT_VALATT = dataclasses.replace(
    _SELFATT_QK,
    name="interleaved.selfatt_valatt",
    forward=Pass("jaxkern_interleaved_values_forward", reference.values_forward),
    backward=Pass("jaxkern_interleaved_values_backward", reference.values_backward),
)
_ENCDEC_QK = dataclasses.replace(_SELFATT_QK, name="interleaved.encdec_qk")
_ENCDEC_VALATT = dataclasses.replace(_SELFATT_VALATT, name="interleaved.encdec_valatt")
for _operation in (_SELFATT_QK, _SELFATT_VALATT, _ENCDEC_QK, _ENCDEC_VALATT):
    primitive.register(_operation)


def selfatt_qk(
    qkv: ArrayLike,
    *,
    heads: int,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The scores `q.k / sqrt(D)` of self-attention: MXNet's `interleaved_matmul_selfatt_qk`.

    The kernels take bfloat16, float16 and float32, and any head size. They read the packed layout,
    and write its gradient, with no transposed copy.

    Args:
        qkv: `[..., S, B, H*3*D]`, with the last axis ordered `(H, 3, D)`.
        heads: `H`.
        precision: For float32 inputs, as in `dot_product_attention`. TF32 on a GPU, unless
            `"highest"`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `[..., B*H, S, S]`, with row `b*H + h`.

    Example:
        ```python
        qkv = jax.random.normal(jax.random.key(0), (10, 2, 4 * 3 * 16))  # S=10, B=2, H=4, D=16
        scores = jk.interleaved.selfatt_qk(qkv, heads=4)
        q, k, v = jnp.unstack(qkv.reshape(10, 2, 4, 3, 16), axis=3)
        expected = jnp.einsum("tbhd,sbhd->bhts", q, k) / 16**0.5
        assert jnp.allclose(scores, expected.reshape(8, 10, 10), atol=1e-2)
        ```
    """
    operands = {"packed": packed.split_heads("qkv", qkv, heads, 3)}
    return _flatten_rows(_apply(_SELFATT_QK, operands, "scores", precision, implementation))


def encdec_qk(
    q: ArrayLike,
    kv: ArrayLike,
    *,
    heads: int,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The scores `q.k / sqrt(D)` of cross-attention: MXNet's `interleaved_matmul_encdec_qk`.

    The kernels take bfloat16, float16 and float32, and any head size. They read the packed layout,
    and write its gradient, with no transposed copy.

    Args:
        q: `[..., T, B, H*D]`, with the last axis ordered `(H, D)`.
        kv: `[..., S, B, H*2*D]`, with the last axis ordered `(H, 2, D)`, in the dtype of `q`.
        heads: `H`.
        precision: For float32 inputs, as in `dot_product_attention`. TF32 on a GPU, unless
            `"highest"`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `[..., B*H, T, S]`, with row `b*H + h`.

    Example:
        ```python
        q, kv = jnp.ones((6, 2, 4 * 16)), jnp.ones((10, 2, 4 * 2 * 16))  # B=2, H=4, D=16
        scores = jk.interleaved.encdec_qk(q, kv, heads=4)
        assert scores.shape == (2 * 4, 6, 10) and jnp.allclose(scores, 16 / 16**0.5)
        ```
    """
    query, kv = packed.query_and_kv(q, kv, heads)
    operands = {"packed": kv, "query": query}
    return _flatten_rows(_apply(_ENCDEC_QK, operands, "scores", precision, implementation))


def selfatt_valatt(
    qkv: ArrayLike,
    weights: ArrayLike,
    *,
    heads: int,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`weights @ v` for self-attention: MXNet's `interleaved_matmul_selfatt_valatt`.

    The kernels take bfloat16, float16 and float32, and any head size. They read the packed layout,
    and write its gradient, with no transposed copy.

    Args:
        qkv: `[..., S, B, H*3*D]`, with the last axis ordered `(H, 3, D)`.
        weights: `[..., B*H, S, S]` with row `b*H + h`, in the dtype of `qkv`.
        heads: `H`.
        precision: For float32 inputs, as in `dot_product_attention`. TF32 on a GPU, unless
            `"highest"`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `[..., S, B, H*D]`, with the last axis ordered `(H, D)`.

    Example:
        ```python
        qkv = jax.random.normal(jax.random.key(0), (10, 2, 4 * 3 * 16))  # S=10, B=2, H=4, D=16
        weights = jk.softmax(jk.interleaved.selfatt_qk(qkv, heads=4))
        out = jk.interleaved.selfatt_valatt(qkv, weights, heads=4)
        assert jnp.allclose(out, jk.interleaved.self_attention(qkv, heads=4), atol=1e-2)
        ```
    """
    operands = _with_weights("qkv", packed.split_heads("qkv", qkv, heads, 3), weights)
    return _flatten_heads(_apply(_SELFATT_VALATT, operands, "out", precision, implementation))


def encdec_valatt(
    kv: ArrayLike,
    weights: ArrayLike,
    *,
    heads: int,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`weights @ v` for cross-attention: MXNet's `interleaved_matmul_encdec_valatt`.

    The kernels take bfloat16, float16 and float32, and any head size. They read the packed layout,
    and write its gradient, with no transposed copy.

    Args:
        kv: `[..., S, B, H*2*D]`, with the last axis ordered `(H, 2, D)`.
        weights: `[..., B*H, T, S]` with row `b*H + h`, in the dtype of `kv`.
        heads: `H`.
        precision: For float32 inputs, as in `dot_product_attention`. TF32 on a GPU, unless
            `"highest"`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `[..., T, B, H*D]`, with the last axis ordered `(H, D)`.

    Example:
        ```python
        q = jax.random.normal(jax.random.key(0), (6, 2, 4 * 16))  # T=6, B=2, H=4, D=16
        kv = jax.random.normal(jax.random.key(1), (10, 2, 4 * 2 * 16))  # S=10
        weights = jk.softmax(jk.interleaved.encdec_qk(q, kv, heads=4))
        out = jk.interleaved.encdec_valatt(kv, weights, heads=4)
        assert jnp.allclose(out, jk.interleaved.cross_attention(q, kv, heads=4), atol=1e-2)
        ```
    """
    operands = _with_weights("kv", packed.split_heads("kv", kv, heads, 2), weights)
    return _flatten_heads(_apply(_ENCDEC_VALATT, operands, "out", precision, implementation))


def _apply(
    operation: Operation, operands: Arrays, result: str, precision: Any, implementation: Any
) -> jax.Array:
    implementation = arguments.implementation(implementation)
    options = reference.Options(arguments.precision(precision, operands["packed"].dtype))
    return pairing.apply(operation, operands, options, implementation, (result,))[0]


def _with_weights(name: str, source: jax.Array, weights: Any) -> Arrays:
    """Checks the weights against the packed values, and splits their rows into `B` and `H`."""
    *leading, keys, batch, heads, parts, _ = source.shape
    weights = arguments.floats("weights", weights)
    arguments.require_dtype("weights", weights, name, source)
    layout = "[..., B*H, S, S]" if parts == 3 else "[..., B*H, T, S]"
    arguments.require_axes("weights", weights, 3, layout)
    queries = keys if parts == 3 else weights.shape[-2]
    meaning = f"{layout} for heads={heads} and {name} with S={keys} and B={batch}"
    fix = "Pass the softmax of the scores that the matching _qk function gave"
    arguments.require_shape(
        "weights", weights, (*leading, batch * heads, queries, keys), meaning, fix
    )
    *leading_axes, _, batch_axes, head_axes, _, _ = explicit_axes(source)
    spec = PartitionSpec(*leading_axes, batch_axes, head_axes)
    shape = (*leading, batch, heads, queries, keys)
    return {"packed": source, "weights": _reshape(weights, shape, spec, source)}


def _flatten_rows(scores: jax.Array) -> jax.Array:
    """`[..., B, H, T, S]` as `[..., B*H, T, S]`, split over the devices that split either axis."""
    *leading, batch, heads, queries, keys = scores.shape
    *leading_axes, batch_axes, head_axes, _, _ = explicit_axes(scores)
    spec = PartitionSpec(*leading_axes, batch_axes + head_axes)
    return _reshape(scores, (*leading, batch * heads, queries, keys), spec, scores)


def _flatten_heads(out: jax.Array) -> jax.Array:
    return out.reshape(*out.shape[:-2], out.shape[-2] * out.shape[-1])


def _reshape(array: jax.Array, shape: Shape, spec: PartitionSpec, peer: jax.Array) -> jax.Array:
    """Over Explicit axes, JAX must be told how to split rows that do not stay on their device."""
    sharded = [x for x in (peer, array) if any(explicit_axes(x))]
    if not sharded:
        return array.reshape(shape)
    mesh = jax.typeof(sharded[0]).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.lax.reshape(array, shape, out_sharding=NamedSharding(mesh, spec))

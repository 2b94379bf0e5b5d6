"""Attention's custom calls in plain JAX, so that the CPU can check the adapter around them."""

import math

import jax.numpy as jnp

from jaxkern._ops.attention.reference import attention
from jaxkern._ops.interleaved.reference import interleaved_attention

_FEATURES = ("query", "key", "value", "qkv", "kv", "out")
_WORDS = {"query_segments", "key_segments", "query_lengths", "key_lengths", "query_offset"}
_WORDS |= {"window_left", "window_right"}


def launch(options, buffers, shapes):
    """Holds the buffers to the calling convention, and fills the results as it says."""
    arrays = {**buffers, **shapes}
    *batch, queries, heads = arrays["residual"].shape
    dtype, is_packed = arrays["out"].dtype, "key" not in buffers
    keys = arrays.get("qkv", arrays.get("kv")).shape[0] if is_packed else arrays["key"].shape[-3]
    width = -(-keys // 8) * 8
    for name, array in arrays.items():
        if name.removesuffix("_grad") in _FEATURES:
            assert (array.dtype, array.shape[-1] % 8) == (dtype, 0), name
        if name in _WORDS:
            assert (array.dtype, array.shape[: len(batch)]) == (jnp.int32, tuple(batch)), name
        if name in ("alibi_slopes", "sinks"):
            assert (array.dtype, array.shape) == (jnp.float32, (*batch, heads)), name
    if "out_grad" in buffers:
        assert "residual_low" in buffers
        assert ("out_low" in buffers) == (dtype.itemsize == 2)
        assert shapes["typical_key"].dtype == jnp.float32
    if "out_low" in arrays:
        assert (arrays["out_low"].dtype, arrays["out_low"].shape) == (
            jnp.bfloat16,
            arrays["out"].shape,
        )

    operands = dict(buffers)
    if "bias" in buffers:
        bias = buffers["bias"]
        assert bias.dtype in (dtype, jnp.float32)
        assert bias.shape[-1] in (8, width)
        operands["bias"] = bias[..., jnp.arange(keys) % bias.shape[-1]]
    if is_packed:
        # The reference takes the other arrays with one batch axis, as the packed ones have.
        for name, array in operands.items():
            if name.removesuffix("_grad") not in (*_FEATURES, "out_low"):
                rest = array.shape[len(batch) :]
                array = jnp.broadcast_to(array, (*batch, *rest))
                operands[name] = array.reshape(math.prod(batch), *rest)
    reference = interleaved_attention if is_packed else attention
    run = reference.backward if "out_grad" in buffers else reference.forward
    values = run(operands, options)

    results = {}
    for name, shape in shapes.items():
        if name in ("workspace", "typical_key"):
            value = jnp.zeros(shape.shape)
        elif name == "bias_grad":
            value = _partial_sums(values[name].reshape(*batch, heads, queries, keys), shape.shape)
        elif name == "alibi_slopes_grad":
            shares = jnp.outer(_halves(queries), _halves(keys))
            value = _partial_sums(values[name].reshape(*batch, heads, 1, 1) * shares, shape.shape)
        elif name == "sinks_grad":
            value = values[name].reshape(*batch, 1, heads) * _halves(queries)[:, None]
        else:
            value = values[name].reshape(shape.shape)
        results[name] = value.astype(shape.dtype)
    return results


def _halves(size):
    """Shares of a total, one at each end, whose sum is exact."""
    return jnp.zeros(size).at[0].add(0.5).at[-1].add(0.5)


def _partial_sums(grad, shape):
    parts, *kept, rows, columns = shape
    queries, keys = grad.shape[-2:]
    assert rows == queries or rows == 128 < queries
    assert columns == -(-keys // 8) * 8 or columns == 64 < keys
    grad = grad.sum([axis for axis, size in enumerate(kept) if size == 1], keepdims=True)
    i, j = jnp.ogrid[:queries, :keys]
    folded = jnp.zeros(shape[1:]).at[..., i % rows, j % columns].add(grad)
    return jnp.broadcast_to(folded / parts, shape)

"""Draws each of attention's options for given inputs, so that it changes every result."""

import jax.numpy as jnp
import numpy as np

from attention_trial import with_residual_grad

STATIC = ("is_causal", "local_window_size", "softcap", "dropout_rate", "broadcast_dropout")


def _lengths(rng, batch, size):
    return rng.integers(size // 3, size + 1, batch, np.int32)


def _documents(rng, batch, T, S):
    """Four runs of ids in no order, which end at the same tokens for queries and keys."""
    ends = rng.integers(0, max(T, S), (*batch, 3, 1))
    ids = np.array([7, -3, 2**31 - 1, 0], np.int32)
    return tuple(ids[(np.arange(size) >= ends).sum(-2)] for size in (T, S))


def _draw(name, rng, batch, T, S, H, D, dtype):
    words = rng.integers(0, 2**32, 2, np.uint32)
    match name:
        case "causal":
            return {"is_causal": True}
        case "offset":
            return {"is_causal": True, "query_offset": rng.integers(-(T // 4), S // 2 + 1, batch)}
        case "scale":
            return {"scale": np.float32(rng.choice([-1, 1]) * rng.uniform(0.5, 1.5) * D**-0.5)}
        case "window":
            return {"local_window_size": (int(rng.integers(S // 4, S // 2 + 1)), S // 16)}
        case "query_lengths":
            return {"query_seq_lengths": _lengths(rng, batch, T)}
        case "key_lengths":
            return {"key_value_seq_lengths": _lengths(rng, batch, S)}
        case "segments":
            return {"segment_ids": _documents(rng, batch, T, S)}
        case "mask":
            return {"mask": rng.random((*batch, 1, T, S)) < 0.7}
        case "bias":
            bias = np.where(rng.random((H, T, S)) < 0.1, -np.inf, rng.standard_normal((H, T, S)))
            return {"bias": bias.astype(dtype)}
        case "softcap":
            return {"softcap": 2.0}
        case "alibi":
            return {"alibi_slopes": (rng.uniform(2, 8, H) / max(T, S)).astype(np.float32)}
        case "sinks":
            return {"sinks": (np.log(S) + rng.standard_normal(H)).astype(np.float32)}
        case "dropout":
            return {"dropout_rate": 0.3, "dropout_rng": words}
        case "broadcast_dropout":
            return {"dropout_rate": 0.1, "dropout_rng": words, "broadcast_dropout": True}
        case "reproducible":
            return {"reproducible": True}
    raise KeyError(name)


OPTIONS = (
    *("causal", "offset", "scale", "window", "query_lengths", "key_lengths", "segments", "mask"),
    *("bias", "softcap", "alibi", "sinks", "broadcast_dropout", "dropout", "reproducible"),
)
EVERY_OPTION = tuple(name for name in OPTIONS if name != "broadcast_dropout")


def with_options(arrays, names, seed=0):
    """The arrays with the traced options and a cotangent of the residual, and the static ones."""
    *batch, T, H, D = arrays["query"].shape
    sizes = (tuple(batch), T, arrays["key"].shape[-3], H, D, arrays["query"].dtype)
    rng, drawn = np.random.default_rng(seed), {}
    for name in names:
        drawn |= _draw(name, rng, *sizes)
    static = {name: drawn.pop(name) for name in (*STATIC, "reproducible") if name in drawn}
    return with_residual_grad(arrays) | drawn, static


def broadcast_shape(axes, arrays):
    """For `axes` such as "B1T1": the scores' shape, with 1 wherever they have it."""
    B, T, H, _ = arrays["query"].shape
    full = (B, H, T, arrays["key"].shape[-3])
    return tuple(1 if axis == "1" else size for axis, size in zip(axes, full, strict=True))


BROADCASTS = [b + h + t + s for b in "B1" for h in "H1" for t in "T1" for s in "S1"]
NARROW = {"bf16": jnp.bfloat16, "f16": jnp.float16}

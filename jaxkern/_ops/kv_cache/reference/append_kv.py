"""Appending to a KV cache in plain JAX.

key, value [..., T, K, D]     past_lengths, new_lengths [...]     the caches, as in `cache`
"""

from jaxkern._numerics import Arrays
from jaxkern._ops.kv_cache.reference import cache


def forward(operands: Arrays, options: None) -> Arrays:
    flat = cache.with_one_batch_axis(operands, operands["past_lengths"].shape)
    results = {}
    for name, rows in zip(cache.CACHES, ("key", "value"), strict=True):
        written = cache.write(flat[name], flat[rows], flat)
        results[f"new_{name}"] = written.reshape(operands[name].shape)
    return results

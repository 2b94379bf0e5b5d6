"""Contiguous and paged KV caches: appending, decoding and prefill."""

from jaxkern._ops.kv_cache.append_kv import append_kv
from jaxkern._ops.kv_cache.cached_attention import cached_attention
from jaxkern._ops.kv_cache.decode_attention import decode_attention

__all__ = ["append_kv", "cached_attention", "decode_attention"]

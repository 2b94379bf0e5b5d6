"""Contiguous and paged KV caches: appending, decoding and prefill."""

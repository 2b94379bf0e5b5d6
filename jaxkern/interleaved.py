"""Attention over interleaved projections, after MXNet's operators.

They follow MXNet's `interleaved_matmul_*`. Time comes first, and the last axis holds each head's
projections side by side.

| Array | Shape | Order |
|---|---|---|
| `qkv` | `[..., S, B, H*3*D]` | Last axis `(H, 3, D)` |
| `kv` | `[..., S, B, H*2*D]` | Last axis `(H, 2, D)` |
| `q`, outputs | `[..., T, B, H*D]` | Last axis `(H, D)` |
| Scores, `weights` | `[..., B*H, T, S]` | Row `b*H + h` |

The arrays of a call share one dtype. The kernels read the packed arrays, and write their gradients,
with no transposed copy. The fused functions copy only if `D` is no multiple of 8, or if there are
axes before time, as under `vmap`.

Example:
    ```python
    qkv = jax.random.normal(jax.random.key(0), (5, 2, 2 * 3 * 8))
    scores = jk.interleaved.selfatt_qk(qkv, heads=2)
    out = jk.interleaved.selfatt_valatt(qkv, jk.softmax(scores), heads=2)
    assert jnp.allclose(out, jk.interleaved.self_attention(qkv, heads=2), atol=1e-2)
    ```
"""

from jaxkern._ops.interleaved import (
    cross_attention,
    encdec_qk,
    encdec_valatt,
    self_attention,
    selfatt_qk,
    selfatt_valatt,
)

__all__ = [
    "cross_attention",
    "encdec_qk",
    "encdec_valatt",
    "self_attention",
    "selfatt_qk",
    "selfatt_valatt",
]

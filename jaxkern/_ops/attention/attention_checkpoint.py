"""The checkpoint names of attention's results, and the policy that saves them."""

import jax

_OUT, _LSE = "jaxkern_attention_out", "jaxkern_attention_residual"

# Were one of these left out, the forward kernel would run again to recompute it.
NAMES = {"out": _OUT, "out_low": _OUT, "residual": _LSE, "residual_low": _LSE}

ATTENTION_CHECKPOINT_NAMES = (_OUT, _LSE)
"""The checkpoint names of attention's output and log-sum-exp (LSE), for a policy of your own.

A policy needs both to keep the forward kernel from running again. Under `implementation="xla"`
nothing carries these names.

| Name | Saves |
|---|---|
| `"jaxkern_attention_out"` | The output; for 16-bit inputs, its rounding error in as many bytes |
| `"jaxkern_attention_residual"` | The LSE, float32 `[..., T, H]`, and its rounding error |

Example:
    ```python
    from jax.ad_checkpoint import checkpoint_name

    def layer(x):
        return checkpoint_name(jnp.tanh(jk.dot_product_attention(x, x, x)), "mlp_out").sum()

    names = ("mlp_out", *jk.ATTENTION_CHECKPOINT_NAMES)
    saving = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*names))
    x = jax.random.normal(jax.random.key(0), (8, 2, 16))
    assert jnp.allclose(jax.grad(saving)(x), jax.grad(layer)(x), atol=1e-4)
    ```
"""

save_attention = jax.checkpoint_policies.save_only_these_names(*ATTENTION_CHECKPOINT_NAMES)
"""A policy for `jax.checkpoint` under which attention's forward kernel runs only once.

A plain `jax.checkpoint` runs that kernel again in the backward pass. This policy saves the output
and the log-sum-exp (LSE), and rematerializes everything else. It covers `dot_product_attention`,
`ring_attention`, `interleaved.self_attention` and `interleaved.cross_attention`. Under
`implementation="xla"` it saves nothing, and attention is recomputed.

Example:
    ```python
    def layer(x):
        return jnp.tanh(jk.dot_product_attention(x, x, x, is_causal=True)).sum()

    saving = jax.checkpoint(layer, policy=jk.save_attention)
    x = jax.random.normal(jax.random.key(0), (8, 2, 16))
    assert jnp.allclose(jax.grad(saving)(x), jax.grad(layer)(x), atol=1e-4)
    ```
"""

"""The checkpoint names of attention's results, and the policy that saves them."""

import jax

_OUT, _LSE = "jaxkern_attention_out", "jaxkern_attention_residual"

# Were one of these left out, the forward kernel would run again to recompute it.
NAMES = {"out": _OUT, "out_low": _OUT, "residual": _LSE, "residual_low": _LSE}

ATTENTION_CHECKPOINT_NAMES = (_OUT, _LSE)
"""The names of attention's output and residual, for `jax.checkpoint_policies`."""

save_attention = jax.checkpoint_policies.save_only_these_names(*ATTENTION_CHECKPOINT_NAMES)
"""A policy for `jax.checkpoint` under which attention's forward kernel runs only once."""

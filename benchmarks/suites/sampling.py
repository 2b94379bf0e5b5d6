"""Top-p sampling, beside a sort of the vocabulary in plain JAX."""

import jax
import jax.numpy as jnp

import jaxkern as jk
from harness.case import Case, array
from harness.results import FORWARD, OURS, SORTING

_TOP_P = 0.9


def _by_sorting(logits: jax.Array, keys: jax.Array) -> jax.Array:
    ordered = -jnp.sort(-logits)
    weights = jax.nn.softmax(ordered)
    is_kept = jnp.cumsum(weights, -1) - weights < _TOP_P
    lowest = jnp.where(is_kept, ordered, jnp.inf).min(-1, keepdims=True)
    return jax.vmap(jax.random.categorical)(keys, jnp.where(logits >= lowest, logits, -jnp.inf))


def top_p(batch: int, classes: int = 151_936) -> Case:
    """The sort draws other tokens from the same keys, so the oracle is the reference."""

    def log_probs(implementation: str | None, *arrays: jax.Array) -> jax.Array:
        return jk.sample(*arrays, top_p=_TOP_P, implementation=implementation)[1]

    return Case(
        group="top-p",
        label=f"batch {batch}, {classes:,} classes",
        inputs={"logits": array((batch, classes), "float32"), "keys": array((batch, 2), "uint32")},
        outputs={"log_probs": array((batch,), "float32")},
        contenders={OURS: lambda *arrays: log_probs(None, *arrays), SORTING: _by_sorting},
        oracle=lambda *arrays: log_probs("xla", *arrays),
        work=None,
        unit="ms",
        from_normal={"logits": lambda normal: 3 * normal, "keys": lambda x: abs(x) * 2**28},
        tolerance=1e-5,
        passes=(FORWARD,),
    )


SUITES = {"sampling": lambda: [top_p(1), top_p(64)]}

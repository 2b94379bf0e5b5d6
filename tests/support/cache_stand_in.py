"""Runs `decode_attention` as a GPU would, with plain JAX in place of each custom call."""

from unittest import mock

import jax.numpy as jnp

from cache_trial import decode
from jaxkern._mechanism import dispatch
from jaxkern._ops.kv_cache import decode_buffers
from jaxkern._ops.kv_cache.reference import decode_attention as reference

_RUN_KERNEL = dispatch.run_kernel


def _decode(buffers, options):
    if "first_tokens" not in buffers:
        return reference.attend(buffers, options)
    query, tokens = buffers["query"], jnp.arange(decode_buffers._most_packed_tokens(buffers))
    rows = buffers["first_tokens"][:, None] + tokens
    results = reference.attend(buffers | {"query": query[:, 0].at[rows].get(mode="clip")}, options)
    rows = jnp.where(tokens < buffers["new_lengths"][:, None], rows, len(query))
    # Other tokens' rows are left as they were, which must not show.
    return {
        name: jnp.full((len(query), *x.shape[2:]), 7.0).at[rows].set(x, mode="drop")[:, None]
        for name, x in results.items()
    }


def _launch(target, attributes, buffers, wanted):
    scoring = (attributes.get(name) for name in reference.SCORING)
    options = reference.Options(*scoring, False, wanted["out"].shape[-1])
    run = _decode if target.name == "jaxkern_decode_attention" else target.reference
    results = run(buffers, options)
    return {name: results[name].astype(x.dtype) for name, x in wanted.items()}


def _run_adapter(call, *operands):
    is_outer = call.direction.name == "jaxkern_decode_attention"
    return (_RUN_KERNEL if is_outer else dispatch.run_reference)(call, *operands)


def through_adapter(implementation, **arguments):
    """On a GPU, simply the kernels."""
    if implementation is not None:
        return decode(implementation, **arguments)
    stand_ins = {"use_kernel": lambda *_: True, "run_kernel": _run_adapter, "_launch": _launch}
    with mock.patch.multiple(dispatch, **stand_ins):
        return decode(None, **arguments)

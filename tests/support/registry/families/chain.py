"""The entry of `chain`, which runs other operations' kernels, and has a GEMM of its own."""

import jax.numpy as jnp

import chain_trial
import jaxkern as jk
from registry.entry import Entry
from registry.kernel_call import F16, Problem, call


def decoder(*arguments, **options):
    return Problem(chain_trial.chained_decoder, chain_trial.draw(*arguments, **options), {})


ENTRIES = [
    Entry(
        jk.inference.chain,
        sanitizer=[
            call("chain_plain_8", decoder, layers=1),
            call("chain_plain_16", decoder, dtype=F16, batch=11, layers=1, page_size=16),
            call("chain_plain_64", decoder, batch=5, tokens=7, layers=1),
            call("chain_int4", decoder, "int4", cache_dtype=jnp.float8_e4m3fn),
        ],
        built_from=(jk.add_rms_norm, jk.inference.cached_attention, jk.inference.linear),
    )
]

"""Arrays of more than 2**31 elements, which only a GPU has the speed for."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import row_trial as trial
from row_trial import WEIGHTS

pytestmark = pytest.mark.gpu

BF16 = jnp.bfloat16


def check_sampled_entries(case, implementation):
    """Grows the case's first axis past 2**31 elements, and checks the entries around there."""
    main, common = next(iter(case.arrays.items()))
    crossing = 2**31 // math.prod(common.shape[1:])
    count, entries = crossing + 270, (0, crossing, crossing + 1, crossing + 269)

    def pick(arrays):
        return {name: jnp.stack([x[i] for i in entries]) for name, x in arrays.items()}

    @jax.jit
    def sample(arrays):
        # A period that is no power of two shows an index that wrapped.
        factor = 1 + jnp.arange(count) % 251 / 128
        x = (arrays[main] * factor.reshape(-1, *(1,) * (common.ndim - 1))).astype(BF16)
        # One array serves as the cotangent too, which keeps the test near 13 GB.
        x = jax.lax.optimization_barrier(x)
        grown = {main: x, "out_grad": x}
        if "labels" in arrays:
            grown |= {"labels": jnp.arange(count), "out_grad": factor}
        return pick(grown), pick(case.both_passes(arrays | grown, implementation))

    arrays, actual = jax.device_get(sample(case.arrays))
    case = case.given(**arrays)
    trial.assert_results(case, actual, trial.run_on_cpu([case])[0], case.exact())


@pytest.mark.large
def test_more_than_2_to_the_31_elements(implementation):
    # All in one test, because a process keeps the GPU memory that it has once used.
    for case in [
        trial.norm("layer_norm", (1, 50_257), BF16, without=WEIGHTS),
        trial.norm("rms_norm", (1, 64), BF16, without=WEIGHTS),
        trial.softmax("log_softmax", (1, 50_257), BF16),
        trial.softmax("softmax", (1, 29, 1733), BF16, axis=1),
        trial.attention_softmax((1, 1, 29, 1733), BF16, is_causal=True, query_offset=1700),
        trial.cross_entropy((1, 50_257), BF16),
    ]:
        check_sampled_entries(case, implementation)

    @jax.jit
    def loss_of_zeros(labels):
        logits = jnp.zeros((43_000, 50_257), BF16)
        return jk.cross_entropy(logits, labels, implementation=implementation)

    np.testing.assert_allclose(loss_of_zeros(np.arange(43_000)), 10.8249, atol=5e-5)

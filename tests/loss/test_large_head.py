"""An LM head whose weight has more than 2**31 elements."""

import math

import jax
import numpy as np
import pytest

import jaxkern as jk
from gemm_trial import like_activations, normal
from large_trial import ELEMENTS, both_passes, repeated
from registry.kernel_call import BF16, F32, trained
from rounding import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.large]


def head(copies):
    """Copies of each class share its probability, and the labels name the last."""

    def losses(x, weight, labels, **options):
        # In float32, where the copies' gradients are then summed.
        every = repeated(weight.astype(F32), copies).astype(weight.dtype)
        labels += len(every) - len(weight)
        found = jk.linear_cross_entropy(x, every, labels, reduction="none", **options)
        return found - math.log(copies)

    return losses


def test_a_weight_of_more_than_2_to_the_31_elements(implementation, kernel_path):
    rng, (T, D, V) = np.random.default_rng(0), (131, 8200, 264)
    arrays = {
        "x": like_activations(rng, (T, D), BF16),
        "weight": normal(rng, (V, D), BF16, D**-0.5),
        "labels": rng.integers(0, V, T, np.int32),
    }

    def run(copies):
        problem = trained(head(copies), arrays, {})
        return jax.device_get(jax.jit(lambda x: both_passes(problem, x, implementation))(arrays))

    assert_same(run(ELEMENTS // (V * D)), run(1), BF16)

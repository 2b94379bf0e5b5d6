"""`residual_add_bias` and `moe_residual_mix` against the oracle."""

import itertools

import numpy as np
import pytest

import jaxkern as jk
import pointwise_trial as trial
from pointwise_trial import BF16, F16, F32, FLOATS

KINDS_OF_WEIGHTS = list(itertools.product([False, True], repeat=2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_layouts_and_weights(dtype, implementation):
    cases = []
    for shape in [(2, 9, 384), (37, 12), (3, 11, 33)]:
        cases.append(trial.residual_add_bias(shape, dtype, "post_norm", bias=dtype))
        cases += [
            trial.residual_add_bias(shape, dtype, x, shards=3) for x in ("pre_norm", "parallel")
        ]
        cases += [trial.moe_residual_mix(shape, dtype, x) for x in KINDS_OF_WEIGHTS]
    trial.check(cases, implementation)


def test_none_counts_as_zero(implementation):
    optional = ("attention", "attention_bias", "bias")
    subsets = [x for count in (1, 2, 3) for x in itertools.combinations(optional, count)]
    cases = [trial.residual_add_bias((7, 33), BF16, "parallel", without=x) for x in subsets]
    trial.check(cases, implementation)


def test_mixed_dtypes_and_shapes(implementation):
    cases = [
        trial.residual_add_bias((7, 1232), BF16, "pre_norm", residual=F32),
        trial.residual_add_bias((14432,), F32, "pre_norm", residual=F16, bias=BF16),
        trial.residual_add_bias((0, 8), F16, "post_norm"),
        trial.moe_residual_mix((7, 40), F16, (True, False), weights=BF16, mlp=F32),
        trial.moe_residual_mix((7, 41), F32, (False, True), weights=F16, mlp=BF16),
        trial.moe_residual_mix((7, 40), BF16, (True, True), weights=BF16),
        trial.moe_residual_mix((70, 1), BF16, (True, False)),
        trial.moe_residual_mix((77,), BF16, (True, False)),
        trial.moe_residual_mix((3, 0), BF16),
    ]
    trial.check(cases, implementation)


def test_mapped_biases_and_weights(implementation):
    cases = []
    for shape in [(3, 33), (5, 24)]:
        add = trial.residual_add_bias(shape, BF16, "pre_norm")
        mix = trial.moe_residual_mix(shape, BF16, (True, False))
        cases += [trial.mapped(add, 3, x) for x in [(), ("bias",)]]
        cases += [trial.mapped(mix, 3, x) for x in [("residual_weight",), ("mlp_weight",)]]
    trial.check(cases, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1103, 4096), (70_001, 67)], ids=str)
def test_threads_that_take_several_lines(shape, implementation):
    add = trial.residual_add_bias(shape, BF16, "parallel", shards=2)
    trial.check([add, trial.moe_residual_mix(shape, BF16, (True, False))], implementation)


def test_known_sums(implementation):
    h, r, a, ab, b = np.float32([[1], [20], [400], [8000], [160000]])

    def add(*arrays, **options):
        return jk.inference.residual_add_bias(*arrays, **options, implementation=implementation)

    assert add(h, r, a, ab, b, layout="pre_norm", shards=2) == 84211
    assert add(h, r, a, ab, b, layout="parallel", shards=2) == 84411
    assert add(h, r, bias=b, layout="post_norm") == 160021

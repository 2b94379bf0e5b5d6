"""Seeded random shapes, dtypes and options of the pointwise functions, against the oracle."""

import numpy as np

import pointwise_trial as trial
from pointwise_trial import ACTIVATIONS, F32, FLOATS, GATES
from random_seeds import each_seed

CASES = 16


def draw(rng):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def flag():
        return one_of(True, False)

    leading = tuple(int(x) for x in rng.integers(1, 12, rng.integers(3)))
    shape, dtype = (*leading, int(2 ** rng.uniform(0, 8)) * one_of(1, 1, 4, 8)), one_of(*FLOATS)
    activation, weights = one_of(*GATES), one_of(dtype, F32)
    match kind := rng.integers(7):
        case 0 if activation in ACTIVATIONS:
            return trial.bias_activation(shape, dtype, activation, one_of(weights, None))
        case 0 | 1:
            return trial.gated(shape, dtype, activation)
        case 2:
            return trial.packed(shape, dtype, activation, one_of(weights, None), gate_first=flag())
        case 3:
            layout = one_of("pre_norm", "post_norm", "parallel")
            return trial.residual_add_bias(shape, dtype, layout, one_of(dtype, F32), weights)
        case 4:
            return trial.moe_residual_mix(shape, dtype, (flag(), flag()), weights)
    tokens, heads, size = (int(x) for x in rng.integers(2, (40, 9, 257)))
    options = {"rotary_dim": 2 * int(rng.integers(1, size // 2 + 1)), "interleaved": flag()}
    leading, options["frequencies"] = (*leading[:1], tokens), one_of(None, F32)
    if kind == 5:
        return trial.rope((*leading, heads - 1, size), dtype, **options)
    groups = one_of(1, 2, 3)
    sizes = groups * (heads - 1), groups * one_of(1, 2), size
    return trial.rope_qkv(leading, sizes, dtype, groups=groups, **options)


@each_seed(4, without_gpu=1, cases=CASES)
def test_random_cases(implementation, seed):
    rng = np.random.default_rng(seed)
    trial.check([draw(rng) for _ in range(CASES)], implementation)

"""The seeds of the property tests. JAXKERN_RANDOM_SCALE=N draws N times as many."""

import os

import pytest

SCALE = int(os.environ.get("JAXKERN_RANDOM_SCALE", "1"))


def each_seed(count, without_gpu=0, cases=1):
    """Gives a test its `seed`. The test draws that many `cases`, which the summary counts."""

    def param(seed):
        marks = [pytest.mark.random(cases), *[pytest.mark.gpu] * (seed >= without_gpu * SCALE)]
        return pytest.param(seed, id=f"seed{seed}", marks=marks)

    return pytest.mark.parametrize("seed", [param(x) for x in range(count * SCALE)])

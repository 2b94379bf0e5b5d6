"""`rope` against the oracle."""

import jax
import numpy as np
import pytest

import jaxkern as jk
import pointwise_trial as trial
from pointwise_trial import BF16, F16, F32, FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
def test_pairings_and_partial_turns(dtype, implementation):
    sizes = [(128, 128), (80, 20), (7, 6)]
    cases = [
        trial.rope((2, 5, 3, head_size), dtype, rotary_dim=rotary_dim, interleaved=interleaved)
        for head_size, rotary_dim in sizes
        for interleaved in (False, True)
    ]
    for case, results in zip(cases, trial.check(cases, implementation), strict=True):
        rest = np.s_[..., case.options["rotary_dim"] :]
        np.testing.assert_array_equal(results["out"][rest], case.arrays["x"][rest])


def test_shapes(implementation):
    cases = [
        trial.rope((37, 1, 2), F16),
        trial.rope((2, 3, 4, 2, 16), BF16, np.arange(4, dtype=np.uint8), base=5e5),
        trial.rope((2, 3, 4, 2, 16), BF16, np.arange(-4, 4).reshape(2, 1, 4)),
        trial.rope((3, 5, 600), F32),
        trial.rope((3, 3, 4095), BF16, rotary_dim=4094),
        trial.rope((5, 3, 9), BF16, rotary_dim=0),
        *(trial.rope(shape, BF16) for shape in [(0, 2, 4), (3, 0, 4), (3, 2, 0)]),
    ]
    trial.check(cases, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(2, 521, 32, 128), (3, 1001, 7, 72), (600_001, 1, 2), (3, 70_001, 6)], ids=str
)
def test_tiles_that_straddle_tokens(shape, implementation):
    trial.check([trial.rope(shape, BF16), trial.rope(shape, F32)], implementation)


def test_frequencies_and_float_positions_get_gradients(implementation):
    fractions = np.random.default_rng(0).uniform(-5e4, 5e4, (2, 5))
    cases = [
        trial.rope((2, 5, 3, 16), BF16, frequencies=F32),
        trial.rope((2, 5, 3, 16), F32, fractions.astype(F32), rotary_dim=6),
        trial.rope((2, 5, 3, 16), F16, fractions[0].astype(F32), F32, interleaved=True),
        trial.rope((2, 5, 3, 16), F32, fractions, np.float64),
        trial.rope((2, 5, 3, 16), F32, np.arange(5), BF16),
    ]
    trial.check(cases, implementation)


def test_mapped_frequencies_and_positions(implementation):
    case = trial.rope((2, 5, 3, 16), F32, np.arange(5) * 1000, F32)
    subsets = [(), ("positions",), ("frequencies",)]
    trial.check([trial.mapped(case, 3, shared) for shared in subsets], implementation)


@pytest.mark.parametrize("dtype", FLOATS)
def test_angle_of_a_late_position(dtype, implementation):
    out = jk.rope(np.array([[[1, 0]]], dtype), [131_071], implementation=implementation)
    tolerance = max(jax.numpy.finfo(dtype).eps / 2, 5e-5)
    np.testing.assert_allclose(out[0, 0].astype(float), [-0.8180, -0.5752], atol=float(tolerance))


@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
def test_angles_are_not_rounded_to_float32(reference, implementation):
    positions = np.array([1, 131_071, 1_000_003, -12_345_678, 2**24 + 1, 2**31 - 2])
    x = np.tile(np.repeat(np.float32([1, 0]), 64), (len(positions), 1, 1))
    out = jk.rope(x, positions, implementation="xla" if reference else implementation)
    angles = positions[:, None] * 1e4 ** (-np.arange(64) / 64)
    error = abs(out[:, 0] - np.concatenate([np.cos(angles), np.sin(angles)], -1)).max(-1)
    # The angles have 46 bits or more.
    np.testing.assert_array_less(error, 4 * np.finfo(F32).eps + abs(positions) * 2.0**-46)


def test_position_beyond_int32_gives_nan_for_its_token_alone(implementation):
    x = np.ones((4, 2, 6), F32)
    out = jk.rope(x, np.array([2**40, 0, -(2**31), 0]), rotary_dim=4, implementation=implementation)
    expected = x.copy()
    expected[::2, :, :4] = np.nan
    np.testing.assert_array_equal(out, expected)


@pytest.mark.host
def test_float64_runs_the_reference():
    trial.check([trial.rope((2, 5, 3, 16), np.float64, np.arange(5), np.float64)], None)

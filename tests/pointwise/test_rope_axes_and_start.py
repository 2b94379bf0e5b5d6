"""`axes` (M-RoPE) and `rotary_start` (MLA), in `rope` and `rope_qkv`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import pointwise_trial as trial
from lowering import custom_calls, lower, parse
from meshes import auto_or_explicit, make_mesh, place
from pointwise_trial import BF16, F16, F32
from registry.contract_row import both_passes
from rounding import assert_same

GRID = np.random.default_rng(0).integers(-200_000, 200_000, (2, 5, 3))
FRACTIONS = (GRID / 7).astype(F32)
SECTIONS, MIXED = (0, 0, 1, 1, 1, 2, 2, 2), (2, 0, 2, 0)


def test_rope(implementation):
    cases = [
        trial.rope((2, 5, 3, 16), BF16, GRID, axes=SECTIONS),
        trial.rope((2, 5, 3, 24), F16, rotary_start=16, interleaved=True),
        trial.rope((2, 5, 3, 15), F32, FRACTIONS, F32, axes=MIXED, rotary_start=3, rotary_dim=8),
        trial.mapped(trial.rope((2, 5, 3, 8), F32, GRID[0], axes=MIXED), 2, ("x",)),
        trial.rope((2, 5, 3, 4), BF16, GRID, axes=(), rotary_start=4),
        trial.rope(
            (3, 700, 1, 8), F16, np.arange(700 * 128).reshape(700, 128), axes=(127, 0, 5, 64)
        ),
    ]
    trial.check(cases, implementation)


def test_rope_qkv(implementation):
    cases = [
        trial.rope_qkv((2, 5), (4, 2, 16), F32, FRACTIONS[0], F32, axes=SECTIONS, groups=2),
        trial.rope_qkv((2, 5), (4, 2, 12), BF16, GRID, axes=MIXED, rotary_start=4),
    ]
    trial.check(cases, implementation)


def test_far_positions_keep_their_accuracy_and_reach_their_own_pairs_alone(implementation):
    positions = np.array([[1_000_003, -12_345_678], [2**31 - 2, 7], [5, 2**40]])
    axes = [0, 1] * 8
    x = np.tile(np.float32([np.inf, *[1] * 16, *[0] * 16]), (3, 1, 1))
    out = jk.rope(x, positions, axes=axes, rotary_start=1, implementation=implementation)[:, 0]
    times = np.where(positions < 2**31, positions, np.nan)[:, axes]
    angles = times * 1e4 ** (-np.arange(16) / 16)
    expected = np.concatenate([np.cos(angles), np.sin(angles)], -1)
    np.testing.assert_array_equal(out[:, 0], np.inf)
    np.testing.assert_array_equal(np.isnan(out[:, 1:]), np.isnan(expected))
    # The bound that one position a token keeps.
    bound = 4 * np.finfo(F32).eps + abs(np.tile(times, 2)) * 2.0**-46
    assert not (abs(out[:, 1:] - expected) > bound).any()


@pytest.mark.host
def test_more_positions_than_the_kernels_take_warn(extension):
    turn = functools.partial(jk.rope, positions=np.zeros((5, 129), int), axes=MIXED)
    with pytest.warns(jk.FallbackWarning, match="up to 128 positions a token, but got 129"):
        assert custom_calls(lower(turn, np.ones((5, 2, 8), BF16))) == []


@pytest.mark.host
def test_both_take_one_launch_a_pass(extension):
    unpack = functools.partial(jk.rope_qkv, positions=GRID[0], heads=2, axes=MIXED, rotary_start=8)
    text = lower(both_passes(unpack), np.ones((2, 5, 6 * 16), BF16))
    assert custom_calls(text) == ["jaxkern_rope_qkv_forward", "jaxkern_rope_qkv_backward"]
    attributes, operands, _ = parse(text, "jaxkern_rope_qkv_backward")
    assert attributes.keys() == {"rotary_dim", "interleaved", "base", "rotary_start"}
    assert (operands["positions"], operands["pair_axes"]) == ("1x5x3xi32", "4xi32")


@pytest.mark.host
def test_beside_a_qk_norm():
    qkv, scale = (trial.normal(np.random.default_rng(0), x, F32) for x in ((2, 5, 36), (12,)))
    how = {"axes": MIXED, "rotary_start": 4}
    query, _, _ = jax.jit(lambda: jk.rope_qkv(qkv, GRID, heads=1, query_norm_scale=scale, **how))()
    expected = jax.jit(lambda: jk.rope(jk.rms_norm(qkv[..., None, :12], scale), GRID, **how))()
    assert_same(query, expected, F32)


@pytest.mark.host
@auto_or_explicit
def test_split_over_devices(kind):
    x = trial.normal(np.random.default_rng(0), (2, 5, 4, 12), F32)
    passes = jax.jit(both_passes(functools.partial(jk.rope, axes=MIXED, rotary_start=4)))
    placed = place(make_mesh(kind), [x, FRACTIONS], [P("data", None, "model"), P("data")])
    assert_same(passes(*placed), passes(x, FRACTIONS), F32)


@pytest.mark.host
@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (ValueError, {"axes": (0, 1, 2)}, "4 entries.*got 3"),
        (ValueError, {"axes": (0, 1, 2, 3)}, r"lie in \[0, 3\).*\[0, 1, 2, 3\]"),
        (ValueError, {"axes": (0, 0, 0, -1)}, r"lie in \[0, 3\).*-1"),
        (ValueError, {"positions": GRID[0, :, 0]}, r"\[T, A\] with T = 5.*\(5,\)"),
        (ValueError, {"positions": GRID.transpose(2, 0, 1)}, r"\[T, A\].*\(3, 2, 5\)"),
        (ValueError, {"positions": GRID[[0, 1, 1]]}, r"\[B, T, A\].*\(3, 5, 3\)"),
        (ValueError, {"axes": None}, r"\[B, T\] or \[T\].*\(2, 5, 3\)"),
        (ValueError, {"rotary_start": -2}, "within the head size, 8.*rotary_start=-2"),
        (ValueError, {"rotary_start": 10}, "within the head size, 8.*rotary_start=10"),
        (ValueError, {"rotary_start": 2, "rotary_dim": 8}, "within the head size.*rotary_dim=8"),
        (ValueError, {"rotary_start": 1}, "must be even.*7"),
        (TypeError, {"rotary_start": 2.0}, "rotary_start must be a Python int.*2.0"),
        (TypeError, {"axes": 2}, "sequence of Python ints.*2"),
        (TypeError, {"axes": np.array(2)}, "sequence of Python ints.*2"),
        (TypeError, {"axes": [0.0] * 4}, "sequence of Python ints.*0.0"),
    ],
)
def test_refused_while_tracing(error, changes, message):
    options = {"positions": GRID, "axes": MIXED} | changes
    for call in (
        lambda: jk.rope(jnp.ones((2, 5, 1, 8)), **options),
        lambda: jk.rope_qkv(jnp.ones((2, 5, 24)), heads=1, **options),
    ):
        with pytest.raises(error, match=message + r".*\. [A-Z].*\."):
            jax.eval_shape(call)


def test_too_many_frequencies_are_not_advised_a_rotary_dim_that_does_not_fit():
    with pytest.raises(ValueError, match="not one for each feature"):
        jk.rope(jnp.ones((2, 5, 1, 8)), np.arange(5), rotary_start=4, frequencies=np.ones(4))

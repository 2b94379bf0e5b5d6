"""`rope_qkv` against the oracle, and against slices and `rope`."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import pointwise_trial as trial
from meshes import auto_or_explicit, make_mesh, place
from pointwise_trial import BF16, F16, F32, FLOATS
from registry.contract_row import both_passes
from rounding import assert_same


@pytest.mark.parametrize("dtype", FLOATS)
def test_layouts(dtype, implementation):
    cases = [
        trial.rope_qkv((2, 5), (8, 2, 64), dtype),
        trial.rope_qkv((2, 5), (8, 2, 64), dtype, groups=2, base=5e5),
        trial.rope_qkv((7,), (3, 3, 80), dtype, groups=3, rotary_dim=20, interleaved=True),
        trial.rope_qkv((2, 1, 3), (12, 4, 7), dtype, np.arange(3), groups=2, rotary_dim=6),
    ]
    trial.check(cases, implementation)


def test_edge_sizes(implementation):
    cases = [
        trial.rope_qkv((3,), (1, 1, 4096), BF16),
        trial.rope_qkv((37,), (1, 1, 2), F16),
        trial.rope_qkv((5,), (2, 1, 9), BF16, rotary_dim=0),
        trial.rope_qkv((2, 0), (2, 1, 4), BF16),
        trial.rope_qkv((3,), (2, 1, 0), BF16),
    ]
    trial.check(cases, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "sizes", "groups"),
    [((2, 521), (32, 8, 64), 1), ((1001,), (15, 3, 72), 3), ((70_001,), (2, 2, 6), 2)],
    ids=str,
)
def test_tiles_that_straddle_groups(tokens, sizes, groups, implementation):
    cases = [trial.rope_qkv(tokens, sizes, dtype, groups=groups) for dtype in (BF16, F32)]
    trial.check(cases, implementation)


def test_angles_get_gradients_and_may_be_mapped(implementation):
    positions = np.random.default_rng(0).uniform(-5e4, 5e4, 5).astype(F32)
    case = trial.rope_qkv((2, 5), (4, 2, 16), F32, positions, F32, groups=2)
    mapped = [trial.mapped(case, 3, shared) for shared in [(), ("positions",), ("frequencies",)]]
    trial.check([case, *mapped], implementation)


def test_has_the_bits_of_rope_on_slices(implementation):
    qkv = trial.normal(np.random.default_rng(0), (2, 5, 12 * 16), BF16)
    positions = np.array([0, 1, 2**31 - 1, 70_000, -3])  # The third gives NaN, but not in a value.
    query, key, value = np.split(qkv.reshape(2, 5, 12, 16), 3, -2)
    turned = [jk.rope(x, positions, implementation=implementation) for x in (query, key)]
    actual = jk.rope_qkv(qkv, positions, heads=4, implementation=implementation)
    for ours, expected in zip(actual, [*turned, value], strict=True):
        np.testing.assert_array_equal(ours.astype(F32), expected.astype(F32))


@pytest.mark.host
@auto_or_explicit
@pytest.mark.parametrize("groups", [1, 2, 3])
def test_groups_that_straddle_devices(kind, groups):
    qkv = trial.normal(np.random.default_rng(0), (3, 24 * 4), F32)
    unpack = functools.partial(
        jk.rope_qkv, positions=np.arange(3), heads=12, key_heads=6, groups=groups
    )
    placed = place(make_mesh(kind), [qkv], [P(None, ("data", "model"))])
    assert_same(jax.jit(both_passes(unpack))(*placed), jax.jit(both_passes(unpack))(qkv), F32)


@pytest.mark.host
@auto_or_explicit
def test_split_tokens_with_nothing_to_turn(kind):
    qkv = trial.normal(np.random.default_rng(0), (4, 24), F32)
    unpack = functools.partial(jk.rope_qkv, positions=np.arange(4.0), heads=1, rotary_dim=0)
    passes = jax.jit(both_passes(unpack))
    assert_same(passes(*place(make_mesh(kind), [qkv], [P("data")])), passes(qkv), F32)


@pytest.mark.parametrize("normed", [("query", "key"), ("key",)], ids=" and ".join)
def test_qk_norm_and_its_gradients(implementation, normed):
    rng, positions = np.random.default_rng(0), np.arange(5) + 7
    qkv = 3 * trial.normal(rng, (2, 5, 8 * 16), F32)
    scales = {name: 1 + trial.normal(rng, (16,), F32) / 4 for name in normed}
    rotation = {"rotary_dim": 8, "base": 500.0}

    def fused(qkv, scales):
        options = {f"{name}_norm_scale": x for name, x in scales.items()} | rotation
        return jk.rope_qkv(
            qkv,
            positions,
            heads=4,
            key_heads=2,
            norm_epsilon=0.5,
            **options,
            implementation=implementation,
        )

    def by_hand(qkv, scales):
        query, key, value = jax.numpy.split(qkv.reshape(2, 5, 8, 16), [4, 6], 2)
        parts = {"query": query, "key": key}
        for name, scale in scales.items():
            parts[name] *= scale / ((parts[name] ** 2).mean(-1, keepdims=True) + 0.5) ** 0.5
        return *(
            jk.rope(x, positions, **rotation, implementation="xla") for x in parts.values()
        ), value

    assert_same(*(jax.jit(both_passes(f))(qkv, scales) for f in (fused, by_hand)), F32)

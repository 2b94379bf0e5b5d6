"""`ragged_dot` against float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gemm_oracle
import jaxkern as jk
from gemm_trial import BF16, F16, F32, both_passes, check_ragged, cotangent, error, ragged
from kernel_paths import for_kernels
from meshes import auto_or_explicit, collectives, make_mesh, place
from random_seeds import each_seed
from rounding import assert_same

on_both_paths = pytest.mark.usefixtures("kernel_path")


@on_both_paths
@pytest.mark.parametrize(
    ("sizes", "K", "N", "dtype", "rest"),
    [
        ([5, 0, 140, 1], 72, 40, BF16, 3),
        ([33, 20], 13, 5, F16, 0),
        ([0, 9, 0, 70], 40, 24, F32, 2),
        *for_kernels(
            ([300, 0, 64, 65, 128, 1, 700], 1096, 520, BF16, 200),
            ([4500, 2049], 136, 264, F16, 300),
            ([130, 257], 200, 136, F32, 0),
            ([3] * 70 + [0] * 200, 64, 8, BF16, 0),
            ([9000] + [11] * 30, 256, 2056, BF16, 0),  # Several waves and bands.
        ),
    ],
)
def test_values_and_gradients(sizes, K, N, dtype, rest, implementation):
    check_ragged(ragged(sizes, K, N, dtype, rest, bias=True), implementation)


@pytest.mark.gpu
def test_float32_multiplies_in_tf32_by_default(implementation):
    check_ragged(ragged([130, 257], 200, 136, F32), implementation, precision=None)


@on_both_paths
@each_seed(8, without_gpu=1)
def test_random_cases(seed, implementation):
    rng = np.random.default_rng(seed)
    sizes = (rng.integers(0, 2, rng.integers(1, 12)) * rng.geometric(0.01)).tolist()
    sizes = [int(rng.integers(0, x + 1)) for x in sizes] + [int(rng.integers(1, 300))]
    K, N = rng.integers(1, 400, 2)
    options = {"rest": int(rng.choice([0, 150])), "bias": bool(rng.integers(2)), "seed": seed}
    check_ragged(ragged(sizes, K, N, (BF16, F16, F32)[seed % 3], **options), implementation)


@on_both_paths
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_float32_result_is_not_rounded_nor_is_its_cotangent(dtype, implementation):
    arrays = ragged([70, 0, 61], 72, 40, dtype, rest=2, bias=True)
    out, grads = check_ragged(arrays, implementation, preferred_element_type=F32)
    exact, exact_grads = gemm_oracle.ragged_dot(arrays, cotangent(out))
    assert out.dtype == F32
    assert error(out, exact) < 1e-6
    for name in ("lhs", "rhs"):
        best = error(exact_grads[name].astype(dtype), exact_grads[name])
        assert error(grads[name], exact_grads[name]) < (1.05 if dtype == BF16 else 1.5) * best


def ones(*shape):
    return np.ones(shape, BF16)


@on_both_paths
def test_empty_and_unaligned_groups(implementation):
    arrays = {"lhs": ones(16, 8), "rhs": ones(4, 8, 8), "group_sizes": np.array([5, 0, 11, 0])}
    _, grads = both_passes(jk.ragged_dot, arrays, ones(16, 8), implementation=implementation)
    np.testing.assert_array_equal(grads["rhs"], np.reshape([5, 0, 11, 0], (4, 1, 1)) * ones(8, 8))


@on_both_paths
@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
def test_rows_past_the_last_group_reach_nothing(reference, implementation):
    rows = ones(16, 8)
    rows[9:] = np.nan
    arrays = {
        "lhs": rows,
        "rhs": ones(2, 8, 8),
        "group_sizes": np.array([3, 6]),
        "bias": ones(2, 8),
    }
    choice = "xla" if reference else implementation
    out, grads = both_passes(jk.ragged_dot, arrays, rows, implementation=choice)
    is_used = (np.arange(16) < 9)[:, None] * np.ones(8)
    np.testing.assert_array_equal(out, 9 * is_used)
    np.testing.assert_array_equal(grads["lhs"], 8 * is_used)
    for name in ("rhs", "bias"):
        assert [set(x.ravel()) for x in grads[name].astype(float)] == [{3}, {6}]


@on_both_paths
def test_a_nan_stays_in_its_group(implementation):
    arrays = ragged([70, 3, 90], 16, 16, BF16)
    out_grad = ones(163, 16)
    arrays["lhs"][70:73] = arrays["rhs"][1] = out_grad[70:73] = np.nan
    out, grads = both_passes(jk.ragged_dot, arrays, out_grad, implementation=implementation)
    for x, bad in ((out, [70, 71, 72]), (grads["lhs"], [70, 71, 72]), (grads["rhs"], [1])):
        assert np.unique(np.nonzero(np.isnan(x))[0]).tolist() == bad


@on_both_paths
@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
def test_bad_sizes_give_nan_in_their_entry_alone(reference, implementation):
    top = 2**31 - 1
    sizes = np.array([[3, 4, 9], [-1, 5, 5], [9, 8, 0], [top, top, 7], [0, 0, 0]], np.int32)
    arrays = {"lhs": ones(5, 16, 8), "rhs": ones(5, 3, 8, 8), "group_sizes": sizes}
    choice = "xla" if reference else implementation

    def mapped(lhs, rhs, group_sizes):
        return jax.vmap(lambda *xs: jk.ragged_dot(*xs, implementation=choice))(
            lhs, rhs, group_sizes
        )

    for x in jax.tree.leaves(both_passes(mapped, arrays)):
        assert np.isnan(x[1:4]).all()
        assert np.isfinite(x[0]).all()
        assert not x[4].any()


@on_both_paths
def test_more_entries_than_a_block_has_warps(implementation):
    rng = np.random.default_rng(0)
    sizes, values = rng.integers(0, 3, (70, 2)), np.arange(1, 3).reshape(2, 1, 1)
    function = jax.vmap(lambda x, n: jk.ragged_dot(x, values * ones(8, 8), n).astype(F32))
    owner = (np.arange(4)[:, None] >= sizes.cumsum(1)[:, None]).sum(-1)
    with jk.default_implementation(implementation):
        out = jax.jit(function)(ones(70, 4, 8), sizes)
    np.testing.assert_array_equal(out[..., 0], np.array([8, 16, 0])[owner])


@pytest.mark.host
@pytest.mark.parametrize(
    "sizes", [([], 8, 8, 4), ([0, 0], 8, 8, 0), ([2, 3], 0, 8, 1), ([2], 8, 0, 0)]
)
def test_empty_arrays(sizes):
    check_ragged(ragged(*sizes[:3], F32, sizes[3], bias=True), None)


@pytest.mark.host
def test_takes_the_arguments_of_its_namesake():
    lhs, rhs, sizes = ragged([5, 0, 9], 8, 16, BF16).values()
    for arguments in (
        (lhs, rhs, sizes, None, F32),
        (lhs.astype(F32), rhs.astype(F32), sizes, "highest"),
    ):
        assert_same(jk.ragged_dot(*arguments), jax.lax.ragged_dot(*arguments), F32)
    assert jk.ragged_dot(lhs, rhs.astype(F32), sizes.astype(np.uint8)).dtype == F32
    assert jk.ragged_dot(lhs, rhs, [5, 0, 9], preferred_element_type=F16).dtype == F16


@pytest.mark.host
def test_the_reference_does_not_multiply_every_row_by_every_matrix():
    M, K, N, G = 4096, 64, 64, 64
    shapes = [jax.ShapeDtypeStruct(x, F32) for x in ((M, K), (G, K, N))]
    grad = jax.value_and_grad(lambda *xs: jnp.square(jk.ragged_dot(*xs)).sum(), (0, 1))
    compiled = jax.jit(grad).lower(*shapes, np.zeros(G, np.int32)).compile()
    assert compiled.cost_analysis()["flops"] < 2.5 * 6 * M * K * N
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 4 * M * K


@pytest.mark.host
@auto_or_explicit
@pytest.mark.parametrize("sizes", [[3, 0, 8, 2], [3, 9, 8, 2]], ids=["good", "bad"])
def test_devices_that_split_the_rows_gather_nothing(kind, sizes):
    arrays = ragged([3, 0, 8, 2], 8, 16, F32, rest=3, bias=True) | {"group_sizes": np.array(sizes)}
    specs = P("data"), P(None, None, "model"), P(), P(None, "model")

    @jax.jit
    def run(lhs, rhs, sizes, bias):
        out, pull_back = jax.vjp(lambda x, w, b: jk.ragged_dot(x, w, sizes, bias=b), lhs, rhs, bias)
        return out, pull_back(jnp.cos(out))

    placed = place(make_mesh(kind), arrays.values(), specs)
    for actual, expected in zip(
        *map(jax.tree.leaves, (run(*placed), run(*arrays.values()))), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert {name for name, _ in collectives(run.lower(*placed).compile().as_text())} == {
        "all-reduce"
    }


LHS, RHS, SIZES = ragged([2, 3], 8, 4, F32).values()


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jk.ragged_dot(LHS[None], RHS, SIZES), ValueError, "[M, K] and [G, K, N]"),
        (lambda: jk.ragged_dot(LHS, RHS.mT, SIZES), ValueError, "laid out as [N, K]"),
        (lambda: jk.ragged_dot(LHS, RHS, SIZES[:1]), ValueError, "group_sizes must have the shape"),
        (lambda: jk.ragged_dot(LHS, RHS, SIZES * 1.0), TypeError, "must hold integers"),
        (lambda: jk.ragged_dot(LHS.astype(int), RHS, SIZES), TypeError, "lhs must be bfloat16"),
        (lambda: jk.ragged_dot(LHS, RHS, SIZES, bias=LHS), ValueError, "bias must have the shape"),
        (lambda: jk.ragged_dot(LHS, RHS, SIZES, None, int), TypeError, "preferred_element_type"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()


@pytest.mark.host
def test_too_many_groups_over_all_entries(extension):
    each = jax.vmap(lambda x, sizes: jk.ragged_dot(x, RHS, sizes, implementation="cuda"))
    entries = 2**29
    arguments = (
        jax.ShapeDtypeStruct((entries, 1, 8), F32),
        jax.ShapeDtypeStruct((entries, 2), np.int32),
    )
    with pytest.raises(ValueError, match=re.escape("fewer than 2**30 groups in all")):
        jax.jit(each).trace(*arguments).lower(lowering_platforms=("cuda",))

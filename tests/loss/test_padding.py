"""Padded tokens and padded classes leave both losses and their gradients as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from rounding import assert_same
from row_trial import (
    FLOATS,
    check,
    cross_entropy,
    linear_cross_entropy,
    run,
    with_padded_classes,
    with_padded_rows,
    without_padded_classes,
)

BF16, F16, F32, _ = FLOATS
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.03, "softcap": 5.0}


def on_both_paths(cases, implementation):
    """Each case with its results, from the primitives and from differentiating the reference."""
    results = check(cases, implementation) + run(cases, "xla")
    return zip(cases * 2, results, strict=True)


def without_first_rows(arrays, count=8):
    shared = ("weight", "bias")
    return {
        name: x if x.ndim == 0 or name.removesuffix("_grad") in shared else x[count:]
        for name, x in arrays.items()
    }


def assert_as_without_padded_rows(cases, implementation):
    unpadded = run([x.given(**without_first_rows(x.arrays)) for x in cases], implementation)
    for (case, results), expected in zip(
        on_both_paths(cases, implementation), unpadded * 2, strict=True
    ):
        main = next(iter(case.arrays))
        assert (results[f"{main}_grad"][:8] == 0).all()
        assert all(np.isfinite(x).all() for name, x in results.items() if name != "out")
        assert_same(without_first_rows(results), expected, case.arrays[main].dtype)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_a_cotangent_of_zero_marks_padding(implementation, options):
    cases = [cross_entropy((20, 37), F32, **options), cross_entropy((12, 5001), BF16, **options)]
    cases.append(linear_cross_entropy((20, 8), 11, F32, extras=True, reduction="none", **options))
    if implementation:
        cases.append(cross_entropy((10, 600_000), F16, **options))
    assert_as_without_padded_rows([with_padded_rows(x, "out_grad") for x in cases], implementation)


@pytest.mark.parametrize(("reduction", "dtype"), [("mean", F32), ("sum", F16), ("none", BF16)])
def test_a_weight_of_zero_marks_padding(implementation, reduction, dtype):
    options = {"extras": True, "reduction": reduction, "chunk_size": 6}
    case = linear_cross_entropy((20, 8), 11, dtype, **options, **OPTIONS)
    assert_as_without_padded_rows([with_padded_rows(case, "token_weights")], implementation)


def test_a_weight_of_zero_hides_an_infinite_loss_and_keeps_its_own_gradient(implementation):
    def loss(token_weights):
        bias, labels = np.array([0, 0, -np.inf], F32), np.array([2, 0, 1])
        options = {"token_weights": token_weights, "implementation": implementation}
        x = np.zeros((3, 4), F32)
        return jk.linear_cross_entropy(x, x, labels, bias=bias, reduction="sum", **options)

    value, grad = jax.jit(jax.value_and_grad(loss))(np.array([0, 0, 1], F32))
    np.testing.assert_allclose([value, *grad], np.log(2) * np.array([1, 0, 1, 1]), rtol=1e-6)


@pytest.mark.parametrize("ignore_index", [-100, -1])
def test_a_bad_token_that_counts_gives_nan(implementation, ignore_index):
    case = linear_cross_entropy((6, 8), 5, F32, ignore_index=ignore_index)
    case = case.given(labels=np.zeros(6, np.int32))
    case.arrays["x"][1, 3] = np.nan
    for _, results in on_both_paths([case], implementation):
        assert all(np.isnan(x).all() for x in (results["out"], results["weight_grad"]))
        np.testing.assert_array_equal(np.isnan(results["x_grad"]).all(1), np.arange(6) == 1)


@pytest.mark.parametrize("chosen", [None, "xla"])
def test_a_row_of_the_lowest_float_is_padding_too(implementation, chosen):
    def loss(logits):
        options = {"z_loss": 0.1, "implementation": chosen or implementation}
        return jk.cross_entropy(logits, np.array([0, 1]), **options)[1]

    logits = np.array([[np.finfo(F32).min] * 2, [0, 1]], F32)
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(logits)[0], [0, 0])


def test_second_derivatives_where_the_cotangent_is_zero(implementation):
    """In a row that is not bad, the gradient still varies with its cotangent."""
    logits, labels = np.array([[0, 0], [np.nan, 0], [0, 0]], F32), np.array([0, 0, -1])

    def loss(logits):
        each = jk.cross_entropy(logits, labels, implementation=implementation)[0]
        return jnp.square(each - jax.lax.stop_gradient(each)) / 2

    expected = np.zeros((3, 2, 3, 2), F32)
    expected[0, :, 0] = [[0.25, -0.25], [-0.25, 0.25]]
    for hessian in (jax.hessian(loss), jax.jacrev(jax.grad(loss))):
        assert_same(jax.jit(hessian)(logits), expected, F32)


def test_weights_of_both_signs(implementation):
    case = linear_cross_entropy((2, 8), 5, F32, extras=True)
    case = case.given(token_weights=np.array([1, -1], F32))
    each = linear_cross_entropy((2, 8), 5, F32, extras=True, reduction="none")
    losses = each.given(token_weights=np.ones(2, F32), bias=case.arrays["bias"])
    losses = losses.given(x=case.arrays["x"], weight=case.arrays["weight"]).exact()["out"].value
    for _, results in on_both_paths([case], implementation):
        np.testing.assert_allclose(results["out"], (losses[0] - losses[1]) / 2, rtol=1e-5)
        assert results["x_grad"].all()


@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.1}, {"label_smoothing": 1}, {"softcap": 5.0}, OPTIONS],
    ids=["smoothing", "only-smoothing", "softcap", "all"],
)
def test_a_class_at_minus_infinity_does_not_exist(implementation, options):
    sizes = [(F32, 1001, 1024), (BF16, 5, 4099)] + [(F16, 70_001, 600_000)] * bool(implementation)
    cases = [cross_entropy((6, classes), dtype, **options) for dtype, classes, _ in sizes]
    cases.append(linear_cross_entropy((6, 8), 1001, F32, extras=True, **options))
    sizes.append((F32, 1001, 1024))
    padded = [with_padded_classes(x, size) for x, (_, _, size) in zip(cases, sizes, strict=True)]
    for (_, results), expected, (dtype, classes, _) in zip(
        on_both_paths(padded, implementation),
        run(cases, implementation) * 2,
        sizes * 2,
        strict=True,
    ):
        assert_same(without_padded_classes(results, classes), expected, dtype)


def test_each_row_has_its_own_classes(implementation):
    cases = [cross_entropy((9, classes), F32, **OPTIONS) for classes in (13, 5001)]
    for case in cases:
        logits, labels = case.arrays["logits"], case.arrays["labels"]
        hidden = np.random.default_rng(1).random(logits.shape) < np.linspace(0, 1, 9)[:, None]
        logits[hidden & (np.arange(logits.shape[1]) != labels[:, None])] = -np.inf
    check(cases, implementation)

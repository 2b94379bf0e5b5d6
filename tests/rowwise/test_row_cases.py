"""Rows whose results are known exactly, and which a shortcut in the arithmetic would get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk


@pytest.mark.parametrize(("scale", "first"), [(0.0, 0.5), (-1.0, 1 / (1 + np.exp(-1)))])
def test_minus_infinity_hides_a_score_under_any_scale(implementation, scale, first):
    scores = np.array([[[1, 2, -np.inf]]], np.float32)
    out = jk.attention_softmax(scores, scale=scale, implementation=implementation)
    np.testing.assert_allclose(out[0, 0], [first, 1 - first, 0], rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("function", "hidden"), [(jk.softmax, 0), (jk.log_softmax, -np.inf)])
def test_a_visible_nan_leaves_hidden_entries_alone(implementation, function, hidden, axis):
    x = np.moveaxis(np.array([[np.nan, 1, 2], [0, 1, 2]], np.float32), 1, axis)
    where = np.moveaxis(np.array([[True, True, False]]), 1, axis)
    out, pullback = jax.vjp(lambda x: function(x, axis, where, implementation=implementation), x)
    np.testing.assert_array_equal(jnp.take(out, 2, axis), [hidden, hidden])
    np.testing.assert_array_equal(jnp.take(pullback(np.ones_like(x))[0], 2, axis), [0, 0])


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_gradient_is_rounded_only_once(implementation, axis):
    x, cotangent = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(jnp.bfloat16)
    _, pullback = jax.vjp(lambda x: jk.softmax(x, axis, implementation=implementation), x)

    weights = np.exp(x.astype(float))
    weights /= weights.sum(axis, keepdims=True)
    terms = weights * cotangent.astype(float)
    exact = terms - weights * terms.sum(axis, keepdims=True)
    error = np.linalg.norm(np.asarray(pullback(cotangent)[0], float) - exact)
    assert error <= 1.01 * np.linalg.norm(exact.astype(jnp.bfloat16).astype(float) - exact)


@pytest.mark.parametrize("level", [100, 1e4, -3e38])
def test_label_smoothing_ignores_a_common_level(implementation, level):
    logits = np.full((2, 4099), level, np.float32)
    labels = np.array([0, 4098])
    loss = jk.cross_entropy(logits, labels, label_smoothing=0.1, implementation=implementation)
    np.testing.assert_allclose(loss, np.log(4099), rtol=3e-7)


def test_smoothed_loss_of_an_impossible_label_is_infinite(implementation):
    logits = np.array([0, -np.inf], np.float32)
    assert jk.cross_entropy(logits, 1, label_smoothing=0.1, implementation=implementation) == np.inf


@pytest.mark.parametrize("function", [jk.softmax, jk.log_softmax])
def test_a_long_row_of_nan_does_not_count_as_hidden(implementation, function):
    out = function(np.full((12, 5001), np.nan, np.float32), implementation=implementation)
    assert np.isnan(out).all()

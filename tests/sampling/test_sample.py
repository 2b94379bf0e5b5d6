"""`sample` draws from the distribution that its options leave, and from nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from kernel_paths import for_kernels
from random_seeds import each_seed


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """For one row, in float64, one option after the other."""
    logits = np.asarray(logits, float)
    order = np.argsort(-logits, kind="stable")
    order = order[: 1 if temperature == 0 else top_k if top_k > 0 else None]
    weights = np.exp((logits[order] - logits.max()) / (temperature or 1))
    if top_p < 1:
        weights[np.searchsorted(weights.cumsum(), top_p * weights.sum()) + 1 :] = 0
    weights[weights < min(min_p, 1)] = 0
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result


def draw(implementation, logits, rows=None, seed=0, **options):
    """With `rows`, that many draws from one row."""
    logits = np.asarray(logits) if rows is None else np.tile(logits, (rows, 1))
    keys = jax.random.split(jax.random.key(seed), logits.shape[:-1])
    sample = jax.jit(functools.partial(jk.sample, implementation=implementation))
    return jax.device_get(sample(logits, keys, **{k: np.asarray(x) for k, x in options.items()}))


def like_a_model(rng, shape, dtype):
    """A few likely tokens above a long tail, and an offset."""
    return (20 + rng.standard_normal(shape) + 1.5 * rng.exponential(size=shape)).astype(dtype)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_frequencies(implementation, options):
    logits = np.random.default_rng(0).standard_normal(23).astype(np.float32)
    tokens, _ = draw(implementation, logits, rows := 100_000, **options)
    counts, expected = np.bincount(tokens, minlength=23), rows * probabilities(logits, **options)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


def test_neighbouring_keys_and_tokens_are_independent(implementation):
    keys = jax.vmap(jax.random.key)(np.arange(rows := 16_000))
    tokens, _ = jk.sample(np.zeros((rows, 8), np.float32), keys, implementation=implementation)
    pairs = np.bincount(8 * np.asarray(tokens[:-1]) + tokens[1:], minlength=64)
    assert ((pairs - rows / 64) ** 2).sum() / (rows / 64) < 110  # Chi-squared, at 0.02%.


@pytest.mark.parametrize("first_words", [(), (41383,)], ids=["one word", "two"])
def test_the_last_word_of_a_key_alone_changes_the_draw(implementation, first_words):
    """With these first words, the hash's two halves are equal at token 1, or at token 20,792."""
    keys = np.uint32([(*first_words, step) for step in range(16)])
    tokens, _ = jk.sample(np.zeros((16, 21_000), np.float32), keys, implementation=implementation)
    assert len(np.unique(tokens)) == 16


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 0}, [1]),
        ({"temperature": 1e-42}, [1]),
        ({"top_k": 1}, [1]),
        ({"top_k": 3}, [1, 2, 4]),
        ({"top_k": -1}, [1, 2, 4, 5]),
        ({"top_p": 0.5}, [1, 2]),
        ({"top_p": 0.51}, [1, 2, 4]),
        ({"top_p": 0}, [1]),
        ({"top_k": 2, "top_p": 0.5}, [1]),
        ({"min_p": 2}, [1, 2, 4, 5]),
        ({"temperature": np.inf}, [1, 2, 4, 5]),
    ],
    ids=str,
)
def test_among_equal_logits_the_lower_index_goes_first(implementation, options, kept):
    logits = np.float32([-np.inf, -0.0, 0, -np.inf, -0.0, 0])
    tokens, log_probs = draw(implementation, logits, 100, **options)
    assert np.unique(tokens).tolist() == kept
    np.testing.assert_allclose(log_probs, np.log(0.25), rtol=1e-6)


def test_degenerate_filters(implementation):
    logits = np.where(np.arange(32_000) == 12_345, -7, -np.inf).astype(np.float32)
    tokens, log_probs = draw(implementation, logits, 3, top_k=[2**30, 50, 0], top_p=[1, 0.9, 0])
    assert (tokens.tolist(), log_probs.tolist()) == ([12_345] * 3, [0] * 3)


def test_a_bad_row_spoils_no_other(implementation):
    logits = np.tile(np.float32([0, 100, 0]), (8, 1))
    logits[0, 2], logits[1, 0], logits[2], logits[3, 0] = np.nan, np.inf, -np.inf, -np.nan
    temperature, top_p = [1, 1, 1, 1, -1, np.nan, 1, 1], [1] * 6 + [np.nan, 1]
    tokens, log_probs = draw(implementation, logits, temperature=temperature, top_p=top_p)
    assert tokens.tolist() == [-1] * 7 + [1]
    np.testing.assert_array_equal(log_probs, [np.nan] * 7 + [0])


def check_rows(implementation, rng, rows, classes, dtype):
    logits = like_a_model(rng, (rows, classes), dtype)
    options = {
        "temperature": rng.choice([0, 0.6, 1, 1.5, 1.5], rows).astype(np.float32),
        "top_k": rng.choice([0, 0, 3, 50, 5000], rows),
        "top_p": rng.choice([1, 0.95, 0.5, 0.05], rows).astype(np.float32),
        "min_p": rng.choice([0, 0, 0.05], rows).astype(np.float32),
    }
    tokens, log_probs = draw(implementation, logits, **options)
    np.testing.assert_array_equal(tokens, draw("xla", logits, **options)[0])
    for row, token in enumerate(tokens):
        assert probabilities(logits[row], **{k: x[row] for k, x in options.items()})[token] > 0
        exact = np.log(probabilities(logits[row])[token])
        np.testing.assert_allclose(log_probs[row], exact, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        (3, 50_257, jnp.bfloat16),
        (5, 1, jnp.float16),
        *for_kernels(
            (1, 151_936, jnp.float32),
            (7, 151_936, jnp.bfloat16),
            (40, 32_001, jnp.float32),
            (300, 4099, jnp.float16),
        ),
    ],
)
def test_vocabularies(implementation, kernel_path, rows, classes, dtype):
    check_rows(implementation, np.random.default_rng(0), rows, classes, dtype)


@each_seed(4, without_gpu=1, cases=20)
def test_random_rows(implementation, seed):
    rng = np.random.default_rng(seed)
    check_rows(
        implementation, rng, 20, rng.integers(2, 9000), (jnp.bfloat16, jnp.float32)[seed % 2]
    )


def test_top_k_cuts_a_long_run_of_equal_logits(implementation, kernel_path):
    tokens, _ = draw(implementation, np.ones(40_000, jnp.bfloat16), 8, top_k=[2] * 4 + [20_001] * 4)
    assert tokens[:4].max() < 2 and 2000 < tokens[4:].max() < 20_001


@pytest.mark.parametrize("impl", ["threefry2x32", "philox2x32", "rbg"])
def test_a_row_depends_only_on_its_own_arguments(implementation, impl):
    logits = like_a_model(np.random.default_rng(0), (2, 20, 9000), np.float32)
    keys = jax.random.split(jax.random.key(0, impl=impl), (2, 20))
    sample = functools.partial(jk.sample, top_p=0.9, implementation=implementation)
    tokens, _ = sample(logits, keys)
    assert len(np.unique(tokens)) > 20
    assert sample(logits[1, 7], keys[1, 7])[0] == tokens[1, 7]
    np.testing.assert_array_equal(sample(logits, jax.random.key_data(keys))[0], tokens)


def test_the_gradient_of_a_log_probability(implementation):
    logits, key = np.float32([1, 2, 0.5, -np.inf]), jax.random.key(0)
    sample = functools.partial(jk.sample, keys=key, top_k=1, implementation=implementation)
    grad = jax.grad(lambda x: sample(x)[1])(logits)
    np.testing.assert_allclose(grad, np.eye(4)[1] - probabilities(logits), atol=1e-6)


def test_no_rows(implementation):
    assert [x.shape for x in draw(implementation, np.zeros((0, 5), np.float32))] == [(0,), (0,)]


@pytest.mark.host
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros((2, 0))}, ValueError, "a class to draw"),
        ({"logits": np.zeros((2, 3), int)}, TypeError, "logits must be bfloat16"),
        ({"keys": np.zeros(2, np.uint32)}, ValueError, "one key for each row"),
        ({"keys": np.zeros((2, 2))}, TypeError, "must be JAX keys"),
        ({"top_k": 0.5}, TypeError, "top_k must hold integers"),
        ({"top_p": np.ones(3)}, ValueError, "top_p must broadcast to the rows"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        jk.sample(**{"logits": np.zeros((2, 3)), "keys": np.zeros((2, 2), np.uint32)} | change)

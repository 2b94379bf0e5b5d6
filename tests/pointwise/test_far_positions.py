"""NumPy's float64 frequencies and positions keep their accuracy where JAX has only float32."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from lowering import lower, parse

D = 32
FREQUENCIES = 5e5 ** -(np.arange(D // 2) / (D // 2)) / 1.1
WHOLE = np.array([3, 1_000_000, -12_345_678])
# Turned, this head holds each pair's cosine and then its sine.
HEAD = np.repeat(np.float32([1, 0]), D // 2)


def assert_turned(actual, positions, frequencies=FREQUENCIES):
    angles = positions[:, None] * frequencies
    error = abs(np.asarray(actual) - np.concatenate([np.cos(angles), np.sin(angles)], -1)).max(-1)
    # The bound that `base` keeps.
    np.testing.assert_array_less(error, 4 * np.finfo(np.float32).eps + abs(positions) * 2.0**-46)


@pytest.fixture(params=["paired", "xla"])
def chosen(request, implementation):
    return "xla" if request.param == "xla" else implementation


@pytest.mark.parametrize("positions", [WHOLE, WHOLE / 3], ids=["integers", "fractions"])
def test_rope_and_rope_qkv(positions, chosen):
    options = {"frequencies": FREQUENCIES, "implementation": chosen}
    x, qkv = np.tile(HEAD, (3, 1, 1)), np.tile(HEAD, (3, 3))
    out, vjp = jax.vjp(lambda x: jk.rope(x, positions, **options), x)
    assert_turned(out[:, 0], positions)
    assert_turned(vjp(x)[0][:, 0], -positions)
    (query, key, _), vjp = jax.vjp(lambda x: jk.rope_qkv(x, positions, heads=1, **options), qkv)
    assert_turned(query[:, 0], positions)
    assert_turned(key[:, 0], positions)
    assert_turned(vjp((x, x, x))[0][:, D : 2 * D], -positions)


def test_a_list_of_frequencies_under_vmap(chosen):
    def turn(x, positions):
        return jk.rope(x, positions, frequencies=list(FREQUENCIES), implementation=chosen)

    out = jax.jit(jax.vmap(turn))(np.tile(HEAD, (3, 1, 1, 1)), WHOLE[:, None])
    assert_turned(out[:, 0, 0], WHOLE)


def step(qkv, implementation=None, is_paged=False):
    """Negative `starts` put the tokens far from their slot, which is 0."""
    cache = np.zeros((3, 2, 1, D), np.float32)
    options = {"rope_frequencies": FREQUENCIES, "rotary_dim": D, "starts": -abs(WHOLE)}
    options |= {"page_table": np.arange(3)[:, None]} if is_paged else {}
    return jk.inference.cached_attention(
        qkv, cache, cache, 0, heads=1, implementation=implementation, **options
    )


@pytest.mark.parametrize("is_paged", [False, True], ids=["contiguous", "paged"])
def test_cached_attention(is_paged, chosen):
    _, keys, _ = step(np.tile(HEAD, (3, 1, 3)), chosen, is_paged)
    assert_turned(keys[:, 0, 0], abs(WHOLE))


@pytest.mark.host
def test_the_kernels_get_float64(extension):
    def loss(x):
        return (jk.rope(x, WHOLE / 3, frequencies=FREQUENCIES) ** 2).sum()

    text = lower(jax.grad(loss), np.tile(HEAD, (3, 1, 1)))
    for name in ("jaxkern_rope_forward", "jaxkern_rope_backward"):
        _, *angles = parse(text, name)[1].items()
        assert angles == [("positions", "3xf64"), ("frequencies", "1x16xf64")]
    operands = parse(lower(step, np.tile(HEAD, (3, 1, 3))), "jaxkern_rope_append_kv")[1]
    assert {k: x for k, x in operands.items() if "freq" in k} == {"frequencies": "1x16xf64"}

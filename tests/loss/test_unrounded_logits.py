"""Both fused heads take their statistics from float32 logits, and `linear_log_probs` itself."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from gemm_trial import BF16, F16, F32, error, like_activations, normal
from kernel_paths import for_kernels
from meshes import EXPLICIT, auto_or_explicit, collectives, make_mesh, place
from rounding import assert_same

on_both_paths = pytest.mark.usefixtures("kernel_path")


def draw(T, D, V, dtype, seed=0):
    """Rows as peaked as a trained model's, with some tokens ignored and some classes padding."""
    rng = np.random.default_rng(seed)
    arrays = {
        "x": like_activations(rng, (T, D), dtype),
        "weight": normal(rng, (V, D), dtype, 4 * D**-0.5),
        "bias": normal(rng, V, F32) + 30,
    }
    arrays["bias"][V - V // 3 :] = -np.inf
    labels = rng.integers(0, V - V // 3, T)
    labels[1::7] = -100
    return arrays, labels, normal(rng, (2, T), F32)


def oracle(arrays, labels, cotangents, temperature=1.0, softcap=None):
    x, weight, bias = (np.asarray(y, float) for y in arrays.values())
    exists, counts = np.isfinite(bias), labels != -100
    logits = (x @ weight.T + bias)[:, exists]
    tanh = np.tanh(logits / softcap) if softcap else 0
    logits = (softcap * tanh if softcap else logits) / temperature
    logs = logits - logits.max(1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    probs, is_label = np.exp(logs), labels[:, None] == np.nonzero(exists)[0]
    entropy = -(probs * logs).sum(1)
    of_label, of_entropy = (cotangents * counts)[..., None]
    grad = np.zeros((len(x), len(weight)))
    grad[:, exists] = of_label * (is_label - probs) - of_entropy * probs * (logs + entropy[:, None])
    grad[:, exists] *= (1 - tanh**2) / temperature
    grads = {"x": grad @ weight, "weight": grad.T @ x, "bias": grad.sum(0)}
    return ((logs * is_label).sum(1), entropy * counts), grads


def both_passes(arrays, labels, cotangents, **options):
    function = functools.partial(jk.linear_log_probs, labels=labels, precision="highest", **options)
    results, pull_back = jax.vjp(lambda x: function(**x), arrays)
    return results, pull_back(tuple(cotangents))[0]


def assert_right(actual, exact, dtype):
    for result, expected in zip(actual[0], exact[0], strict=True):
        assert result.dtype == F32
        np.testing.assert_allclose(result, expected, rtol=2e-5, atol=5e-5)
    # The logits' gradient is rounded, and then its product. float16's offsets lose a bit more.
    bound = {BF16: 2**-8, F16: 2**-10, F32: 2e-5}[dtype]
    assert {k: e for k, x in actual[1].items() if not (e := error(x, exact[1][k])) < bound} == {}


@on_both_paths
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((40, 24, 500), BF16, {"temperature": 0.7, "chunk_size": 16}),
        ((30, 13, 77), F16, {"softcap": 30.0, "temperature": 1.5}),
        ((30, 16, 130), F32, {"softcap": 50.0}),
        *for_kernels(((700, 648, 5003), BF16, {}), ((2100, 64, 1280), F16, {"temperature": 0.5})),
    ],
)
def test_log_probs_and_entropy(sizes, dtype, options, implementation):
    case = draw(*sizes, dtype)
    run = jax.jit(functools.partial(both_passes, **options, implementation=implementation))
    exact = oracle(*case, **{k: x for k, x in options.items() if k != "chunk_size"})
    assert_right(run(*case), exact, dtype)


@on_both_paths
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_the_lowest_float_masks_a_class_as_minus_infinity_does(dtype, implementation):
    """Whole segments and a part of one, under cotangents that a loss scale has enlarged."""
    arrays, labels, cotangents = draw(20, 16, 500, dtype)
    exact = oracle(arrays, labels, 8 * cotangents)
    arrays["bias"] = np.maximum(arrays["bias"], np.finfo(F32).min)
    run = jax.jit(functools.partial(both_passes, implementation=implementation))
    assert_right(run(arrays, labels, 8 * cotangents), exact, dtype)


@on_both_paths
def test_the_lowest_temperature_leaves_one_class(implementation):
    arrays, labels, cotangents = draw(20, 16, 500, BF16)
    options = {"temperature": 1e-30, "implementation": implementation}
    run = jax.jit(functools.partial(both_passes, **options))
    (_, entropy), grads = run(arrays, labels, cotangents * np.float32([[0], [1]]))
    assert not any(np.any(x) for x in (entropy, *grads.values()))


@on_both_paths
@pytest.mark.parametrize("sizes", [(40, 24, 500), *for_kernels(((700, 648, 5003),))])
def test_the_loss_is_as_accurate(sizes, implementation):
    arrays, labels, cotangents = draw(*sizes, BF16)
    loss = functools.partial(
        jk.linear_cross_entropy, labels=labels, reduction="none", implementation=implementation
    )

    @jax.jit
    def run(arrays):
        losses, pull_back = jax.vjp(lambda x: -loss(**x), arrays)
        return (losses,), pull_back(cotangents[0])[0]

    (log_probs, _), grads = oracle(arrays, labels, cotangents * [[1], [0]])
    assert_right(run(arrays), ((log_probs,), grads), BF16)


@on_both_paths
@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1), (F16, 1024)], ids=["rounds", "overflows"])
def test_logits_that_16_bits_cannot_hold(dtype, factor, reference, implementation):
    x, weight = np.zeros((1, 8), dtype), np.zeros((16, 8), dtype)
    x[0, :2], weight[:2, 0], weight[0, 1] = (factor, 1), 100, 0.1875
    choice = {"implementation": "xla" if reference else implementation}
    loss = jk.linear_cross_entropy(x, weight, np.zeros(1, int), **choice)
    log_probs, _ = jk.linear_log_probs(x, weight, np.zeros(1, int), **choice)
    np.testing.assert_allclose([loss, -log_probs[0]], np.log1p(np.exp(-0.1875)), rtol=1e-5)


@on_both_paths
@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
def test_a_bad_token_is_nan_and_harmless_without_a_cotangent(reference, implementation):
    arrays, labels, cotangents = draw(20, 16, 200, BF16)
    cotangents[:, [0, 2, 3]] = 0
    run = jax.jit(
        functools.partial(both_passes, implementation="xla" if reference else implementation)
    )
    # JAX reads NumPy's memory while it runs, so wait before changing it.
    _, expected = jax.block_until_ready(run(arrays, labels, cotangents))
    labels[2], labels[3], arrays["x"][0, 5], arrays["x"][1] = -1, 200, np.inf, np.nan
    results, grads = run(arrays, labels, cotangents)
    for result in results:
        assert np.nonzero(np.isnan(result))[0].tolist() == [0, 2, 3]
        assert result[1] == 0
    assert_same(grads, expected, BF16)


@pytest.mark.host
@auto_or_explicit
def test_a_split_vocabulary_is_never_gathered(kind):
    arrays, labels, cotangents = draw(8, 16, 300, F32)
    specs = P("data"), P("model"), P("model"), P("data"), P("data"), P("data")
    *own, split_labels, first, second = place(
        make_mesh(kind), (*arrays.values(), labels, *cotangents), specs
    )
    case = dict(zip(arrays, own, strict=True)), split_labels, (first, second)
    run = jax.jit(functools.partial(both_passes, softcap=40.0))
    assert_right(run(*case), oracle(arrays, labels, cotangents, softcap=40.0), F32)
    assert {name for name, _ in collectives(run.lower(*case).compile().as_text())} == {"all-reduce"}


@pytest.mark.host
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_inside_shard_map(implementation):
    arrays, labels, cotangents = draw(8, 16, 300, F32)
    mesh, specs = make_mesh(EXPLICIT), (P("data"), P("model"), P("model"), P("data"))

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("data"))
    def head(x, weight, bias, labels):
        options = {"axis_name": "model", "implementation": implementation}
        return jk.linear_log_probs(x, weight, labels, bias=bias, **options)

    *own, split_labels = place(mesh, (*arrays.values(), labels), specs)
    results, pull_back = jax.vjp(jax.jit(lambda *xs: head(*xs, split_labels)), *own)
    grads = dict(zip(arrays, pull_back(place(mesh, cotangents, [P("data")] * 2)), strict=True))
    assert_right((results, grads), oracle(arrays, labels, cotangents), F32)


@pytest.mark.host
def test_entries_of_a_vmap_share_one_gradient_of_the_weight():
    def loss(weight):
        each = jax.vmap(jk.linear_log_probs, (0, None, 0))
        return each(jnp.ones((37, 4, 16)), weight, jnp.zeros((37, 4), int))[0].sum()

    assert not re.search(
        "37x(1x)?50x16", jax.jit(jax.grad(loss)).lower(np.ones((50, 16))).as_text()
    )


@pytest.mark.host
@pytest.mark.parametrize(
    ("temperature", "kind"), [(0.0, ValueError), (-1, ValueError), (np.ones(2), TypeError)]
)
def test_a_bad_temperature_is_refused(temperature, kind):
    with pytest.raises(kind, match="temperature must be"):
        jk.linear_log_probs(np.ones((2, 8)), np.ones((4, 8)), [0, 1], temperature=temperature)

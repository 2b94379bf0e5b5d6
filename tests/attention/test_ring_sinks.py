"""Attention sinks in a ring: counted once, however many blocks a query has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from attention_activations import like_activations, relative_errors
from attention_trial import both_passes, exact, inputs, run, with_residual_grad
from call_sites import call_sites
from lowering import lower, parse
from ring_trial import assert_right, check, in_zigzag, mesh_of, over_mesh, run_under_vmap
from rounding import assert_same

host = pytest.mark.host

FORWARD, BACKWARD = "jaxkern_attention_forward", "jaxkern_attention_backward"
# Those of `test_activations.py`.
SHARED_OFFSET_BOUND, PEAKED_BOUND = 0.01, 0.006


def small(T=12, S=None, **sizes):
    arrays = with_residual_grad(inputs(T, S, H=4, K=2, D=8, E=5, dtype=np.float32, **sizes))
    return arrays | {"sinks": np.array([-np.inf, -1, 2, 30], np.float32)}


@host
@pytest.mark.parametrize(("size", "choice"), [(1, None), (2, None), (2, "xla")])
def test_beside_queries_that_see_no_key(size, choice):
    ids = np.arange(24, dtype=np.int32).reshape(2, 12) // 5
    arrays, blind = small(), ids % 2 == 0
    arrays["segment_ids"] = np.where(blind, -1, ids), ids
    actual = check(over_mesh(mesh_of(size)), arrays, choice)
    assert (actual["residual"][blind] == arrays["sinks"]).all()
    assert not actual["out"][blind].any()
    assert not actual["query_grad"][blind].any()


@host
@pytest.mark.parametrize("sizes", [{"T": 0, "S": 8}, {"S": 0}, {"batch": (0,)}])
def test_empty_arrays(sizes):
    arrays = small(**sizes)
    actual = run(arrays, function=in_zigzag(over_mesh(mesh_of(2)), 2), is_causal=True)
    assert_same(actual, run(arrays, is_causal=True), np.float32)


@host
def test_mapped_sinks_and_their_second_derivative():
    x, sinks = small(4)["query"], np.arange(8, dtype=np.float32).reshape(2, 4) / 4

    def curvature(attend):
        grad = jax.grad(lambda sinks: jnp.sin(attend(x, x, x, sinks=sinks)).sum())
        return jax.jit(jax.vmap(jax.grad(lambda sinks: (grad(sinks) ** 2).sum())))(sinks)

    assert_same(curvature(over_mesh(mesh_of(2))), curvature(jk.dot_product_attention), np.float32)


@pytest.mark.gpu
def test_all_blocks_on_one_device(implementation, kernel_path):
    arrays = with_residual_grad(inputs(2 * 136, H=4, K=2))
    arrays["sinks"] = np.array([-np.inf, 0, 4, 9], np.float32)
    actual = run_under_vmap(2, arrays, implementation=implementation, is_causal=True)
    assert_right(actual, arrays, is_causal=True)


@pytest.mark.parametrize(
    ("kind", "lead", "layout"),
    [
        ("offsets", 0, "zigzag"),
        ("peaked", 0, "contiguous"),
        ("offsets", 20, "contiguous"),
        pytest.param("offsets", 0, "contiguous", marks=pytest.mark.gpu),
        pytest.param("peaked", 0, "zigzag", marks=pytest.mark.gpu),
    ],
)
def test_gradients_on_activations(implementation, kernel_path, kind, lead, layout):
    """Each head's sink is `lead` above a typical LSE of its keys, or else above the largest."""
    arrays = like_activations(inputs(256, H=4, K=2, batch=(1,)), kind)
    lse = exact(arrays, is_causal=True)["residual"].value
    arrays["sinks"] = np.float32(lse.max((0, 1)) + lead if lead else np.median(lse, (0, 1)))
    actual = run_under_vmap(2, arrays, layout, implementation=implementation, is_causal=True)
    found = relative_errors(actual, exact(arrays, is_causal=True))
    assert found["query_grad"] < SHARED_OFFSET_BOUND
    assert found["sinks_grad"] < SHARED_OFFSET_BOUND
    assert kind != "peaked" or max(found.values()) < PEAKED_BOUND


@host
@pytest.mark.usefixtures("extension")
def test_sinks_add_no_kernel_and_one_sum_of_their_gradient():
    arrays = inputs(32, H=4, K=2, D=8)
    passes = functools.partial(both_passes, function=over_mesh(mesh_of(2)), implementation="cuda")
    plain, text = lower(passes, arrays), lower(passes, arrays | {"sinks": np.zeros(4, np.float32)})
    for kernel in (FORWARD, BACKWARD):
        assert call_sites(text, kernel) == call_sites(plain, kernel) == 2
        assert parse(text, kernel) == parse(plain, kernel)
    assert text.count("stablehlo.all_reduce") == 1


@host
@pytest.mark.usefixtures("extension")
def test_policy_spares_the_second_forward_ring():
    def layer(x, sinks):
        options = {"sinks": sinks, "return_residual": True}
        return sum(jnp.sin(y).sum() for y in over_mesh(mesh_of(2))(x, x, x, **options))

    saving = jax.checkpoint(layer, policy=jk.save_attention)
    text = lower(jax.value_and_grad(saving, (0, 1)), inputs(8)["query"], np.zeros(2, np.float32))
    assert call_sites(text, FORWARD) == call_sites(text, BACKWARD) == 2

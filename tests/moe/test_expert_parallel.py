"""`moe_mlp` over several devices."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from gemm_trial import F32, experts, kept_for_backward, moe_mlp
from meshes import (
    EXPLICIT,
    auto_or_explicit,
    collectives,
    make_mesh,
    partitioned_with_kernels,
    place,
)
from rounding import assert_same

pytestmark = pytest.mark.host

BLOCK = functools.partial(moe_mlp, activation="silu", gated=True)
TOKENS = ("x", "experts", "weights")


def draw(form="pair"):
    arrays = experts(8, 16, 64, 4, 2, F32, form, bias=True)
    arrays["experts"][3, 0] = -1
    return arrays


def both_passes(block):
    def run(arrays):
        floats = {name: x for name, x in arrays.items() if name != "experts"}
        out, pull_back = jax.vjp(lambda x: block(**arrays | x), floats)
        return out, pull_back(jnp.cos(out))

    return jax.jit(run)


def specs_of(arrays, tokens, stack=None, hidden=None):
    layers = {"weight_out": P(stack, hidden), "bias_out": P(stack)}
    return {
        name: P(tokens)
        if name in TOKENS
        else layers.get(name, P(stack, *[None] * (x.ndim - 2), hidden))
        for name, x in arrays.items()
    }


def placed(mesh, arrays, specs):
    return dict(zip(arrays, place(mesh, arrays.values(), specs.values()), strict=True))


@auto_or_explicit
@pytest.mark.parametrize(
    ("tokens", "stack", "hidden"),
    [
        ("data", "model", None),
        (("data", "model"), "model", None),
        ("data", None, "model"),
        (None, "data", "model"),
    ],
    ids=["experts", "experts-on-a-token-axis", "tensor", "experts-and-tensor"],
)
def test_the_matrices_stay_where_they_are(extension, kind, tokens, stack, hidden):
    arrays, run = draw(), both_passes(BLOCK)
    split = placed(make_mesh(kind), arrays, specs_of(arrays, tokens, stack, hidden))
    out, grads = run(split)
    assert_same((out, grads), run(arrays), F32)
    if kind == EXPLICIT:
        assert out.sharding.is_equivalent_to(split["x"].sharding, 2)
    moved = collectives(partitioned_with_kernels(run, split))
    assert (
        max((size for name, size in moved if name != "all-reduce"), default=0) <= arrays["x"].size
    )


@auto_or_explicit
def test_a_packed_gate_under_tensor_parallelism(kind):
    arrays, run = draw("packed"), both_passes(BLOCK)
    split = placed(make_mesh(kind), arrays, specs_of(arrays, "data", hidden="model"))
    assert_same(run(split), run(arrays), F32)


@auto_or_explicit
@pytest.mark.parametrize("form", ["pair", "packed"])
def test_an_eager_call_needs_no_current_mesh(kind, form):
    arrays = draw(form)
    split = placed(make_mesh(kind), arrays, specs_of(arrays, "data", "model"))
    assert_same(BLOCK(**split), BLOCK(**arrays), F32)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_inside_shard_map(implementation):
    arrays, mesh = draw(), make_mesh(EXPLICIT)
    specs = specs_of(arrays, "data", "model")

    def block(**arrays):
        def shard(own):
            return BLOCK(**own, axis_name="model", implementation=implementation)

        return jax.shard_map(shard, mesh=mesh, in_specs=(specs,), out_specs=P("data"))(arrays)

    assert_same(both_passes(block)(placed(mesh, arrays, specs)), both_passes(BLOCK)(arrays), F32)


def test_split_experts_keep_no_preactivation():
    arrays = experts(1000, 16, 64, 4, 2, F32)
    split = placed(make_mesh(EXPLICIT), arrays, specs_of(arrays, "data", "model"))
    assert kept_for_backward(BLOCK, split) == [4]
